"""Checks a sampler's tokens against the exact filtered distribution."""

import math
from typing import Literal

import torch
from torch import Tensor

from serveops.bench.sampler_input import SamplerInput
from serveops.bench.workload import Arguments

_FALSE_POSITIVE_RATE = 1e-7
_TOP_P_TOLERANCE = 1e-3  # Samplers round the sum of a row differently.


def are_both_samplers_correct(
    actual_tokens: Tensor, baseline_tokens: Tensor, arguments: Arguments
) -> bool:
    return all(
        follows_distribution(tokens, arguments[0]) for tokens in (actual_tokens, baseline_tokens)
    )


def follows_distribution(
    tokens: Tensor,
    inputs: SamplerInput,
    filter_order: Literal["min_p_first", "joint"] = "min_p_first",
    truncate_top_p: bool = False,
) -> bool:
    """Whether `tokens`, `[calls, B]`, pass the filters and a Kolmogorov-Smirnov test."""
    logits, settings = inputs.masked_logits.float(), inputs.settings
    if logits.device.type == "npu":  # The NPU does not support float64.
        logits, tokens = logits.cpu(), tokens.cpu()
    if tokens.min() < 0 or tokens.max() >= logits.shape[1]:
        return False
    top_k, top_p, min_p = (
        torch.tensor(settings.get_row_values(name, len(logits)), device=logits.device)[:, None]
        for name in ("top_k", "top_p", "min_p")
    )
    sorted_logits = logits.sort(descending=True).values
    weights = (sorted_logits - sorted_logits[:, :1]).double().exp()
    ranks = torch.arange(logits.shape[1], device=logits.device)
    top_k = top_k if settings.temperature else torch.ones_like(top_k)
    row_mass = weights.sum(1, keepdim=True)
    weights *= (weights >= min_p) & ((ranks < top_k) | (top_k <= 0))
    weights /= row_mass if filter_order == "joint" else weights.sum(1, keepdim=True)
    mass_above = weights.cumsum(1) - weights
    allowed_counts = ((mass_above < top_p + _TOP_P_TOLERANCE) & (weights > 0)).sum(1, keepdim=True)
    cdf = torch.nn.functional.pad((weights * (mass_above < top_p)).cumsum(1), (1, 0))
    if truncate_top_p:
        cdf = torch.minimum(cdf, top_p)

    sampled_logits = logits.gather(1, tokens.T.long().contiguous())
    # Samplers break ties differently, so a token represents the ranks [start, end) of its logit.
    start, end = (
        torch.searchsorted(-sorted_logits, -sampled_logits, side=side) for side in ("left", "right")
    )
    start_quantiles, end_quantiles = (cdf.gather(1, rank) / cdf[:, -1:] for rank in (start, end))
    # For a correct sampler, `quantiles` are uniform on [0, 1].
    quantiles = (
        torch.lerp(start_quantiles, end_quantiles, torch.rand_like(start_quantiles))
        .flatten()
        .sort()
        .values
    )
    uniform_quantiles = torch.linspace(0, 1, len(quantiles), device=quantiles.device)
    critical_value = math.sqrt(math.log(2 / _FALSE_POSITIVE_RATE) / (2 * len(quantiles)))
    return bool(
        (start < allowed_counts).all()
        and (quantiles - uniform_quantiles).abs().max() < critical_value
    )
