"""The hooks for vllm-ascend's embedding, and for the sampler of its V1 model runner.

`serveops.integrations.vllm.register` installs them. Importing this imports no engine.
"""

import functools
from types import ModuleType
from typing import Any

import wrapt

import serveops
from serveops.integrations.common import vllm_worker
from serveops.integrations.common.signature_check import get_package_directory
from serveops.integrations.common.startup_check import describe_error
from serveops.integrations.vllm_ascend import patch_targets

_SAMPLER = "vllm-ascend's V1 sampler"
_V1_SAMPLER_OPS = ("sample", "top_logprobs", "batch_gather", "apply_penalties_")


def is_installed() -> bool:
    return get_package_directory("vllm_ascend") is not None


def has_v1_runner() -> bool:
    return patch_targets.V1_SAMPLER.get_source_path() is not None


def install_embedding_hook() -> None:
    target = patch_targets.get_embedding_target()
    if cause := target.get_incompatibility_reason():
        vllm_worker.warn_of_fallback("vllm-ascend's embedding", cause)
        return
    [mask_method] = target.signatures
    wrapt.register_post_import_hook(functools.partial(_patch_embedding, mask_method), target.module)
    vllm_worker.logger.info("serveops handles the vocabulary-parallel embedding of vllm-ascend")


def install_v1_sampler_hook() -> None:
    if cause := patch_targets.get_v1_sampler_incompatibility():
        vllm_worker.warn_of_fallback(_SAMPLER, cause)
    else:
        wrapt.register_post_import_hook(_patch_sampler_init, patch_targets.V1_SAMPLER.module)


def _patch_embedding(mask_method: str, module: ModuleType) -> None:
    """Replaces `mask_method` of the embedding class in `module`.

    The class is modified in place, because vllm-ascend's worker registers it with vLLM later.
    """
    layer_class = module.AscendVocabParallelEmbedding
    initialize = layer_class.__init__

    @functools.wraps(initialize)
    def initialize_and_load_kernels(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        # The library loads here because a graph from vLLM's cache calls it without Python.
        if self.tp_size > 1 and not vllm_worker.find_load_failure("npu"):
            setattr(layer_class, mask_method, _mask_input)

    layer_class.__init__ = initialize_and_load_kernels


def _mask_input(self: Any, input_: Any, *bounds: int, **named_bounds: int) -> tuple[Any, Any]:
    return serveops.get_masked_input_and_mask(input_, *bounds, **named_bounds)


def _patch_sampler_init(module: ModuleType) -> None:
    """Wraps the constructor of the sampler in `module` to run the start-up checks.

    The worker has selected its device by the time it creates the first instance.
    """
    sampler_class = module.AscendSampler
    initialize = sampler_class.__init__

    @functools.wraps(initialize)
    def initialize_and_install_sampler(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        _install_sampler_or_fall_back(sampler_class)

    sampler_class.__init__ = initialize_and_install_sampler


@functools.cache
def _install_sampler_or_fall_back(sampler_class: type) -> None:
    try:
        from serveops.integrations.vllm_ascend.sampler import install_sampler
        from serveops.integrations.vllm_ascend.startup_cases import find_npu_failure

        cause = vllm_worker.find_load_failure("npu") or find_npu_failure(*_V1_SAMPLER_OPS)
    except ImportError as error:  # An untested release may lack a name that the plugin uses.
        cause = describe_error(error)
    if vllm_worker.agree_on_sampler(_SAMPLER, cause, "npu"):
        install_sampler(sampler_class)
        vllm_worker.logger.info("serveops handles the sampler of vllm-ascend")
