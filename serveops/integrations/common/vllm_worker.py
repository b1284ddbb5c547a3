"""Code shared by the vLLM and vllm-ascend plugins. Importing this imports neither engine."""

import functools
import logging

import serveops
from serveops.integrations.common.startup_check import find_failure, gather_fallback_cause

# A child of vLLM's logger, to share its handlers and level.
logger = logging.getLogger("vllm.serveops")
# The result of loading the library, by device type: None, or the cause of the failure.
load_failures: dict[str, str | None] = {}


@functools.cache
def warn_of_fallback(component: str, cause: str) -> None:
    """Logs each distinct warning once in a process."""
    logger.warning("serveops falls back to %s: %s", component, cause)


def find_load_failure(device_type: str) -> str | None:
    """Builds and loads the library once. If that fails, logs one warning and returns the cause."""
    import torch

    if device_type not in load_failures:
        cause = find_failure(lambda: serveops.load(torch.empty(0, device=device_type)))
        load_failures[device_type] = cause
        if cause:
            warn_of_fallback("the engine's own kernels", cause)
    return load_failures[device_type]


def agree_on_sampler(component: str, cause: str | None, device_type: str) -> bool:
    """Returns whether no tensor-parallel rank has a `cause` to fall back, and otherwise warns."""
    from vllm.distributed import parallel_state

    if parallel_state.model_parallel_is_initialized():
        cause = gather_fallback_cause(cause, parallel_state.get_tp_group())
    # `find_load_failure` has already logged a failure to load.
    if cause and not load_failures.get(device_type):
        warn_of_fallback(component, cause)
    return not cause
