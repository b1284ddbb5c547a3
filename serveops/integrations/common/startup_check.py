"""The checks that a worker runs on its own device before it serves requests.

Each check returns the cause of a failure as one line, or None. No check raises, because a plugin
must fall back to the engine's code and not stop the engine.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

# An engine imports its plugins even if they are disabled, so the cases are imported on first use.
if TYPE_CHECKING:
    from serveops.testing.case import Case
    from serveops.testing.devices import Device

_MAX_MESSAGE_LENGTH = 500


def describe_error(error: Exception) -> str:
    """Returns one line for a log. An `AssertionError` is a check's own message."""
    message = " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
    return message if type(error) is AssertionError else f"{type(error).__name__}: {message}"


def find_failure(check: Callable[[], object]) -> str | None:
    """Calls `check`, which may build or load a library, and describes any exception from it."""
    try:
        check()
    except Exception as error:
        return describe_error(error)
    return None


def find_reference_mismatch(
    create_device: "Callable[[], Device]", cases: "Iterable[Case]"
) -> str | None:
    """Compares the kernels with the NumPy reference. A failed build or load counts as a failure."""
    from serveops.testing.verify import verify_case

    def verify_cases() -> None:
        device = create_device()
        for case in cases:
            try:
                verify_case(case, device)
            # A ValueError means that a kernel reported an invalid value in valid input.
            except (AssertionError, ValueError) as error:
                raise AssertionError(f"{case.op} differs from its reference: {error}") from error

    return find_failure(verify_cases)


def gather_fallback_cause(cause: str | None, group: Any) -> str | None:
    """Returns `cause`, or else that of another rank. `group` is an engine's `GroupCoordinator`.

    Each rank samples for itself, so ranks with different samplers would generate different tokens.
    """
    import torch.distributed as dist

    causes = [cause] * group.world_size
    if group.world_size > 1:
        dist.all_gather_object(causes, cause, group=group.cpu_group)
    failures = (
        f"on tensor-parallel rank {rank}, {text}" for rank, text in enumerate(causes) if text
    )
    return cause or next(failures, None)
