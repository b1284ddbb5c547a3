"""The sampling ops in plain torch, or in NumPy on the CPU."""

import numpy as np
import torch
from torch import Tensor


def _select_top_tokens(logits: Tensor, top_k: int, top_p: float) -> tuple[Tensor, Tensor]:
    """Returns descending logits, -inf past top-p, and their ids. Sorts only if top-k is off."""
    values, ids = (
        logits.topk(top_k) if 0 < top_k < logits.shape[1] else logits.sort(descending=True)
    )
    values = values.float()
    if top_p < 1:
        probabilities = values.softmax(-1)
        values.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return values, ids


def filter_logits(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """Returns float32 logits, with -inf for the tokens that top-k and then top-p remove."""
    values, ids = _select_top_tokens(logits, top_k, top_p)
    return torch.full_like(logits, -torch.inf, dtype=torch.float32).scatter_(1, ids, values)


def sample_categorical(logits: Tensor) -> Tensor:
    # Unlike torch.multinomial, neither method synchronizes. Each method is faster on its device.
    probabilities = logits.softmax(-1, dtype=torch.float32)
    if not logits.is_cpu:
        return probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1)
    cdf = probabilities.cumsum_(-1)
    return torch.searchsorted(cdf, (1 - torch.rand(len(cdf), 1)) * cdf[:, -1:])[:, 0]


def sample(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1)
    if temperature != 1:
        logits = logits / temperature
    if top_k <= 0 and top_p == 1:
        return sample_categorical(logits)
    values, ids = _select_top_tokens(logits, top_k, top_p)
    return ids.gather(1, sample_categorical(values)[:, None])[:, 0]


def sample_with_numpy(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Samples greedily or with `top_p` only.

    On a CPU, NumPy's argmax and sort are faster than torch's.
    """
    logits = logits.float()
    logit_rows = logits.numpy()
    if temperature == 0:
        return torch.from_numpy(logit_rows.argmax(-1))
    sorted_logits = torch.from_numpy(np.sort(logit_rows))
    dropped_counts = torch.searchsorted(
        sorted_logits.softmax(-1).cumsum_(-1), torch.full((len(logit_rows), 1), 1 - top_p)
    )
    return sample_categorical(
        logits.masked_fill(logits < sorted_logits.gather(1, dropped_counts), -torch.inf)
    )


def top_logprobs(
    logits: Tensor, tokens: Tensor, k: int, top_k: int = 0, top_p: float = 1.0
) -> tuple[Tensor, ...]:
    filtered_logits = filter_logits(logits, top_k, top_p) if top_k > 0 or top_p < 1 else logits
    logprobs, ids = filtered_logits.log_softmax(-1, dtype=torch.float32), logits.topk(k).indices
    ranks = (logits >= logits.gather(1, tokens[:, None])).sum(-1)
    return logprobs.gather(1, tokens[:, None])[:, 0], ranks, ids, logprobs.gather(1, ids)


def apply_penalties_(
    logits: Tensor,
    token_ids: Tensor,
    prompt_lens: Tensor,
    total_lens: Tensor,
    *,
    repetition: float,
    frequency: float,
    presence: float,
) -> Tensor:
    """Counts the history's tokens in a table, and updates only their logits."""
    columns, ids = torch.arange(token_ids.shape[1], device=logits.device), token_ids.clamp(min=0)
    in_history = (columns < total_lens[:, None]) & (token_ids >= 0)
    in_output = in_history & (columns >= prompt_lens[:, None])
    # The low half of an entry counts the token in the output, and the high half anywhere.
    table = torch.zeros_like(logits, dtype=torch.int64)
    counts = table.scatter_add_(1, ids, (in_history.long() << 32) + in_output).gather(1, ids)
    output_counts, values = counts & 0xFFFFFFFF, logits.gather(1, ids)
    factor = torch.where(counts > 0, repetition, 1.0)
    values = torch.where(values > 0, values / factor, values * factor)
    return logits.scatter_(
        1, ids, values - (frequency * output_counts + presence * (output_counts > 0))
    )


def adjust_logits(logits: Tensor, *history: Tensor, **penalties: float) -> Tensor:
    return apply_penalties_(logits.to(torch.float32, copy=True), *history, **penalties)
