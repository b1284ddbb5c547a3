"""The backend for Paddle tensors and graph values. Importing it registers the ops."""

from typing import Any

import numpy as np
import paddle

from serveops.backends.frameworks import Tensor, is_torch, to_host_array
from serveops.backends.paddle.eager import ops
from serveops.backends.paddle.native import extension
from serveops.backends.paddle.static_graph.activation import monitor_graph_loading

__all__ = ["ops", "to_device"]

_TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value)

monitor_graph_loading()


def to_device(op: str, name: str, value: Any, like: Tensor, dtype: Any = None) -> Tensor:
    """Converts `value` to a tensor. The C++ binding copies a host tensor to the device."""
    if not isinstance(value, _TENSOR_TYPES):
        value = _convert_host_value(op, name, value)
    if dtype is None:
        return value
    dtype = getattr(paddle, dtype) if isinstance(dtype, str) else dtype
    return value if value.dtype == dtype else value.astype(dtype)


def _convert_host_value(op: str, name: str, value: Any) -> Tensor:
    if is_torch(value):
        raise TypeError(
            f"{op}: {name} must not be a torch tensor when the input is a Paddle tensor"
        )
    is_eager = paddle.in_dynamic_mode()
    if not is_eager and any(type(item) is paddle.pir.Value for item in paddle.utils.flatten(value)):
        # After a TypeError, SOT retries with the list's numbers as constants.
        raise TypeError(f"{op}: {name} must be one tensor or constants, got a list of graph values")
    array = to_host_array(op, name, value)
    # Paddle would read uint16 as bfloat16, and has no wider unsigned type.
    if array.dtype.name in ("uint16", "uint32", "uint64", "float128"):
        raise TypeError(f"{op}: {name} must have a dtype that Paddle has, got {array.dtype}")
    return extension.convert_array(array) if is_eager else _create_graph_constant(array)


def _create_graph_constant(array: np.ndarray) -> Tensor:
    if array.dtype != np.int64 or np.array_equal(array, array.astype(np.int32)):
        widened_array = array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
        return paddle.assign(widened_array).astype(array.dtype.name)
    # A graph stores constants as doubles, which cannot represent every int64.
    high_bits, low_bits = (
        paddle.assign(np.asarray(half)) for half in (array >> 32, array & 0xFFFFFFFF)
    )
    return high_bits * paddle.full([], 2**32, "int64") + low_bits
