"""Workloads for `lm_head`, beside torch's `linear` on the same weight."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

import serveops
from serveops.bench.model_head import create_model_head
from serveops.bench.workload import Arguments, Baseline, Function, Workload, scale_size

_K = 64
_SHAPES = ((151_936, 1024), (152_064, 3584), (248_320, 2560))


def _create_input(
    batch_size: int, vocab_size: int, hidden_size: int, weight_source: str
) -> Arguments:
    if weight_source == "model":
        hidden, weight = create_model_head(batch_size, vocab_size, hidden_size)
    else:
        hidden = torch.randn(batch_size, hidden_size, dtype=torch.bfloat16)
        weight = torch.randn(vocab_size, hidden_size, dtype=torch.bfloat16) / hidden_size**0.5
    return hidden, serveops.quantize_lm_head(weight)


def _create_float32_linear(hidden: Tensor, head: serveops.QuantizedHead) -> Function:
    weight = head.weight.float()
    return lambda hidden, head: linear(hidden.float(), weight)


def _has_equal_top_logits(actual: Tensor, expected: Tensor, arguments: Arguments) -> bool:
    """Whether the top `_K` logits of `actual` match `expected`, up to bfloat16 rounding."""
    top_logits, top_ids = actual.topk(_K)
    return all(
        torch.allclose(top_logits, values.float(), rtol=2**-6, atol=2**-4)
        for values in (expected.gather(1, top_ids), expected.topk(_K).values)
    )


def generate_workloads(scale: float) -> Iterator[Workload]:
    baselines = [
        Baseline("torch", lambda hidden, head: linear(hidden, head.weight)),
        Baseline("torch float32", _create_float32_linear, devices=("cpu",), is_factory=True),
    ]
    for vocab_size, hidden_size in _SHAPES:
        token_count = max(scale_size(vocab_size, scale), _K)
        for weight_source, batch_sizes in (("model", (1, 4, 8, 16, 64)), ("random", (1, 64))):
            for batch_size in batch_sizes:
                yield Workload(
                    "lm_head",
                    f"{vocab_size} x {hidden_size}, {weight_source} weight",
                    partial(
                        _create_input,
                        scale_size(batch_size, scale),
                        token_count,
                        hidden_size,
                        weight_source,
                    ),
                    partial(serveops.lm_head, k=_K),
                    baselines,
                    read_bytes=token_count * hidden_size,
                    comparator=_has_equal_top_logits,
                    batch_size=batch_size,
                    runs_on_cpu=batch_size <= 4 and weight_source == "model",
                    suite="lm-head",
                )
