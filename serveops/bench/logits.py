"""The distributions of logits that the workloads use."""

from functools import lru_cache

import torch
from torch import Tensor

import serveops
from serveops.bench.model_logits import create_model_logits

VOCAB_SIZE = 152_064


def create_logits(
    distribution: str, batch_size: int, dtype: torch.dtype, vocab_size: int = VOCAB_SIZE
) -> Tensor:
    """Logits on the default device. Only the "model" distribution uses torch's seed."""
    if distribution == "model":
        return create_model_logits(batch_size, vocab_size).to(dtype)
    device = torch.empty(0).device
    return _create_synthetic_logits(distribution, batch_size, dtype, vocab_size, device).clone()


@lru_cache(maxsize=1)
def _create_synthetic_logits(
    distribution: str, batch_size: int, dtype: torch.dtype, vocab_size: int, device: torch.device
) -> Tensor:
    if distribution in ("normal", "nearly flat"):
        deviation = 2 if distribution == "normal" else 0.01
        generator = torch.Generator(device).manual_seed(0)
        return (deviation * torch.randn(batch_size, vocab_size, generator=generator)).to(dtype)
    # The other distributions follow Zipf's law: probability is proportional to 1 / rank.
    vocab_size += distribution == "odd"
    ranks = serveops.populate_indices(batch_size, vocab_size, like=torch.empty(0))
    if distribution != "sorted":
        ranks = serveops.shuffle_rows(ranks, 0).values
    logits = -ranks.log1p().to(dtype)
    if distribution == "masked":
        return logits.masked_fill(ranks >= 100, torch.finfo(dtype).min)
    return logits
