"""The entry point for vLLM and vllm-ascend, which replaces their embedding and their sampler."""

import functools
import os

from serveops.integrations import vllm_ascend
from serveops.integrations.common.vllm_worker import load_failures, logger, warn_of_fallback
from serveops.integrations.vllm import patch_targets, runner_hook

ENABLE_VARIABLE = "SERVEOPS_VLLM"


def is_enabled() -> bool:
    return os.environ.get(ENABLE_VARIABLE) == "1"


def register() -> None:
    """vLLM calls this in each of its processes. It does nothing unless `SERVEOPS_VLLM=1`.

    It initializes no device and loads no kernel; a worker does that when it loads the model. For a
    part of the engine that it cannot replace, it logs one warning and keeps the engine's code.
    """
    if is_enabled():
        _install_plugin()


@functools.cache
def _install_plugin() -> None:
    from vllm import envs

    # Part of the key of vLLM's compile cache, so that no cached graph calls a missing library.
    envs.environment_variables[ENABLE_VARIABLE] = lambda: (
        is_enabled() and not any(load_failures.values())
    )
    if vllm_ascend.is_installed():
        _install_for_vllm_ascend()
    else:
        _install_for_vllm()


def _install_for_vllm_ascend() -> None:
    vllm_ascend.install_embedding_hook()
    if vllm_ascend.has_v1_runner():
        vllm_ascend.install_v1_sampler_hook()
        # These releases choose a runner later. The hook warns if they choose an unsupported one.
        runner_hook.install_hook()
    elif cause := patch_targets.get_sampler_incompatibility():
        warn_of_fallback("vllm-ascend's sampler", cause)
    else:
        runner_hook.install_hook()


def _install_for_vllm() -> None:
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        platform = type(current_platform).__name__
        warn_of_fallback("vllm's embedding and sampler", f"there are no kernels for {platform}")
        return
    causes = {}
    if cause := patch_targets.EMBEDDING.get_incompatibility_reason() or _find_embedding_conflict():
        causes["embedding"] = cause
    else:
        from serveops.integrations.vllm.embedding import VocabParallelEmbedding

        VocabParallelEmbedding.register_oot(VocabParallelEmbedding, name="VocabParallelEmbedding")
        logger.info("serveops handles the vocabulary-parallel embedding of vllm")
    if cause := patch_targets.get_sampler_incompatibility():
        causes["sampler"] = cause
    else:
        runner_hook.install_hook()
    if causes:
        warn_of_fallback(f"vllm's {' and '.join(causes)}", "; ".join(causes.values()))


def _find_embedding_conflict() -> str | None:
    from vllm.model_executor.custom_op import op_registry_oot

    if registered_class := op_registry_oot.get("VocabParallelEmbedding"):
        class_name = f"{registered_class.__module__}.{registered_class.__name__}"
        return f"{class_name} has already replaced VocabParallelEmbedding"
    return None
