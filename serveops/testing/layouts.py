"""Input dtypes, strides and containers. Each must give the results of the canonical layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from serveops.testing.case import Case, Suite
from serveops.testing.devices import Device


def _keep_array(suite: Suite, name: str, array: np.ndarray) -> np.ndarray:
    return array


def _make_contiguous_tensor(device: Device, suite: Suite, name: str, array: np.ndarray) -> Any:
    return device.to_tensor(array)


@dataclass(frozen=True)
class InputLayout:
    name: str
    # `convert` also applies to the reference's input.
    convert: Callable[[Suite, str, np.ndarray], np.ndarray] = _keep_array
    to_tensor: Callable[[Device, Suite, str, np.ndarray], Any] = _make_contiguous_tensor

    def __str__(self) -> str:
        return self.name


def _narrow_to_int32(suite: Suite, name: str, array: np.ndarray) -> np.ndarray:
    int32_array = array.astype(np.int32) if array.dtype == np.int64 else array
    return int32_array if int32_array is array or np.array_equal(int32_array, array) else array


def _reshape_to_column(suite: Suite, name: str, array: np.ndarray) -> np.ndarray:
    return array[:, None] if name in suite.per_row and array.ndim == 1 else array


def _make_strided_tensor(device: Device, suite: Suite, name: str, array: np.ndarray) -> Any:
    return device.to_tensor(np.stack([array, np.ones_like(array)], axis=-1))[..., 0]


def _make_transposed_tensor(device: Device, suite: Suite, name: str, array: np.ndarray) -> Any:
    return (
        device.reverse_axes(device.to_tensor(array.T))
        if array.ndim > 1
        else device.to_tensor(array)
    )


def _make_unaligned_tensor(device: Device, suite: Suite, name: str, array: np.ndarray) -> Any:
    if array.size == 0:
        return device.to_tensor(array)
    return device.to_tensor(np.insert(array.ravel(), 0, 1))[1:].reshape(array.shape)


def _make_row_slice(device: Device, suite: Suite, name: str, array: np.ndarray) -> Any:
    if array.ndim == 0:
        return device.to_tensor(array)
    pad_widths = [(0, 0)] * (array.ndim - 1) + [(1, 2)]
    return device.to_tensor(np.pad(array, pad_widths, constant_values=1))[..., 1:-2]


def _make_host_layout(name: str, convert: Callable[[Device, np.ndarray], Any]) -> InputLayout:
    def to_tensor(device: Device, suite: Suite, argument: str, array: np.ndarray) -> Any:
        # A list with no elements cannot express its shape.
        is_secondary = argument in suite.per_row + suite.from_host
        is_host_argument = is_secondary and (array.size > 0 or array.ndim == 1)
        return convert(device, array) if is_host_argument else device.to_tensor(array)

    return InputLayout(name, to_tensor=to_tensor)


CANONICAL = InputLayout("canonical")
LAYOUTS = (
    CANONICAL,
    InputLayout("int32", convert=_narrow_to_int32),
    InputLayout("columns", convert=_reshape_to_column),
    InputLayout("strided", to_tensor=_make_strided_tensor),
    InputLayout("transposed", to_tensor=_make_transposed_tensor),
    InputLayout("unaligned", convert=_narrow_to_int32, to_tensor=_make_unaligned_tensor),
    InputLayout("wider_rows", to_tensor=_make_row_slice),
    _make_host_layout("lists", lambda device, array: array.tolist()),
    _make_host_layout("arrays", lambda device, array: array.copy()),
    _make_host_layout("host_tensors", lambda device, array: device.to_host_tensor(array)),
)


def get_layouts(case: Case) -> tuple[InputLayout, ...]:
    """Returns the layouts in which to run `case`.

    An argument error gets only the canonical layout, since its message may name a dtype or shape. A
    large case gets two layouts.
    """
    if case.argument_error:
        return (CANONICAL,)
    if case.element_count > 20_000:
        return tuple(layout for layout in LAYOUTS if layout.name in ("canonical", "unaligned"))
    return LAYOUTS
