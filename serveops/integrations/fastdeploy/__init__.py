"""The FastDeploy plugin, which replaces the engine's packing ops and its sampling."""

import functools

import wrapt

from serveops.integrations.fastdeploy.patch_targets import OPS_MODULE, SAMPLER_MODULE
from serveops.integrations.fastdeploy.readiness import log_fallback


@functools.cache
def register() -> None:
    """FastDeploy calls this in each of its processes, if `FD_PLUGINS` names serveops.

    It initialises no device and loads no kernel. A worker's first step does that.
    """
    from fastdeploy.platforms import current_platform

    # Other platforms use the same modules, and serveops has no Paddle kernels for them.
    if not current_platform.is_cuda():
        log_fallback("packing and sampling", "the platform is not CUDA")
        return
    wrapt.register_post_import_hook(f"{__name__}.packing:patch_packing_ops", OPS_MODULE)
    wrapt.register_post_import_hook(f"{__name__}.sampler:patch_sampler", SAMPLER_MODULE)
