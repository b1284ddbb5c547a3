"""The decode step in plain torch, for valid inputs. Shapes are static, so it is capturable."""

import torch
from torch import Tensor

from serveops import Appended, Finish, Logprobs, PackedStep


def pack_step(
    token_ids: Tensor,
    computed_lens: Tensor,
    total_lens: Tensor,
    quotas: Tensor,
    block_table: Tensor,
    *,
    block_size: int,
    capacity: int,
    draft_lens: Tensor | None = None,
    width: int = 1,
    vocab_size: int | None = None,
) -> PackedStep:
    (slot_count, max_length), device = token_ids.shape, token_ids.device
    requested_lens = total_lens if draft_lens is None else total_lens + draft_lens
    token_counts = torch.minimum(requested_lens - computed_lens, quotas) * (
        computed_lens < total_lens
    )
    cu_seqlens = torch.nn.functional.pad(token_counts.cumsum(0, dtype=torch.int32), (1, 0))
    shifts = computed_lens - cu_seqlens[:-1]

    indices = torch.arange(capacity, device=device)
    token_rows = torch.searchsorted(cu_seqlens[1:], indices, right=True)
    is_token, token_rows = token_rows < slot_count, token_rows.clamp(max=slot_count - 1)
    columns = (indices + shifts[token_rows]) * is_token
    cache_indices = (
        block_table[token_rows, columns // block_size].long() * block_size + columns % block_size
    )

    logit_lens = total_lens[:, None] + torch.arange(width, dtype=torch.int32, device=device)
    kv_lens = (computed_lens + token_counts) * (token_counts > 0)
    is_sampled = logit_lens <= kv_lens[:, None]
    row_ids = torch.arange(slot_count, dtype=torch.int32, device=device)[:, None]
    return PackedStep(
        token_ids[token_rows, columns] * is_token,
        columns,
        cache_indices.where(is_token, -1),
        (token_rows * max_length + columns).where(is_token, -1),
        token_rows.int().where(is_token, -1),
        cu_seqlens,
        kv_lens,
        (logit_lens - 1 - shifts[:, None]).where(is_sampled, -1).flatten(),
        row_ids.where(is_sampled, -1).flatten(),
        (logit_lens * is_sampled).flatten(),
    )


def batch_gather(hidden: Tensor, indices: Tensor) -> Tensor:
    return hidden[indices]


def adjust_logits(
    logits: Tensor,
    token_ids: Tensor,
    prompt_lens: Tensor,
    total_lens: Tensor,
    *,
    repetition: Tensor,
    frequency: Tensor,
    presence: Tensor,
    bias_sequences: Tensor,
    bias_values: Tensor,
    bias_until: Tensor,
    rows: Tensor,
) -> Tensor:
    """Copies `logits`, and updates only the tokens of the bias rules and the history."""
    history = token_ids[rows].long()
    sequences = bias_sequences[rows]
    history_lengths = total_lens[:, None]
    last_indices = (sequences >= 0).sum(2, keepdim=True) - 1
    distances = last_indices - torch.arange(sequences.shape[2], device=logits.device)
    suffixes = history.gather(
        1, (history_lengths[:, None] - distances).clamp(0, history.shape[1] - 1).flatten(1)
    )
    matches = ((suffixes.view_as(sequences) == sequences) | (distances <= 0)).all(2)
    matches &= (last_indices[..., 0] >= 0) & (history_lengths < bias_until[rows])
    targets = sequences.gather(2, last_indices.clamp(min=0))[..., 0].clamp(min=0)
    adjusted_logits = logits.to(torch.float32, copy=True)
    adjusted_logits.scatter_add_(1, targets, bias_values[rows].where(matches, 0))

    columns = torch.arange(history.shape[1], device=logits.device)
    history_ids = history.where(columns < history_lengths, history[:, :1]).clamp(min=0)
    output_ids = (
        history_ids.where((columns >= prompt_lens[rows, None]) & (columns < history_lengths), -1)
        .sort()
        .values
    )
    output_counts = torch.searchsorted(output_ids, history_ids, right=True) - torch.searchsorted(
        output_ids, history_ids
    )
    history_logits, factor = adjusted_logits.gather(1, history_ids), repetition[rows, None]
    penalties = frequency[rows, None] * output_counts + presence[rows, None] * (output_counts > 0)
    return adjusted_logits.scatter_(
        1,
        history_ids,
        torch.where(history_logits > 0, history_logits / factor, history_logits * factor)
        - penalties,
    )


def sample(
    logits: Tensor, seeds: Tensor, steps: Tensor, *, rows: Tensor, **settings: Tensor
) -> Tensor:
    """Samples a token from each row of `logits`, ignoring `seeds` and `steps`.

    It sorts each row, since each request has a different `top_k`.
    """
    temperature, top_k, top_p, min_p = (
        settings[name][rows, None] for name in ("temperature", "top_k", "top_p", "min_p")
    )
    values, order = logits.sort(descending=True)
    weights = ((values - values[:, :1]) / temperature.clamp(min=1e-9)).exp_()
    ranks = torch.arange(logits.shape[1], device=logits.device)
    weights *= (weights >= min_p) & (ranks < top_k.where(top_k > 0, len(ranks)))
    cumulative_weights = weights.cumsum(1)
    kept_mass = cumulative_weights.gather(
        1, torch.searchsorted(cumulative_weights, top_p * cumulative_weights[:, -1:])
    )
    return order.gather(
        1, torch.searchsorted(cumulative_weights, torch.rand_like(kept_mass) * kept_mass)
    )[:, 0]


def top_logprobs(logits: Tensor, tokens: Tensor, k: int, *, rows: Tensor) -> Logprobs:
    """Returns the log-probabilities of `tokens` and of the top `k` ids. `ranks` is None."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    top_entries = logprobs.topk(k)
    return Logprobs(
        logprobs.gather(1, tokens[:, None])[:, 0], None, top_entries.indices, top_entries.values
    )


def _match_stop_sequences(
    token_ids: Tensor, prompt_lens: Tensor, sampled: Tensor, columns: Tensor, sequences: Tensor
) -> Tensor:
    """Whether each sample completes a sequence, given that the drafts before it are accepted."""
    lengths = (sequences >= 0).sum(2, keepdim=True)[:, None]
    distances = lengths - 1 - torch.arange(sequences.shape[2], device=sequences.device)
    positions = columns[:, :, None, None] - distances  # [R, W, S, N]
    ids = token_ids.gather(1, positions.clamp(0, token_ids.shape[1] - 1).flatten(1))
    ids = ids.view_as(positions).where(distances > 0, sampled[:, :, None, None])
    is_equal = (ids == sequences[:, None]) & (positions >= prompt_lens[:, None, None, None])
    return ((is_equal | (distances < 0)).all(3) & (lengths[..., 0] > 0)).any(2)


def append_tokens_(
    token_ids: Tensor,
    computed_lens: Tensor,
    total_lens: Tensor,
    sampled: Tensor,
    kv_lens: Tensor,
    max_lens: Tensor,
    *,
    stop_ids: Tensor,
    stop_sequences: Tensor | None = None,
    prompt_lens: Tensor | None = None,
) -> Appended:
    """Supports only `[R, S]` `stop_ids`, `[R, S, N]` `stop_sequences` and `max_lens` <= L."""
    sampled = sampled.view(len(token_ids), -1)
    columns = total_lens[:, None] + torch.arange(sampled.shape[1], device=token_ids.device)
    wrapped_columns = (
        columns % token_ids.shape[1]
    )  # Columns past the row's end are rewritten unchanged.
    drafts = token_ids.gather(1, wrapped_columns)
    is_stop = (sampled[:, :, None] == stop_ids[:, None]).any(2)
    if stop_sequences is not None and prompt_lens is not None:
        is_stop |= _match_stop_sequences(token_ids, prompt_lens, sampled, columns, stop_sequences)
    reasons = torch.where(is_stop, Finish.STOP, (columns + 1 >= max_lens[:, None]) * Finish.LENGTH)
    is_terminal = ((reasons > 0) | (sampled != drafts)).int()
    is_accepted = (is_terminal.cumsum(1) == is_terminal) & (columns <= kv_lens[:, None])
    finish = (reasons * is_accepted).amax(1)

    token_ids.scatter_(1, wrapped_columns, sampled.to(drafts.dtype).where(is_accepted, drafts))
    total_lengths = total_lens + is_accepted.sum(1)
    computed_lengths = total_lengths.where(finish > 0, torch.minimum(kv_lens, total_lengths - 1))
    computed_lens.copy_(computed_lengths.where(kv_lens > 0, computed_lens))
    total_lens.copy_(total_lengths)
    return Appended(sampled.where(is_accepted, -1), finish)
