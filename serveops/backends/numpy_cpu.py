"""The backend for NumPy arrays: the reference."""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from serveops import reference
from serveops.backends.frameworks import Tensor, to_host_array

# The Python process has already loaded libm.
_libc = ctypes.CDLL(None)
_FE_DFL_ENV = ctypes.c_void_p(-1)


def _wrap_in_default_float_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` to run in the default floating-point mode.

    A framework that flushes denormals on this thread does so for NumPy too.
    """

    def call_function(*arguments: Any) -> Any:
        saved_environment = ctypes.create_string_buffer(64)
        _libc.fegetenv(saved_environment)
        _libc.fesetenv(_FE_DFL_ENV)
        try:
            return function(*arguments)
        finally:
            _libc.fesetenv(saved_environment)

    return call_function


ops = SimpleNamespace(
    **{
        name: _wrap_in_default_float_mode(function)
        for name, function in reference.FUNCTIONS.items()
    }
)


def to_device(op: str, name: str, value: Any, like: Tensor, dtype: Any = None) -> np.ndarray:
    array = value if type(value) is np.ndarray else to_host_array(op, name, value)
    return array if dtype is None else array.astype(dtype, copy=False)
