"""torch-npu's sampling operators."""

from collections.abc import Callable

import torch
from torch import Tensor

from serveops.bench.baselines.torch_sampling import sample_categorical
from serveops.bench.sampler_input import SamplerInput, Settings
from serveops.bench.workload import Baseline

# The largest `top_k` that torch-npu's two sampling operators accept.
_MAX_TOP_K = 1024


def has_npu_filters(settings: Settings) -> bool:
    """Whether `npu_top_k_top_p` can apply `settings`."""
    return not settings.min_p and isinstance(settings.top_k, int) and settings.top_k <= _MAX_TOP_K


def create_filter_tensors(inputs: SamplerInput) -> tuple[Tensor | None, Tensor | None]:
    """Returns per-row int32 `top_k` and float32 `top_p`, with None for a disabled filter."""
    _, top_k, top_p, _ = inputs.settings
    shape, device = inputs.logits.shape[:1], inputs.logits.device
    return (
        torch.full(shape, top_k, dtype=torch.int32, device=device) if top_k else None,
        torch.full(shape, top_p, device=device) if top_p < 1 else None,
    )


def _create_filtering_sampler(first_input: SamplerInput) -> Callable[[SamplerInput], Tensor]:
    top_k, top_p = create_filter_tensors(first_input)

    def sample_tokens(inputs: SamplerInput) -> Tensor:
        logits = torch.ops.npu.npu_top_k_top_p(inputs.masked_logits.float(), p=top_p, k=top_k)
        return sample_categorical(logits)

    return sample_tokens


def _create_fused_sampler(first_input: SamplerInput) -> Callable[[SamplerInput], Tensor]:
    logits, (_, scalar_top_k, scalar_top_p, _) = first_input.logits, first_input.settings
    # The operator skips top-k for a value over 1,024, and top-p for a value of 1.
    top_k = logits.new_full(logits.shape[:1], scalar_top_k or logits.shape[1], dtype=torch.int32)
    top_p = logits.new_full(logits.shape[:1], scalar_top_p)

    def sample_tokens(inputs: SamplerInput) -> Tensor:
        noise = torch.empty_like(inputs.logits, dtype=torch.float32).exponential_()
        return torch.ops.npu.npu_top_k_top_p_sample(inputs.masked_logits, top_k, top_p, noise)[0]

    return sample_tokens


def create_baselines(settings: Settings) -> list[Baseline]:
    """Returns the baselines that apply `settings` with torch-npu's sampling operators.

    With no filter, the "torch" baseline already runs torch-npu's kernels.
    """
    if not (has_npu_filters(settings) and (settings.top_k or settings.top_p < 1)):
        return []
    factories = {"torch-npu": _create_filtering_sampler, "torch-npu fused": _create_fused_sampler}
    return [
        Baseline(name, factory, devices=("npu",), module="torch_npu", is_factory=True)
        for name, factory in factories.items()
    ]
