"""FlashInfer's samplers."""

import itertools
from typing import Any

from serveops.bench.sampler_input import SamplerInput, Settings
from serveops.bench.workload import Baseline

_SEEDS = itertools.count()
_MAX_FUSED_TOP_K = 1024


def _sample_tokens(inputs: SamplerInput) -> Any:
    from flashinfer import sampling

    logits, (_, top_k, top_p, min_p) = inputs.masked_logits, inputs.settings
    # The deterministic mode is faster with top-k, and slower without it.
    options = {"deterministic": bool(top_k), "seed": next(_SEEDS), "offset": 0}
    if isinstance(top_k, tuple):
        top_k, top_p = inputs.keywords["top_k"], inputs.keywords["top_p"]
    if inputs.settings.top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, **options)
    if min_p:
        return sampling.min_p_sampling_from_probs(sampling.softmax(logits), min_p, **options)
    if top_p < 1:
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p, **options)
    return sampling.sampling_from_logits(logits, **options)


def _sample_with_fused_kernel(inputs: SamplerInput) -> Any:
    from flashinfer import cake_sampling, sampling

    _, top_k, top_p, _ = inputs.settings
    probabilities = sampling.softmax(inputs.masked_logits)
    return cake_sampling.top_k_top_p_sampling_from_probs(
        probabilities, top_k, top_p, philox_seed=next(_SEEDS), philox_offset=0
    )


def create_baselines(settings: Settings) -> list[Baseline]:
    temperature, top_k, top_p, min_p = settings
    if temperature == 0 or (min_p and (top_k or top_p < 1)):
        return []  # FlashInfer has no kernel for these settings.
    functions = {"FlashInfer": _sample_tokens}
    if isinstance(top_k, int) and 0 < top_k <= _MAX_FUSED_TOP_K:
        functions["FlashInfer fused"] = _sample_with_fused_kernel
    return [
        Baseline(name, function, devices=("cuda",), module="flashinfer")
        for name, function in functions.items()
    ]
