"""Installs the sampler when vLLM's V2 model runner has loaded its model.

vllm-ascend's V2 runner is a subclass of that runner. Importing this imports neither engine.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

import wrapt

from serveops.integrations.common import vllm_worker
from serveops.integrations.common.startup_check import describe_error, find_failure
from serveops.integrations.vllm import patch_targets

LM_HEAD_VARIABLE = "SERVEOPS_VLLM_LM_HEAD"


def install_hook() -> None:
    wrapt.register_post_import_hook(_patch_load_model, patch_targets.RUNNER.module)


def _patch_load_model(module: ModuleType) -> None:
    load_model = getattr(module.GPUModelRunner, "load_model", None)
    if load_model is None:
        vllm_worker.warn_of_fallback("vllm's sampler", "GPUModelRunner has no method load_model")
        return

    @functools.wraps(load_model)
    def load_model_and_install_sampler(runner: Any, *args: Any, **kwargs: Any) -> None:
        load_model(runner, *args, **kwargs)
        # Pooling models, and pipeline stages other than the last, have no sampler.
        if runner.sampler is not None:
            install_sampler_or_fall_back(runner)

    module.GPUModelRunner.load_model = load_model_and_install_sampler


def install_sampler_or_fall_back(runner: Any) -> None:
    device_type = runner.device.type
    engine = "vllm-ascend" if device_type == "npu" else "vllm"
    cause = find_fallback_cause(runner)
    if vllm_worker.agree_on_sampler(f"{engine}'s sampler", cause, device_type):
        from serveops.integrations.vllm.drafter import has_draft_sampler
        from serveops.integrations.vllm.installation import install_sampler

        install_sampler(runner)
        vllm_worker.logger.info("serveops handles the sampling of %s", engine)
        if has_draft_sampler(runner.speculator):
            vllm_worker.logger.info("serveops samples the drafts with the target's noise")
        if os.environ.get(LM_HEAD_VARIABLE) == "1":
            _install_lm_head(runner)


def _install_lm_head(runner: Any) -> None:
    import_module = functools.partial(importlib.import_module, f"{__package__}.lm_head")
    if cause := find_failure(import_module):  # An untested release may lack an imported name.
        vllm_worker.warn_of_fallback("vllm's LM head", cause)
    else:
        import_module().install_lm_head_or_fall_back(runner)


def find_fallback_cause(runner: Any) -> str | None:
    """Returns why `runner` must keep vLLM's sampler, or None. Never raises an exception."""
    try:
        return patch_targets.get_sampler_incompatibility() or _check_runner(runner)
    except Exception as error:  # An untested release may lack any name that the plugin uses.
        return f"the check of vLLM {patch_targets.get_version()} raised {describe_error(error)}"


def _check_runner(runner: Any) -> str | None:
    from serveops.integrations.vllm.installation import get_unsupported_feature

    device_type = runner.device.type
    if feature := get_unsupported_feature(runner):
        return f"{feature} is not supported"
    if failure := vllm_worker.find_load_failure(device_type):
        return failure
    if device_type == "npu":
        from serveops.integrations.vllm_ascend.startup_cases import find_npu_failure

        if failure := find_npu_failure("sample", "top_logprobs", "sampling_mask"):
            return failure
    if patch_targets.is_tested_release():
        return None
    from serveops.integrations.vllm.comparison import find_sampler_mismatch

    mismatch = find_sampler_mismatch(runner)
    return mismatch and f"vLLM {patch_targets.get_version()} is untested, and {mismatch}"
