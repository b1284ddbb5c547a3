"""Converts scalar and optional arguments to the types that the backends take."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from serveops.backends.dispatch import Backend
from serveops.backends.frameworks import Tensor, is_on_host, is_paddle, is_torch, to_host_array
from serveops.backends.paddle.tracing_attributes import make_value_error
from serveops.backends.torch.compile import scalars as traced


@traced.replace_when_compiling(traced.to_number)
def to_int(op: str, name: str, value: Any) -> int:
    if type(value) is not int:
        # The symbolic sizes of torch and Paddle while they trace a graph.
        if type(value).__name__ == "SymInt":
            return value
        if type(value).__name__ == "Value":
            if value.dtype.name not in ("INT32", "INT64") or set(value.shape) - {1, -1}:
                description = f"{value.dtype.name.lower()} of shape {list(value.shape)}"
                raise TypeError(f"{op}: {name} must be an int, got a tensor: {description}")
            return value
        value = _read_host_number(op, name, value, "an int", "iu")
    if not -0x8000000000000000 <= value <= 0x7FFFFFFFFFFFFFFF:
        raise make_value_error(f"{op}: {name} must fit in an int64, got {value}")
    return value


@traced.replace_when_compiling(traced.to_numbers)
def to_ints(op: str, names: tuple[str, ...], values: Sequence[Any]) -> Sequence[int]:
    """Applies `to_int` to each value. The loop is a fast path for Python ints."""
    for value in values:
        if type(value) is not int or not 0 <= value <= 0x7FFFFFFFFFFFFFFF:
            return [to_int(op, name, value) for name, value in zip(names, values, strict=True)]
    return values


def to_float(op: str, name: str, value: Any) -> float:
    return (
        value
        if type(value) is float
        else float(_read_host_number(op, name, value, "a float", "iuf"))
    )


@traced.replace_when_compiling(traced.to_seed)
def to_seed(op: str, name: str, value: Any) -> int:
    """Converts `value`, a signed or unsigned 64-bit seed, to the int64 with the same bits."""
    if type(value) is int and 0 <= value < 2**63:  # Fast path for a non-negative Python int.
        return value
    if isinstance(value, (np.generic, np.ndarray)):
        value = _read_host_number(op, name, value, "an int", "iu")
    if type(value) is int and 2**63 <= value < 2**64:
        return value - 2**64
    return to_int(op, name, value)


def to_fill_value(op: str, value: Any) -> complex:
    if type(value) is int and not -(2**63) <= value < 2**64:
        if abs(value) >= 2**1024 or float(value) != value:
            raise make_value_error(
                f"{op}: fill must be a value that the dtype holds exactly, got {value}"
            )
        return float(value)
    if type(value) in (int, float, bool, complex):
        return value
    return _read_host_number(op, "fill", value, "a number", "biufc")


def is_left_padding(op: str, padding_side: str) -> bool:
    if padding_side not in ("right", "left"):
        raise make_value_error(
            f'{op}: padding_side must be "right" or "left", got {padding_side!r}'
        )
    return padding_side == "left"


def is_framework_tensor(value: object) -> bool:
    return type(value) is not int and (is_torch(value) or is_paddle(value))


def to_optional_tensor(
    backend: Backend, op: str, name: str, value: Any, like: Tensor, dtype: Any = None
) -> Tensor | None:
    return None if value is None else backend.to_device(op, name, value, like, dtype)


def select_token_num_overload(
    backend: Backend, op: str, token_num: Any, like: Tensor
) -> tuple[Any, Any]:
    """Returns the overload of `op` for the type of `token_num`, and the converted `token_num`."""
    if (
        not is_framework_tensor(token_num)
        or isinstance(like, np.ndarray)
        or _is_traced_int(token_num)
    ):
        return getattr(backend.ops, op), to_int(op, "token_num", token_num)
    # A host tensor stays on the host, so reading it needs no synchronisation.
    if is_torch(token_num) != is_torch(like) or not is_on_host(token_num):
        token_num = backend.to_device(op, "token_num", token_num, like)
    return getattr(backend.ops, op + "_tensor"), token_num


def _is_traced_int(value: Tensor) -> bool:
    """Whether `value` is a 0-d int32 or int64 value of a Paddle graph.

    Such a value may be on the host, where reading it as a size needs no synchronisation.
    """
    is_scalar = type(value).__name__ == "Value" and value.ndim == 0
    return is_scalar and value.dtype.name in ("INT32", "INT64")


@traced.replace_when_compiling(traced.to_number)
def _read_host_number(op: str, name: str, value: Any, expected_type: str, dtype_kinds: str) -> Any:
    """Returns the number in `value`: a NumPy scalar, or a one-element list, array or tensor."""
    if isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    if type(value) is int:
        return value
    type_name = type(value).__name__
    if is_framework_tensor(value):
        if not is_on_host(value):
            raise TypeError(
                f"{op}: {name} must be {expected_type}, got a device tensor, and reading it would "
                "synchronise; call .item() on it"
            )
        value = to_host_array(op, name, value)
    array = np.asarray(value if isinstance(value, (int, float, np.generic, np.ndarray)) else None)
    if array.size != 1 or array.dtype.kind not in dtype_kinds:
        raise TypeError(f"{op}: {name} must be {expected_type}, got {type_name} {value!r:.40}")
    return array.item()
