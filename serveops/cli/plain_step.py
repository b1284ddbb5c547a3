"""The demo's stages as engines write them: bookkeeping in NumPy, indexing in the framework."""

from typing import Any

import numpy as np

from serveops import Appended, Finish, MRopeConfig, PackedStep, VocabShard
from serveops.bench.baselines.numpy_positions import compute_prompt_positions
from serveops.testing.devices import Device


def mrope_positions(
    device: Device, ids: Any, config: MRopeConfig, image_grid_thw: Any, video_grid_thw: Any
) -> tuple[Any, ...]:
    ids, images, videos = map(device.to_numpy, (ids, image_grid_thw, video_grid_thw))
    positions, deltas = compute_prompt_positions(list(ids), images, videos, config)
    return device.to_tensor(positions.reshape(3, *ids.shape)), device.to_tensor(deltas)


def ngram_draft_(device: Device, token_ids: Any, *lengths: Any, k: int) -> Any:
    ids, computed_lengths, total_lengths, max_lens = map(device.to_numpy, (token_ids, *lengths))
    draft_counts = np.zeros_like(total_lengths)
    for slot in np.flatnonzero(computed_lengths == total_lengths - 1).tolist():
        total_length, id_bytes = int(total_lengths[slot]), ids.itemsize
        history = ids[slot, :total_length].tobytes()
        for ngram_length in (4, 3, 2):
            start = history.rfind(history[-ngram_length * id_bytes :], 0, -id_bytes)
            if start >= 0 and start % id_bytes == 0:
                draft_count = max(min(k, max_lens[slot] - total_length - 1), 0)
                drafts = np.resize(
                    ids[slot, start // id_bytes + ngram_length : total_length], draft_count
                )
                token_ids[slot, total_length : total_length + len(drafts)] = device.to_tensor(
                    drafts
                )
                draft_counts[slot] = len(drafts)
                break
    return device.to_tensor(draft_counts)


def pack_step(
    device: Device,
    token_ids: Any,
    computed_lens: Any,
    total_lens: Any,
    quota: int,
    block_table: Any,
    block_size: int,
    capacity: int,
    draft_lens: Any,
    width: int,
) -> PackedStep:
    tensors = token_ids, computed_lens, total_lens, block_table, draft_lens
    ids, computed_lengths, total_lengths, blocks, drafts = map(device.to_numpy, tensors)
    token_counts = np.minimum(total_lengths + drafts - computed_lengths, quota) * (
        computed_lengths < total_lengths
    )
    cu_seqlens = np.concatenate([[0], token_counts.cumsum()])
    shifts = computed_lengths - cu_seqlens[:-1]
    rows = np.arange(len(ids)).repeat(token_counts)
    columns = np.arange(len(rows)) + shifts[rows]
    cache_indices = blocks[rows, columns // block_size] * block_size + columns % block_size
    packed = np.repeat([[0], [0], [-1], [-1], [-1]], capacity, axis=1)
    packed[:, : len(rows)] = (
        ids[rows, columns],
        columns,
        cache_indices,
        rows * ids.shape[1] + columns,
        rows,
    )

    kv_lens = (computed_lengths + token_counts) * (token_counts > 0)
    logit_lens = total_lengths[:, None] + np.arange(width)
    is_sampled = logit_lens <= kv_lens[:, None]
    indices = np.where(is_sampled, logit_lens - 1 - shifts[:, None], -1)
    logit_rows = np.where(is_sampled, np.arange(len(ids))[:, None], -1)
    logit_fields = indices.ravel(), logit_rows.ravel(), (logit_lens * is_sampled).ravel()
    return PackedStep(*map(device.to_tensor, (*packed, cu_seqlens, kv_lens, *logit_fields)))


def vocab_parallel_embedding(device: Device, ids: Any, weight: Any, shard: VocabShard) -> Any:
    start, end = shard[:2]
    is_masked = (ids < start) | (ids >= end)
    rows = ids - start
    rows[is_masked] = 0
    states = weight[rows]
    states[is_masked] = 0
    return states


def batch_gather(device: Device, values: Any, indices: Any) -> Any:
    rows = values[indices]
    rows[indices < 0] = 0
    return rows


def sample(
    device: Device, logits: Any, seed: int, steps: Any, temperature: float, top_k: int, top_p: float
) -> Any:
    logits = device.to_numpy(logits)
    top_ids = np.argpartition(-logits, top_k, axis=1)[:, :top_k]
    top_ids = np.take_along_axis(top_ids, np.argsort(-np.take_along_axis(logits, top_ids, 1)), 1)
    values = np.take_along_axis(logits, top_ids, 1)
    weights = np.exp((values - values[:, :1]) / temperature)
    weights *= weights.cumsum(1) - weights < top_p * weights.sum(1, keepdims=True)
    cdf = weights.cumsum(1)
    thresholds = np.random.default_rng(seed).random((len(cdf), 1)) * cdf[:, -1:]
    return device.to_tensor(top_ids[np.arange(len(top_ids)), (cdf <= thresholds).sum(1)])


def append_tokens_(
    device: Device, token_ids: Any, computed_lens: Any, total_lens: Any, *other_tensors: Any
) -> Appended:
    tensors = token_ids, computed_lens, total_lens, *other_tensors
    ids, computed_lengths, total_lengths, sampled, kv_lens, max_lens = map(device.to_numpy, tensors)
    sampled = sampled.reshape(len(ids), -1)
    columns = total_lengths[:, None] + np.arange(sampled.shape[1])
    is_terminal = (sampled != np.take_along_axis(ids, columns, 1)) | (
        columns + 1 >= max_lens[:, None]
    )
    is_accepted = (is_terminal.cumsum(1) == is_terminal) & (columns <= kv_lens[:, None])
    total_lengths = total_lengths + is_accepted.sum(1)
    is_finished = is_accepted.any(1) & (total_lengths >= max_lens)
    new_computed_lens = np.where(is_finished, total_lengths, np.minimum(kv_lens, total_lengths - 1))

    token_ids[
        device.to_tensor(is_accepted.nonzero()[0]), device.to_tensor(columns[is_accepted])
    ] = device.to_tensor(sampled[is_accepted])
    computed_lens[:] = device.to_tensor(np.where(kv_lens > 0, new_computed_lens, computed_lengths))
    total_lens[:] = device.to_tensor(total_lengths)
    return Appended(
        device.to_tensor(np.where(is_accepted, sampled, -1)),
        device.to_tensor(is_finished * Finish.LENGTH),
    )
