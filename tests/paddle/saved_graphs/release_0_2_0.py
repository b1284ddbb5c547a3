"""The function that was traced into `0.2.0.json`. That file is never generated again."""

import numpy as np

import serveops
from serveops import fastdeploy
from serveops.testing.prompts import encode_prompt
from tests.paddle.saved_graphs import release_0_1_0

OMNI = serveops.MRopeConfig(tokens_per_second=25.0, omni="qwen2.5")
HISTORY_WIDTH = 12


def make_inputs(row_count, width):
    inputs = release_0_1_0.make_inputs(row_count, width)
    random = np.random.default_rng(width)
    # The suffix [0, 1] of each history also occurs at its start, so ngram_draft_ copies [2, 2].
    history = np.tile([0, 1, 2, 2, 1, 0, 1, 0, 0, 0, 0, 0], (row_count, 1))
    return inputs | {
        "history": history,
        "computed_lens": np.full(row_count, 6),
        "total_lens": np.full(row_count, 7),
        "block_table": np.arange(3 * row_count).reshape(row_count, 3),
        "sampled": random.integers(1, 3, (row_count, 3)),
        "draft_tokens": random.integers(0, width, (row_count, width)),
        "encoder_lens": inputs["lengths"] * (np.arange(row_count) % 2),
        "request_indices": np.arange(row_count)[::-1].copy(),
        "bitmask": np.full((row_count, (width + 31) // 32), -2, np.int32),
        "bias_sequences": np.tile([[1, -1], [0, 2]], (row_count, 1, 1)),
        "bias_values": random.normal(size=(row_count, 2)).astype(np.float32),
        "bias_until": np.tile([1000, 3], (row_count, 1)),
        "audio": encode_prompt("TB" + "A" * 5 + "F" + "T" * row_count, OMNI),
    }


def run_step(tensors):
    """Calls the ops of 0.1.0, then the ops and arguments that 0.2.0 added."""
    return [
        *release_0_1_0.run_step(tensors),
        *run_speculative_packing(tensors),
        *run_sampling(tensors),
        *run_decode_step(tensors),
        *serveops.mrope_positions(tensors["audio"], OMNI, audio_seqlens=[20]),
    ]


def run_speculative_packing(tensors):
    ids, lengths, cum_offsets = tensors["ids"], tensors["lengths"], tensors["sums"]
    drafts, encoder_lens = tensors["draft_tokens"], tensors["encoder_lens"]
    capacity = ids.shape[0] * ids.shape[1]
    packed = fastdeploy.speculate_pre_process(capacity, ids, lengths, drafts, encoder_lens)
    return [
        *packed,
        fastdeploy.rebuild_padding(
            serveops.batch_gather(tensors["logits"], packed.batch_id_per_token),
            packed.cu_seqlens_q,
            lengths,
            lengths,
            encoder_lens,
            packed.batch_id_per_token_output,
            packed.cu_seqlens_q_output,
        ),
        *fastdeploy.get_padding_offset_v2(
            ids, cum_offsets, capacity, lengths, drafts, encoder_lens
        ),
        *fastdeploy.get_padding_offset_v2(
            ids, cum_offsets, tensors["total"], lengths, drafts, encoder_lens
        ),
    ]


def run_sampling(tensors):
    logits, ids, lengths = tensors["logits"], tensors["ids"], tensors["lengths"]
    request_indices, bitmask = tensors["request_indices"], tensors["bitmask"]
    penalties = {"repetition": 2.0, "frequency": 0.5, "presence": 0.25}
    rules = {name: tensors[name] for name in ("bias_sequences", "bias_values", "bias_until")}
    shard = serveops.VocabShard(1, 3, 5, 1000, 1000)
    filters = {"temperature": 0.5, "top_k": 2, "top_p": 0.875, "min_p": 0.125}
    return [
        serveops.adjust_logits(logits, ids, lengths * 0, lengths * 0 + 2, **penalties, **rules),
        serveops.adjust_logits(
            logits, ids, lengths * 0, lengths * 0 + 1, presence=1.5, rows=request_indices
        ),
        serveops.adjust_logits(logits, ids, lengths * 0, lengths, **penalties, shard=shard),
        serveops.sample(
            logits, lengths, 4, top_k=lengths * 0 + 1, token_bitmask=bitmask, rows=request_indices
        ),
        *serveops.top_logprobs(logits, lengths - 1, 2, **filters, token_bitmask=bitmask),
        *serveops.top_logprobs(logits, lengths - 1, 1, temperature=lengths, rows=request_indices),
    ]


def run_decode_step(tensors):
    state = tensors["history"], tensors["computed_lens"], tensors["total_lens"]
    max_lens = tensors["lengths"] * 0 + HISTORY_WIDTH
    draft_lens = serveops.ngram_draft_(*state, max_lens, k=2, min_n=1, max_n=3)
    packed = serveops.pack_step(
        *state,
        5,
        tensors["block_table"],
        block_size=4,
        capacity=state[0].shape[0] * 4,
        draft_lens=draft_lens,
        width=3,
    )
    appended = serveops.append_tokens_(
        *state, tensors["sampled"], packed.kv_lens, max_lens, stop_ids=[1]
    )
    return [draft_lens, *packed, *appended, *state]
