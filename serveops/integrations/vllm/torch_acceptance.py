"""The functions of `triton_acceptance` in torch ops, for an NPU.

They replace a -1 in `row_tokens` with token 0, because an argmax would read every row again.
"""

import torch


def accept_tokens(
    row_tokens: torch.Tensor,
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    prefill_lens: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    row_tokens.clamp_min_(0)
    is_prefilled = seq_lens[: len(row_tokens)] >= prefill_lens.index_select(0, slots)
    num_sampled = is_prefilled.to(seq_lens.dtype)
    return num_sampled, torch.zeros_like(num_sampled)


def accept_drafts(
    row_tokens: torch.Tensor,
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    rows_per_request: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    row_indices = expand_request_rows(cu_num_logits, rows_per_request)
    tokens = row_tokens.clamp_min_(0)[row_indices]
    # A request's last row repeats in the columns that it lacks, and has no draft after it.
    is_match = (row_indices[:, 1:] > row_indices[:, :-1]) & (
        draft_tokens[row_indices[:, 1:]] == tokens[:, :-1]
    )
    mismatch_counts = (~is_match).cumsum(1, dtype=torch.int32)
    return tokens, (mismatch_counts == 0).sum(1, dtype=torch.int32) + 1


def expand_request_rows(cu_num_logits: torch.Tensor, rows_per_request: int) -> torch.Tensor:
    """Returns `[B, rows_per_request]` row indices, padded with each request's last row."""
    columns = torch.arange(rows_per_request, device=cu_num_logits.device)
    return torch.minimum(cu_num_logits[:-1, None] + columns, cu_num_logits[1:, None] - 1)
