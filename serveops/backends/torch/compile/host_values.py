"""`to_host_array` for torch.compile: no number is specialised, truncated or rounded."""

from typing import Any

import torch

from serveops.backends.torch.compile import scalars as traced

# Inductor evaluates a symbolic int inside a kernel, where an unsigned seed overflows, but it
# evaluates the arguments of a custom op in Python.
_library = torch.library.Library("serveops_tracing", "DEF")
_library.define("ints(SymInt[] values) -> Tensor")
_library.impl(
    "ints",
    lambda values: torch.tensor(values, dtype=torch.int64, device="cpu"),
    "CompositeExplicitAutograd",
)
torch.library.register_fake(
    "serveops_tracing::ints",
    lambda values: torch.empty(len(values), dtype=torch.int64, device="cpu"),
)


def trace_host_tensor(value: Any) -> torch.Tensor:
    tensor = _convert_nested_value(value)
    if tensor.ndim or tensor.dtype is torch.bool:
        return tensor
    # A NumPy scalar is traced as an array, but may be of any width.
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _convert_nested_value(value: Any) -> torch.Tensor:
    if isinstance(value, (int, float)):
        return _convert_numbers([value])[0]
    if not isinstance(value, (list, tuple, range)):
        return torch.as_tensor(value, device="cpu")
    items = traced.to_list(value)
    if all(isinstance(item, (int, float)) for item in items):
        return _convert_numbers(items)
    item_tensors = [_convert_nested_value(item) for item in items]
    if any(item_tensor.dtype != item_tensors[0].dtype for item_tensor in item_tensors):
        dtype = (
            torch.float64
            if any(item_tensor.is_floating_point() for item_tensor in item_tensors)
            else torch.int64
        )
        item_tensors = [item_tensor.to(dtype) for item_tensor in item_tensors]
    return torch.stack(item_tensors)


def _convert_numbers(numbers: list[Any]) -> torch.Tensor:
    # This import is slow, and an eager program never needs it.
    from torch.fx.experimental.symbolic_shapes import guard_or_false, has_static_value

    if any(isinstance(number, float) or guard_or_false(number >= 2**63) for number in numbers):
        floats = [number if isinstance(number, float) else number * 1.0 for number in numbers]
        if all(has_static_value(number) for number in floats):
            return torch.tensor(floats, dtype=torch.float64, device="cpu")
        # A float can change without a recompilation only if it is an operand of tensor arithmetic.
        unit_tensor = torch.ones((), dtype=torch.float64, device="cpu")
        return torch.stack([unit_tensor * number for number in floats])
    if numbers and all(isinstance(number, bool) for number in numbers):
        return torch.tensor(numbers, device="cpu")
    numbers = [int(number) if isinstance(number, bool) else number for number in numbers]
    if all(has_static_value(number) for number in numbers):
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")
    return torch.ops.serveops_tracing.ints(numbers)
