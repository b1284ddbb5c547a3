"""Workloads for `filter_order`, `truncate_top_p` and `sampling_mask`.

The baseline of each is `serveops.sample` in its default mode, on the same input.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import serveops
from serveops.bench.distribution_check import follows_distribution
from serveops.bench.sampler_input import Request, SamplerInput, Settings, sample_with_serveops
from serveops.bench.workload import Arguments, Baseline, Workload
from serveops.bench.workloads.sampling import (
    DTYPES_AND_BATCHES,
    TOP_P_REQUESTS,
    create_sample_workload,
)

_MODES: dict[str, dict[str, Any]] = {
    "joint": {"filter_order": "joint"},
    "truncate_top_p": {"truncate_top_p": True},
}
_MODE_REQUESTS = {
    **TOP_P_REQUESTS,
    "top-k 50, top-p 0.9": Request(Settings(top_k=50, top_p=0.9)),
}
_MASK_REQUESTS = {
    "top-k 50": Request(Settings(top_k=50)),
    "top-k 1,024": Request(Settings(top_k=1024)),
    "top-k 1,024, top-p 0.95, model logits": Request(Settings(top_k=1024, top_p=0.95), "model"),
}


def _are_both_modes_correct(
    mode: dict[str, Any], actual_tokens: Tensor, baseline_tokens: Tensor, arguments: Arguments
) -> bool:
    (inputs,) = arguments
    return follows_distribution(actual_tokens, inputs, **mode) and follows_distribution(
        baseline_tokens, inputs
    )


def _compute_bitmask(inputs: SamplerInput) -> Tensor:
    max_ids = inputs.settings.top_k
    return serveops.sampling_mask(inputs.logits, max_ids, **inputs.keywords).bitmask


def _has_sampled_tokens(bitmasks: Tensor, tokens: Tensor, arguments: Arguments) -> bool:
    """Whether `bitmasks`, `[calls, B, words]`, has the bit of each of `tokens`, `[calls, B]`."""
    bitmasks, tokens = bitmasks.cpu(), tokens.cpu()
    words = bitmasks.gather(2, tokens[..., None] // 32)[..., 0]
    return bool(torch.all((words >> tokens % 32) & 1))


def generate_workloads(scale: float) -> Iterator[Workload]:
    for dtype, batch_size in DTYPES_AND_BATCHES:
        for name, request in _MODE_REQUESTS.items():
            for mode_name, mode in _MODES.items():
                yield replace(
                    create_sample_workload(
                        f"{name}, {mode_name}", request, batch_size, dtype, scale
                    ),
                    function=partial(sample_with_serveops, **mode),
                    baselines=[Baseline("default mode", sample_with_serveops)],
                    comparator=partial(_are_both_modes_correct, mode),
                    suite="top-p",
                )
        for name, request in _MASK_REQUESTS.items():
            yield replace(
                create_sample_workload(name, request, batch_size, dtype, scale),
                op="sampling_mask",
                function=_compute_bitmask,
                baselines=[Baseline("sample", sample_with_serveops)],
                comparator=_has_sampled_tokens,
                suite="top-p",
            )
