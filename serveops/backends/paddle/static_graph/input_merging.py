"""Runs a graph correctly when one tensor is passed as several of its inputs.

SOT does that whenever two variables name one tensor across a graph break.
"""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle.pir import IrMapping, Program, Value

from serveops.backends.paddle.static_graph.activation import WRITES_ATTRIBUTE

# Pairs (duplicate, original) of input indices.
type Duplicates = tuple[tuple[int, int], ...]


class InputMerger:
    """Creates variants of a `PartialProgramLayer` in which duplicate inputs are one value."""

    def __init__(self, layer: Any) -> None:
        """Clones the program of `layer`. Must run before any pass changes that program."""
        self._layer_type, self._parameters = type(layer), list(layer._params)
        self._options = {"backend": layer._backend, "build_strategy": layer._build_strategy}
        self._program, self._values = _clone_program(
            layer._origin_main_program,
            [layer._inputs.var_list, layer._outputs.var_list, layer._param_values],
        )
        self._mergeable = [
            index for index, value in enumerate(self._values[0]) if _is_mergeable(value)
        ]
        self._variants: dict[Duplicates, Any] = {}

    def find_duplicates(self, inputs: Sequence[paddle.Tensor]) -> Duplicates:
        first_indices: dict[tuple[Any, ...], int] = {}
        pairs = []
        for index in self._mergeable:
            tensor = inputs[index]
            key = tensor.data_ptr(), tensor.dtype, *tensor.shape, *tensor.strides
            if first_indices.setdefault(key, index) != index:
                pairs.append((index, first_indices[key]))
        return tuple(pairs)

    def get_variant(self, duplicates: Duplicates) -> Any:
        if duplicates not in self._variants:
            program, (inputs, outputs, parameters) = _clone_program(self._program, self._values)
            for duplicate_index, original_index in duplicates:
                inputs[duplicate_index].replace_all_uses_with(inputs[original_index])
            self._variants[duplicates] = self._layer_type(
                program, inputs, outputs, (list(self._parameters), parameters), **self._options
            )
        return self._variants[duplicates]


def _clone_program(
    program: Program, value_groups: list[list[Value]]
) -> tuple[Program, list[list[Value]]]:
    mapping = IrMapping()
    clone = program.clone(mapping)
    return clone, [
        [mapping.look_up(value) for value in value_group] for value_group in value_groups
    ]


def _is_mergeable(value: Value) -> bool:
    """False if `value` is unused, or has aliases or versions whose order was fixed by tracing."""
    users = value.all_used_ops()
    return bool(users) and not any(
        op.name() in ("cf.yield", "pd_op.while")
        or (op.name().endswith("_") and not op.has_attr(WRITES_ATTRIBUTE))
        for op in users
    )
