"""Identifies a tensor's framework from its type, without importing any framework."""

from typing import Any

import numpy as np

from serveops.backends.paddle.tracing_attributes import make_value_error

# A NumPy array, a torch tensor or a Paddle tensor.
type Tensor = Any


def is_torch(value: object) -> bool:
    # Under torch.compile, an array claims to have every attribute.
    return not isinstance(value, np.ndarray) and hasattr(value, "__torch_dispatch__")


def is_paddle(value: object) -> bool:
    return (
        not isinstance(value, np.ndarray)
        and hasattr(value, "stop_gradient")
        and not is_torch(value)
    )


def is_on_host(tensor: Tensor) -> bool:
    """Whether the torch or Paddle `tensor` is in host memory.

    A value in a Paddle static graph has no device yet.
    """
    if is_torch(tensor):
        return bool(tensor.is_cpu)
    return type(tensor).__name__ != "Value" and bool(tensor.place.is_cpu_place())


def to_host_array(op: str, name: str, value: object) -> np.ndarray:
    """Copies `value`, a list, a number, an array or a host tensor, to a new NumPy array."""
    if is_torch(value) or is_paddle(value):
        tensor: Tensor = value
        if not is_on_host(tensor):
            raise make_value_error(
                f"{op}: {name} must be on the host like the input, got a device tensor"
            )
        # NumPy has no bfloat16 or float8, and Paddle would return the raw bits.
        if any(dtype_name in str(tensor.dtype).lower() for dtype_name in ("bfloat", "float8")):
            tensor = tensor.float() if is_torch(tensor) else tensor.astype("float32")
        value = tensor.detach().numpy()
    try:
        array = np.array(value)
    except (TypeError, ValueError) as error:
        raise make_value_error(
            f"{op}: {name} must be rectangular and on the host: {error}"
        ) from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{op}: {name} must hold numbers of at most 64 bits, got {value!r:.80}")
    if array.size == 0 and not isinstance(value, np.ndarray):
        return array.astype(np.int64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
