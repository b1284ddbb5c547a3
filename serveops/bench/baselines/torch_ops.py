"""The ops in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _locate_tokens(ends: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
    token_indices = torch.arange(token_count, device=ends.device, dtype=ends.dtype)
    return token_indices, torch.searchsorted(ends, token_indices, right=True, out_int32=True)


def remove_padding(x: Tensor, lengths: Tensor, token_count: int) -> tuple[Tensor, ...]:
    # `ends` is not a slice of `cu_seqlens`: torch 2.11 miscompiles searchsorted in a slice.
    ends = lengths.cumsum(0, dtype=torch.int32)
    token_indices, rows = _locate_tokens(ends, token_count)
    cu_seqlens, starts = torch.nn.functional.pad(ends, (1, 0)), (ends - lengths)[rows]
    return x[rows, token_indices - starts], cu_seqlens, rows, rows * x.shape[1] - starts


def remove_padding_by_mask(x: Tensor, lengths: Tensor, token_count: int) -> tuple[Tensor, ...]:
    is_token = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    flat_indices = is_token.flatten().nonzero().flatten()
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    offsets = flat_indices - torch.arange(token_count, device=x.device)
    return (
        x.flatten(0, 1).index_select(0, flat_indices),
        cu_seqlens,
        flat_indices // x.shape[1],
        offsets,
    )


def restore_padding(values: Tensor, cu_seqlens: Tensor, width: int) -> Tensor:
    token_indices = cu_seqlens[:-1, None] + torch.arange(width, device=values.device)
    is_token = token_indices < cu_seqlens[1:, None]
    return torch.where(is_token[..., None], values[token_indices * is_token], 0)


def get_padding_offset_system(
    ids: Tensor,
    cum_offsets: Tensor,
    merged_cum_offsets: Tensor,
    token_count: int,
    lengths: Tensor,
    merged_lengths: Tensor,
    row_map: Tensor,
) -> tuple[Tensor, ...]:
    offsets, merged_offsets = (
        torch.nn.functional.pad(cumulative_sums[:-1], (1, 0))
        for cumulative_sums in (cum_offsets, merged_cum_offsets)
    )
    token_indices, rows = _locate_tokens(lengths.cumsum(0), token_count)
    _, merged_rows = _locate_tokens(merged_lengths.cumsum(0), token_count)
    values = ids[row_map[rows], token_indices + offsets[rows] - rows * ids.shape[1]]
    return values, offsets, merged_offsets, offsets[rows], merged_offsets[merged_rows]


def batch_gather(x: Tensor, indices: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], indices]


def batch_gather_by_rows(x: Tensor, indices: Tensor) -> Tensor:
    rows = indices + torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
    return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)


def gather_last_token(values: Tensor, cu_seqlens: Tensor) -> Tensor:
    return values[cu_seqlens[1:] - 1]


def get_masked_input_and_mask(
    ids: Tensor, start: int, end: int, padding_count: int, added_start: int, added_end: int
) -> tuple[Tensor, Tensor]:
    is_original, is_added = (ids >= start) & (ids < end), (ids >= added_start) & (ids < added_end)
    is_in_shard = is_original | is_added
    shift = is_original * start + is_added * (added_start - (end - start) - padding_count)
    return (ids - shift) * is_in_shard, ~is_in_shard


def vocab_parallel_embedding(ids: Tensor, weight: Tensor, shard: Sequence[int]) -> Tensor:
    rows, is_masked = get_masked_input_and_mask(ids, *shard)
    return torch.nn.functional.embedding(rows, weight).masked_fill_(is_masked[..., None], 0)


def geometric_decay_logits(
    batch_size: int, vocab_size: int, large_count: int, large_value: float, *, like: Tensor
) -> Tensor:
    columns = torch.arange(vocab_size, device=like.device)
    decay = torch.where(columns < 128, 10 * torch.exp2(-columns.float()), 0)
    return torch.where(columns < large_count, large_value + columns / 10, decay).repeat(
        batch_size, 1
    )


def populate_indices(batch_size: int, size: int, *, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device).repeat(batch_size, 1)


def shuffle_rows(values: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    indices = torch.rand(values.shape, device=values.device).argsort(1)
    return values.gather(1, indices), indices
