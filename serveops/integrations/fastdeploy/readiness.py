"""The plugin's start-up check and its log."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from serveops.integrations.fastdeploy.patch_targets import PACKING_OPS

_CHECKED_OPS = (*PACKING_OPS, "batch_gather", "sample", "sampling_mask", "top_logprobs")
# Larger cases would only delay the start.
_MAX_CHECKED_ELEMENTS = 200_000

_logger = logging.getLogger("serveops.fastdeploy")


@functools.cache
def _log_message_once(level: int, message: str) -> None:
    _logger.setLevel(logging.INFO)
    # FastDeploy configures only its own loggers, and writes a worker's stderr to its log file.
    if not _logger.hasHandlers():
        _logger.addHandler(logging.StreamHandler())
    _logger.log(level, message)


def log_replacement(description: str) -> None:
    _log_message_once(logging.INFO, f"serveops replaces FastDeploy's {description}")


def log_fallback(description: str, reason: str) -> None:
    _log_message_once(
        logging.WARNING, f"serveops falls back to FastDeploy's {description}: {reason}"
    )


@functools.cache
def are_kernels_verified() -> bool:
    """Builds the library, and compares its kernels with the reference on the current device.

    This check runs in a worker's first step, because the worker has selected its device by then.
    """
    import paddle

    from serveops.integrations.common.startup_check import find_reference_mismatch
    from serveops.testing.cases import SUITES
    from serveops.testing.devices import PaddleDevice

    cases = (
        case
        for op in _CHECKED_OPS
        for case in SUITES[op].cases()
        if not (case.fault or case.argument_error) and case.element_count <= _MAX_CHECKED_ELEMENTS
    )
    if cause := find_reference_mismatch(lambda: PaddleDevice(paddle.get_device()), cases):
        log_fallback("packing and sampling", f"the start-up check failed: {cause}")
    return cause is None


def guard_replacement(
    replacement: Callable[..., Any], upstream: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a function that calls `replacement`, or `upstream` if the start-up check fails."""

    @functools.wraps(upstream, assigned=("__name__", "__doc__"), updated=())
    def call_replacement_or_upstream(*arguments: Any, **keywords: Any) -> Any:
        return (replacement if are_kernels_verified() else upstream)(*arguments, **keywords)

    return call_replacement_or_upstream
