"""Checks that run on each call of one `PartialProgramLayer` whose graph writes in place."""

from typing import Any

import numpy as np
import paddle
from paddle.autograd.backward_utils import ValueDict

from serveops.backends.paddle import native
from serveops.backends.paddle.static_graph import view_copies
from serveops.backends.paddle.static_graph.input_merging import InputMerger
from serveops.backends.paddle.static_graph.write_search import find_writes
from serveops.backends.paddle.tracing_attributes import make_value_error


def add_input_checks(layer: Any) -> None:
    """Makes `layer` reject the inputs for which a write would not give eager mode's result."""
    labels = ValueDict()
    for label, value in find_writes(layer._origin_main_program.global_block().ops):
        labels[value] = label
    values = [*layer._inputs.var_list, *layer._param_values]
    write_labels = {index: labels[value] for index, value in enumerate(values) if value in labels}
    used_indices = [index for index, value in enumerate(values) if not value.use_empty()]
    other_indices = {
        index: [other_index for other_index in used_indices if other_index != index]
        for index in write_labels
    }
    merger = InputMerger(layer) if write_labels else None
    prepare_inputs, run_graph = layer._prepare_inputs, layer.call_run_impl_with_hook

    def prepare_inputs_and_check_devices(inputs: Any) -> list[paddle.Tensor]:
        """Prepares `inputs`, and raises if a written input is on another device.

        Paddle would run the graph on a copy of that input.
        """
        original_inputs = [
            argument
            for argument in paddle.utils.flatten(inputs)
            if isinstance(argument, (paddle.Tensor, np.ndarray))
        ]
        prepared_tensors = prepare_inputs(inputs)
        for index, (original, tensor) in enumerate(
            zip(original_inputs, prepared_tensors, strict=True)
        ):
            if (
                index in write_labels
                and isinstance(original, paddle.Tensor)
                and original is not tensor
            ):
                raise make_value_error(
                    f"{write_labels[index]} must be on {tensor.place}, got {original.place}"
                )
        return prepared_tensors

    def check_memory_and_run_graph(inputs: Any, parameters: Any, attributes: Any) -> Any:
        tensors = [*inputs, *parameters]
        for index, label in write_labels.items():
            tensor = tensors[index]
            other_tensors = [tensors[other_index] for other_index in other_indices[index]]
            # Paddle assumes that inputs are disjoint, and reorders or merges their reads.
            if (overlap_index := native.extension.find_overlap(tensor, other_tensors)) is None:
                _check_written_input(label, tensor)
            elif merger and (duplicates := merger.find_duplicates(inputs)):
                variant = merger.get_variant(duplicates)
                variant.training = layer.training
                # The second attribute holds the state of any CUDA graph.
                attributes = variant._prepare_attributes()[0], attributes[1]
                return variant.call_run_impl_with_hook(inputs, variant._params, attributes)
            else:
                raise make_value_error(
                    f"{label} must not share memory with another input of a Paddle graph, got "
                    f"shape {list(tensor.shape)} overlapping shape "
                    f"{list(other_tensors[overlap_index].shape)}; "
                    "pass one tensor and take the view inside the function"
                )
        return run_graph(inputs, parameters, attributes)

    layer._prepare_inputs = prepare_inputs_and_check_devices
    layer.call_run_impl_with_hook = check_memory_and_run_graph


def _check_written_input(label: str, tensor: paddle.Tensor) -> None:
    # Paddle would run the graph on a contiguous copy.
    if not tensor.is_contiguous():
        strides = list(tensor.strides)
        raise make_value_error(f"{label} must be contiguous on Paddle, got strides {strides}")
    if view_copies.is_check_needed():
        view_copies.check_write(label, tensor)


def add_gradient_guard(layer: Any) -> None:
    """Makes backward raise, since it skips ops that write to an input or are in a nested block."""
    writes = find_writes(layer._origin_main_program.global_block().ops, only_unused=True)
    op = next((label.split(":")[0] for label, value in writes if not value.stop_gradient), None)
    if op is None:
        return
    run_graph = layer.call_run_impl_with_hook

    def run_and_guard_results(*arguments: Any) -> list[paddle.Tensor]:
        return [
            result if result.stop_gradient else native.load_gradient_guard()(result, result, op)[0]
            for result in run_graph(*arguments)
        ]

    layer.call_run_impl_with_hook = run_and_guard_results
