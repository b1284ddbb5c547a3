"""One call of an op, as data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from serveops.exports import FUNCTIONS
from serveops.reference.faults import format_error

type Arguments = dict[str, Any]
type ExceptionTypes = type[Exception] | tuple[type[Exception], ...]


def quantize_lm_head(weight: Any) -> tuple[Any, ...]:
    head = FUNCTIONS["quantize_lm_head"](weight)
    return head.codes, head.token_stats, head.column_stats


def lm_head(hidden: Any, weight: Any, k: int) -> Any:
    return FUNCTIONS["lm_head"](hidden, FUNCTIONS["quantize_lm_head"](weight), k)


# A case holds only arrays and scalars, so the two functions above hide the `QuantizedHead`.
_CASE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "quantize_lm_head": quantize_lm_head,
    "lm_head": lm_head,
}


@dataclass(frozen=True)
class Case:
    """One call of an op.

    NumPy arrays in `arguments` become the backend's tensors. The reference gives the results.
    """

    op: str
    name: str
    arguments: Arguments
    expected: Sequence[Any] | None = None  # Each result as a list, if known independently.
    fault: str | None = None  # For an invalid input value, the message after the op's name.
    # For an invalid argument, the exception type and a substring of the message.
    argument_error: tuple[ExceptionTypes, str] | None = None

    def __str__(self) -> str:
        return f"{self.op}-{self.name.replace(' ', '_')}"

    @property
    def function(self) -> Callable[..., Any]:
        return _CASE_FUNCTIONS[self.op]

    @property
    def reads_device(self) -> bool:
        """Whether the call selects an overload that reads a size from a tensor's contents."""
        infers_capacity = self.op == "remove_padding" and self.arguments.get("capacity") is None
        return infers_capacity or isinstance(self.arguments.get("token_num"), np.ndarray)

    @property
    def element_count(self) -> int:
        return sum(value.size for value in self.arguments.values() if isinstance(value, np.ndarray))


@dataclass(frozen=True)
class Suite:
    """The test data of one op."""

    op: str
    cases: Callable[[], Iterator[Case]]  # The first is small and valid.
    generate_arguments: Callable[[Random], Arguments]  # Valid arguments, which the fuzzer mutates.
    per_row: tuple[str, ...] = ()  # Arguments that may be [B, 1] too, or come from the host.
    from_host: tuple[str, ...] = ()  # Other arguments that may be lists, arrays or host tensors.
    # For results that are not bit-exact. Takes the arguments, a result's index, and its actual and
    # expected values. Raises `AssertionError` on a mismatch.
    comparator: Callable[[Arguments, int, np.ndarray, np.ndarray], None] | None = None
    # Whether an invalid input value permits any output, and any one of the faults.
    any_fallback_output: bool = False
    # Whether float results come from exp and ln, and so may have the device's `exp_ln_ulps`.
    has_exp_ln_error: bool = False


def format_fault(row: int, code: str, value: object) -> str:
    """Returns a case's `fault` for `row` and `value`. `code` is from error_codes.def."""
    return f"row {row}: {format_error(code, value)}"


def make_case_factory(op: str, **defaults: Any) -> Callable[..., Case]:
    """Returns a `Case` factory that converts lists to arrays and merges in `defaults`."""

    def make_case(
        name: str,
        *,
        expected: Sequence[Any] | None = None,
        fault: str | None = None,
        argument_error: tuple[type[Exception], str] | None = None,
        **arguments: Any,
    ) -> Case:
        merged_arguments = {
            key: _convert_list(value) for key, value in {**defaults, **arguments}.items()
        }
        return Case(op, name, merged_arguments, expected, fault, argument_error)

    return make_case


def _convert_list(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    array = np.array(value)
    return array if array.size else array.astype(np.int64)


def make_nonzero_array(*shape: int, dtype: str = "float32") -> np.ndarray:
    """Returns seeded values that are never zero, so that a missing copy is detected."""
    upper_bound = 127 if np.dtype(dtype).itemsize == 1 else 2047
    return np.random.default_rng(shape).integers(1, upper_bound, shape).astype(dtype)


def make_seeded_ints(low: int, high: int, *shape: int) -> np.ndarray:
    """Returns seeded random integers in `[low, high)`."""
    return np.random.default_rng((abs(high), *shape)).integers(low, high, shape)


def make_cu_seqlens(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
