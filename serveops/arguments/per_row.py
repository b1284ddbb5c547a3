"""Settings that are a scalar for all rows, or one value per row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from serveops.arguments.scalars import is_framework_tensor, to_float, to_seed
from serveops.backends.dispatch import Backend
from serveops.backends.frameworks import Tensor
from serveops.backends.torch.compile import scalars as traced

type Ints = int | Sequence[int] | Tensor
type Reals = float | Sequence[float] | Tensor
# The types of the settings that `None` disables, in the whole batch or in one row.
type OptionalInts = int | Sequence[int | None] | Tensor | None
type OptionalReals = float | Sequence[float | None] | Tensor | None

_DISABLED_VALUES = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition": 1.0,
    "frequency": 0.0,
    "presence": 0.0,
}


def split_setting(
    backend: Backend,
    op: str,
    name: str,
    value: Any,
    like: Tensor,
    convert_scalar: Callable[..., Any],
) -> tuple[Tensor | None, Any]:
    """Returns the native op's two arguments for `value`: a tensor or None, and a scalar."""
    value_type = type(value)
    if value_type is int or value_type is float:
        return None, convert_scalar(op, name, value)
    # Fast path: a tensor of the same type as `like` needs no framework check.
    is_like_input = value_type is type(like) and value_type is not np.ndarray
    if not is_like_input and not is_framework_tensor(value):
        if name in _DISABLED_VALUES:
            disabled_value = _DISABLED_VALUES[name]
            if value is None:
                return None, disabled_value
            if value_type is list or value_type is tuple:
                value = [disabled_value if item is None else item for item in value]
        if not isinstance(value, (list, tuple, range, np.ndarray)):
            return None, convert_scalar(op, name, value)
        if name in ("seeds", "steps"):  # torch 2.11 cannot trace `convert_scalar is to_seed`.
            value = _to_signed_seeds(op, name, value)
    # The scalar is unused, but must be valid: Paddle infers dtypes without the optional tensors.
    return backend.to_device(op, name, value, like), 1.0 if convert_scalar is to_float else 0


@traced.replace_when_compiling(traced.to_signed_seeds)
def _to_signed_seeds(op: str, name: str, seeds: Any) -> Any:
    """Reinterprets unsigned 64-bit `seeds` as int64.

    NumPy would convert a list of negative and unsigned 64-bit values to floats.
    """
    if isinstance(seeds, np.ndarray):
        return seeds.astype(np.int64) if seeds.dtype.kind == "u" else seeds
    if isinstance(seeds, (list, tuple, range)):
        return [_to_signed_seeds(op, name, seed) for seed in seeds]
    return to_seed(op, name, seeds)
