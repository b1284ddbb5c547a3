"""The function that was traced into `0.1.0.json`. That file is never generated again."""

import numpy as np

import serveops
from serveops import fastdeploy
from serveops.testing.prompts import encode_prompt

CONFIG = serveops.MRopeConfig(7, 8, 4, 2, tokens_per_second=2.5, time_precision="float64")


def make_inputs(row_count, width):
    random = np.random.default_rng(row_count)
    lengths = random.integers(1, width + 1, row_count)
    return {
        "ids": random.integers(0, width, (row_count, width)),
        "lengths": lengths,
        "sums": np.cumsum(width - lengths),
        "order": np.arange(row_count),
        "total": np.array([lengths.sum()]),
        "logits": random.normal(size=(row_count, width)).astype(np.float32),
        "penalised": random.normal(size=(row_count, width)).astype(np.float32),
        "video": np.array([1, *[8] * 6, *[1] * width]),
        "image": encode_prompt("TSIIE" + "T" * row_count),
        "positions": np.zeros((5 + row_count, 3), np.int32),
    }


def run_step(tensors):
    """Calls the ops of 0.1.0 on `tensors`, which may be NumPy arrays too.

    The scalar arguments are distinct, to detect reordering.
    """
    ids, lengths, cum_offsets = tensors["ids"], tensors["lengths"], tensors["sums"]
    logits, order, token_count = tensors["logits"], tensors["order"], tensors["total"]
    row_count, width = ids.shape[0], ids.shape[1]
    capacity = row_count * width
    packed = serveops.remove_padding(
        ids, lengths, capacity=capacity, padding_side="left", fill=2**62 + 1
    )
    values, bounds = packed.values, packed.cu_seqlens
    embeddings = serveops.vocab_parallel_embedding(
        values, logits, (1, row_count, 0, 2**62 + 1, 2**62 + 2)
    )
    return [
        *packed,
        embeddings,
        *serveops.remove_padding(logits, lengths, row_map=order),
        serveops.restore_padding(embeddings, bounds, width + 1, fill=-0.375),
        serveops.gather_last_token(values, bounds),
        serveops.batch_gather(logits, ids),
        fastdeploy.rebuild_padding(embeddings, bounds, lengths, order, lengths),
        *fastdeploy.get_padding_offset(ids, lengths, lengths, order, None, capacity),
        *fastdeploy.get_padding_offset_v2(ids, cum_offsets, capacity, lengths),
        *fastdeploy.get_padding_offset_v2(ids, cum_offsets, token_count, lengths),
        *serveops.get_padding_offset_system(
            ids, cum_offsets, cum_offsets, capacity, lengths, lengths, order
        ),
        *serveops.get_padding_offset_system(
            ids, cum_offsets, cum_offsets, token_count, lengths, lengths, order
        ),
        *serveops.mrope_positions(
            tensors["video"], CONFIG, video_grid_thw=[[6, 4, 8]], second_per_grid_ts=[1.5]
        ),
        serveops.get_position_ids(tensors["positions"], tensors["image"], [[1, 2, 4]]),
        *serveops.get_masked_input_and_mask(ids, 1, 2, 5, 3, width),
        serveops.geometric_decay_logits(row_count, width, 2, 0.1, like=ids),
        serveops.populate_indices(row_count, width, like=ids),
        *serveops.shuffle_rows(ids, 2**63 + 5),
        # No release guarantees a sampled token, so these filters keep exactly one.
        serveops.sample(logits, 3, 4, temperature=50.0, top_k=1),
        serveops.sample(logits, lengths, order, temperature=2.0, top_p=1e-3),
        serveops.sample(logits, 3, 4, temperature=0.5, min_p=1.0),
        serveops.apply_penalties_(
            tensors["penalised"],
            ids,
            order * 0,
            lengths,
            repetition=2.0,
            frequency=0.5,
            presence=0.25,
        ),
        *serveops.top_logprobs(logits, lengths - 1, width - 1),
    ]
