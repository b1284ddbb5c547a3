"""Reads the logits and the per-request tables of the sampling ops."""

from collections.abc import Callable

import numpy as np

from serveops.reference import faults
from serveops.reference.checks import MAX_INT32, MAX_INT64, Checks

_FLOATS = ("float32", "float16", "bfloat16")
Predicate = Callable[[np.ndarray], np.ndarray]


def read_logits_shape(checks: Checks, logits: np.ndarray) -> tuple[int, int]:
    checks.expect_dtype(
        "logits", logits, logits.dtype.name in _FLOATS, "float32, float16 or bfloat16"
    )
    checks.expect_rank("logits", logits, 2, 2, "[B, V]")
    if max(logits.shape) > MAX_INT32:
        checks.reject_shape("logits", logits, "fewer than 2^31 rows and columns")
    checks.expect_result_fits(*logits.shape)
    return logits.shape[0], logits.shape[1]


def read_float32(checks: Checks, name: str, values: np.ndarray) -> np.ndarray:
    is_accepted = values.dtype.name in (*_FLOATS, "float64", "int32", "int64")
    checks.expect_dtype(name, values, is_accepted, "a float of 16 to 64 bits, int32 or int64")
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


class Requests:
    """Reads each table at each row's request. A row with no request reads any entry."""

    def __init__(self, checks: Checks, rows: np.ndarray | None, batch_size: int) -> None:
        self.check, self.has_rows = checks, rows is not None
        self.ids = (
            np.arange(batch_size)
            if rows is None
            else checks.read_per_row_ints("rows", rows, batch_size)
        )
        self.request_count = MAX_INT64
        self.fault_conditions: list[faults.FaultCondition] = []

    @property
    def is_present(self) -> np.ndarray:
        return (self.ids >= 0) & (self.ids < self.request_count)

    def read_table(self, name: str, values: np.ndarray) -> np.ndarray:
        if not self.has_rows and len(values) != len(self.ids):
            self.check.reject_shape(name, values, f"{len(self.ids)} rows")
        self.request_count = min(self.request_count, len(values))
        if len(values) == 0:
            return np.zeros(self.ids.shape + values.shape[1:], values.dtype)
        return values[self.ids.clip(0, len(values) - 1)]

    def read_int_setting(self, name: str, tensor: np.ndarray | None, scalar: int) -> np.ndarray:
        values = (
            np.array(scalar, np.int64) if tensor is None else self.check.read_ints(name, tensor)
        )
        return self._read_setting(name, values)

    def read_real_setting(
        self, name: str, tensor: np.ndarray | None, scalar: float, code: str, is_valid: Predicate
    ) -> np.ndarray:
        """Returns each row's float32 value of the setting `name`, from `tensor` or else `scalar`.

        If `is_valid` fails, a value of `tensor` records the fault `code`, and `scalar` raises.
        """
        values = read_float32(self.check, name, np.array(scalar) if tensor is None else tensor)
        if tensor is None and not is_valid(values):
            self.check.reject_argument(faults.format_error(code, values.flat[0]))
        values = self._read_setting(name, values)
        self.fault_conditions.append((code, ~is_valid(values), values))
        return values

    def report_faults(self, *other_conditions: faults.FaultCondition) -> np.ndarray:
        """Reports each row's first fault. Returns the rows with a request and valid settings."""
        missing_request_condition = ("kRequest", ~self.is_present & (self.ids != -1), self.ids)
        row_conditions = [
            (code, is_invalid & self.is_present, values)
            for code, is_invalid, values in (*self.fault_conditions, *other_conditions)
        ]
        faults.report_rows(self.check.op, missing_request_condition, *row_conditions)
        return self.is_present & ~np.any(
            [is_invalid for _, is_invalid, _ in self.fault_conditions], axis=0
        )

    def _read_setting(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.size == 1 and values.ndim <= 2:
            return np.full(len(self.ids), values.item(), values.dtype)
        return self.read_table(name, self.check.read_column(name, values, None))
