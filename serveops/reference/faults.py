"""Invalid input values, with the messages of csrc_common/core/error_codes.def."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from serveops.core.op_table import SOURCE_DIR

# An error code, the rows that have the error, and each row's value for the message.
type FaultCondition = tuple[str, np.ndarray, np.ndarray]

_TABLE = (SOURCE_DIR / "csrc_common" / "core" / "error_codes.def").read_text(encoding="utf-8")
_MESSAGES = {
    code: "".join(re.findall(r'"(.*)"', literals)).replace("{f}", "{}")
    for code, literals in re.findall(r'^ERROR_CODE\((\w+),((?:\s*".*")+)\)', _TABLE, re.MULTILINE)
}
_recorded: ContextVar[list[str] | None] = ContextVar("recorded", default=None)


@contextmanager
def record_faults() -> Iterator[list[str]]:
    """Makes the reference record faults and return the fallback output, as a device does."""
    messages: list[str] = []
    token = _recorded.set(messages)
    try:
        yield messages
    finally:
        _recorded.reset(token)


def _format_number(value: object) -> str:
    """Formats a float32 with the fewest digits that round-trip."""
    if not isinstance(value, np.floating):
        return str(value)
    texts = [f"{value:.{digits}g}" for digits in range(6, 10)]
    return next((text for text in texts if np.float32(text) == np.float32(value)), texts[0])


def format_error(code: str, value: object) -> str:
    """The message of an error code, such as "kIndex", for the invalid `value`."""
    return _MESSAGES[code].format(_format_number(value))


def report_fault(op: str, row: int, description: str) -> None:
    message = f"{op}: row {row}: {description}"
    messages = _recorded.get()
    if messages is None:
        raise ValueError(message)
    messages.append(message)


def report_rows(op: str, *conditions: FaultCondition, per_row: int = 1) -> None:
    """Reports the first condition that holds for each element, in order."""
    for index in np.flatnonzero(np.any([is_invalid for _, is_invalid, _ in conditions], axis=0)):
        code, _, values = next(condition for condition in conditions if condition[1][index])
        report_fault(op, int(index) // per_row, format_error(code, values[index]))


def clamp_spans(
    bounds: np.ndarray, token_count: int
) -> tuple[np.ndarray, np.ndarray, FaultCondition]:
    """Returns each sequence's start and end from `bounds`, and the fault condition.

    The starts and ends are clamped to be ordered and in `[0, token_count]`.
    """
    starts = bounds[:-1].clip(0, token_count)
    ends = bounds[1:].clip(starts, token_count)
    invalid_start = starts != bounds[:-1]
    invalid_start[:1] |= bounds[0] != 0
    invalid_values = np.where(invalid_start, bounds[:-1], bounds[1:])
    return starts, ends, ("kBoundary", invalid_start | (ends != bounds[1:]), invalid_values)
