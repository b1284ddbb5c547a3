"""Argument checks, with the messages of csrc_common/core/argument.h."""

import math
import warnings
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

MAX_INT32 = 2**31 - 1
MAX_INT64 = 2**63 - 1
MAX_ELEMENTS = 2**48


@dataclass(frozen=True)
class Checks:
    op: str

    def reject_argument(self, message: str) -> NoReturn:
        raise ValueError(f"{self.op}: {message}")

    def reject_shape(self, name: str, array: np.ndarray, expected: str) -> NoReturn:
        self.reject_argument(f"{name} must have {expected}, got shape {list(array.shape)}")

    def expect_dtype(self, name: str, array: np.ndarray, is_accepted: bool, expected: str) -> None:
        if not is_accepted:
            raise TypeError(f"{self.op}: {name} must be {expected}, got {array.dtype}")

    def read_ints(self, name: str, array: np.ndarray) -> np.ndarray:
        """Returns `array`, which must be int32 or int64, as int64."""
        self.expect_dtype(
            name, array, array.dtype.kind == "i" and array.itemsize >= 4, "int32 or int64"
        )
        return array.astype(np.int64, copy=False)

    def expect_rank(
        self, name: str, array: np.ndarray, min_rank: int, max_rank: int | None, shape: str
    ) -> None:
        if array.ndim < min_rank or (max_rank is not None and array.ndim > max_rank):
            self.reject_argument(f"{name} must have shape {shape}, got {array.ndim} dimensions")

    def expect_writable_array(self, name: str, array: np.ndarray) -> None:
        has_overlap, extent_bytes = False, array.itemsize
        for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
            has_overlap |= size > 1 and stride < extent_bytes
            extent_bytes += stride * (size - 1)
        if array.size and (has_overlap or not array.flags.writeable):
            self.reject_argument(
                f"{name} must not be an expanded or overlapping view, nor read-only"
            )

    def expect_in_range(self, name: str, value: int, min_value: int, max_value: int) -> None:
        if not min_value <= value <= max_value:
            self.reject_argument(f"{name} must be between {min_value} and {max_value}, got {value}")

    def expect_result_fits(self, row_count: int, *row_shape: int) -> None:
        if row_count * max(row_size := math.prod(row_shape), 1) > MAX_ELEMENTS:
            self.reject_argument(
                f"the result must have at most 2^48 elements, got {row_count} x {row_size}"
            )

    def read_per_row_ints(
        self, name: str, array: np.ndarray, row_count: int | None = None
    ) -> np.ndarray:
        """Returns the values of `array`, which must be `[B]` or `[B, 1]`, as int64."""
        return self.read_column(name, self.read_ints(name, array), row_count)

    def read_column(self, name: str, array: np.ndarray, row_count: int | None) -> np.ndarray:
        self.expect_rank(name, array, 1, 2, "[B] or [B, 1]")
        if array.shape[1:] not in ((), (1,)):
            self.reject_shape(name, array, "shape [B] or [B, 1]")
        if row_count is not None and len(array) != row_count:
            self.reject_shape(name, array, f"{row_count} rows")
        return array.reshape(len(array))

    def read_first_rows(self, name: str, array: np.ndarray, row_count: int) -> np.ndarray:
        if len(array) < row_count:
            self.reject_shape(name, array, f"at least {row_count} rows")
        return array[:row_count]

    def read_cu_seqlens(self, name: str, array: np.ndarray) -> np.ndarray:
        bounds = self.read_per_row_ints(name, array)
        self.read_first_rows(name, array, 1)
        return bounds

    def encode_fill(self, value: complex, dtype: np.dtype) -> np.ndarray:
        if value == 0 and math.copysign(1, value.real) > 0:
            return np.zeros((), dtype)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A cast that loses precision is rejected below.
            element = np.array(value).astype(dtype)
        if element.item() != value and not (value != value and element != element):
            self.reject_argument(f"fill must be a value that {dtype} holds exactly, got {value}")
        return element
