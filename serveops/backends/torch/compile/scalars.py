"""Traceable replacements for the scalar conversions, which torch.compile cannot trace."""

from collections.abc import Callable
from typing import Any

from serveops.backends.frameworks import is_torch


def replace_when_compiling[Function: Callable[..., Any]](
    replacement: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Makes torch.compile trace `replacement`. Adds no eager overhead and does not import torch."""

    def set_replacement(function: Function) -> Function:
        vars(function)["_torchdynamo_inline"] = replacement
        return function

    return set_replacement


def to_number(op: str, name: str, value: Any, *_: object) -> Any:
    """Converts `value` to a Python number, without a range check.

    The check would add a guard on a size that may be data-dependent.
    """
    if isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    if isinstance(value, (int, float, complex)):
        return value
    if is_torch(value) and not value.is_cpu:
        raise TypeError(f"{op}: {name} must be a number, got a device tensor")
    import torch

    return torch.as_tensor(value).item()


def to_numbers(op: str, names: tuple[str, ...], values: Any) -> list[Any]:
    return [to_number(op, name, value) for name, value in zip(names, values, strict=True)]


def to_seed(op: str, name: str, value: Any) -> Any:
    """Converts the seed `value` to an int64, without a branch on bit 63.

    A branch would recompile for each combination of seeds.
    """
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    value = to_number(op, name, value)
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    if guard_or_false(value < -(2**63)) or guard_or_false(value >= 2**64):
        raise ValueError(f"{op}: {name} must fit in 64 bits, got {value}")
    return (value + 2**63) % 2**64 - 2**63


def to_signed_seeds(op: str, name: str, seeds: Any) -> Any:
    if isinstance(seeds, (list, tuple, range)):
        return [to_signed_seeds(op, name, item) for item in to_list(seeds)]
    if isinstance(seeds, (int, float)):
        return to_seed(op, name, seeds)
    import torch

    tensor = torch.as_tensor(seeds)
    return tensor if tensor.is_floating_point() or tensor.dtype is torch.bool else tensor.long()


def to_list(sequence: Any) -> list[Any]:
    """Converts `sequence` to a list, and a range by computing each element.

    torch.compile cannot iterate over a range whose bounds change.
    """
    if not isinstance(sequence, range):
        return list(sequence)
    start, step = sequence.start, sequence.step
    return [start + index * step for index in range(-((start - sequence.stop) // step))]
