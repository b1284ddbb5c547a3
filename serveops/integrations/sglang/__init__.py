"""The entry point for SGLang, which replaces its sampler and its verification of draft trees."""

import functools
import logging
import os
from types import ModuleType
from typing import Any

import wrapt

from serveops.integrations.sglang import patch_targets

ENABLE_VARIABLE = "SERVEOPS_SGLANG"
# Some platforms and modes override the user's `--sampling-backend`. A factory under a built-in name
# is always used, and SGLang's own sampler, which checks that name, still works as the fallback.
_BACKEND_NAMES = ("flashinfer", "pytorch")

logger = logging.getLogger("sglang.serveops")


def is_enabled() -> bool:
    return os.environ.get(ENABLE_VARIABLE) == "1"


def register() -> None:
    """SGLang calls this in each of its processes. It does nothing unless `SERVEOPS_SGLANG=1`.

    It initializes no device and loads no kernel; a scheduler does that when it creates its sampler.
    If it cannot replace the sampler, it logs one warning and keeps SGLang's code.
    """
    if not is_enabled():
        return
    if cause := patch_targets.REGISTRY.get_incompatibility_reason():
        _warn_of_fallback("sampler", cause)
    else:
        wrapt.register_post_import_hook(_register_factories, patch_targets.REGISTRY.module)


def _register_factories(module: ModuleType) -> None:
    for name in _BACKEND_NAMES:
        module.register_sampler_backend(name, _create_sampler)


def _create_sampler() -> Any:
    from sglang.srt.layers.sampler import Sampler as UpstreamSampler

    if not _activate_plugin():
        return UpstreamSampler()
    from serveops.integrations.sglang.sampler import Sampler

    return Sampler()


@functools.cache
def _activate_plugin() -> bool:
    """Runs the start-up checks once, although a scheduler creates a sampler for each model."""
    from serveops.integrations.sglang import startup

    if cause := startup.find_sampler_fallback_cause():
        _warn_of_fallback("sampler", cause)
        return False
    logger.info("serveops handles the sampling of sglang")
    if startup.is_speculative():
        if cause := startup.find_verification_fallback_cause():
            _warn_of_fallback("verification of drafts", cause)
        else:
            from serveops.integrations.sglang.verification import install_hooks

            install_hooks()
            logger.info("serveops handles the verification of sglang's drafts")
    return True


def _warn_of_fallback(component: str, cause: str) -> None:
    logger.warning("serveops falls back to sglang's %s: %s", component, cause)
