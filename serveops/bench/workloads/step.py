"""Workloads for the decode step."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import serveops
from serveops.bench.baselines import torch_step
from serveops.bench.logits import create_logits
from serveops.bench.workload import Baseline, Workload, scale_size

_BLOCK_SIZE, _VOCAB_SIZE = 16, 151_936
# Each call appends a token, so a row must have more columns than a measurement has calls.
_MAX_LENGTH = 2**17


def _create_state(
    slot_count: int, max_length: int, computed_length: int, total_length: int
) -> tuple[Tensor, ...]:
    token_ids = torch.zeros(slot_count, max_length, dtype=torch.int32)
    token_ids[:, :total_length] = torch.randint(_VOCAB_SIZE, (slot_count, total_length))
    return token_ids, *(
        torch.full((slot_count,), size, dtype=torch.int32)
        for size in (computed_length, total_length)
    )


def _create_pack_input(
    slot_count: int, max_length: int, total_length: int, quota: int
) -> tuple[Tensor, ...]:
    block_count = slot_count * max_length // _BLOCK_SIZE
    block_table = torch.randperm(block_count, dtype=torch.int32).view(slot_count, -1)
    quotas = torch.full((slot_count,), quota, dtype=torch.int32)
    return (
        *_create_state(slot_count, max_length, total_length - quota, total_length),
        quotas,
        block_table,
    )


def _create_stop_conditions(slot_count: int) -> tuple[Tensor, Tensor]:
    """Returns `max_lens` and `stop_ids` that finish none of `slot_count` requests."""
    max_lens = torch.full((slot_count,), _MAX_LENGTH, dtype=torch.int32)
    return max_lens, torch.full((slot_count, 2), _VOCAB_SIZE)


def _create_append_input(slot_count: int) -> tuple[Tensor, ...]:
    return (
        *_create_state(slot_count, _MAX_LENGTH, 999, 1000),
        torch.randint(_VOCAB_SIZE, (slot_count,)),
        *_create_stop_conditions(slot_count),
    )


def _call_append_tokens(module: Any, *arguments: Tensor, **options: Tensor) -> Any:
    *state, sampled_tokens, max_lens, stop_ids = arguments
    return module.append_tokens_(
        *state, sampled_tokens, state[2], max_lens, stop_ids=stop_ids, **options
    )


def _create_stop_sequence_input(slot_count: int) -> tuple[Tensor, ...]:
    """Returns the input of `append_tokens_` with stop sequences, for `slot_count` slots.

    Each stop sequence mismatches only in its first id, so the op compares all its ids.
    """
    token_ids, computed_lens, total_lens, sampled_tokens, *stop_conditions = _create_append_input(
        slot_count
    )
    token_ids[:, :1000] = sampled_tokens[:, None]
    sequences = sampled_tokens[:, None, None].repeat(1, 4, 8)
    sequences[:, :, 0] = _VOCAB_SIZE
    return (
        token_ids,
        computed_lens,
        total_lens,
        sampled_tokens,
        *stop_conditions,
        sequences,
        total_lens // 2,
    )


def _call_append_with_sequences(module: Any, *arguments: Tensor) -> Any:
    *leading_arguments, sequences, prompt_lens = arguments
    return _call_append_tokens(
        module, *leading_arguments, stop_sequences=sequences, prompt_lens=prompt_lens
    )


def _create_draft_input(slot_count: int, total_length: int, id_count: int) -> tuple[Tensor, ...]:
    token_ids, computed_lens, total_lens = _create_state(
        slot_count, 32_768, total_length - 1, total_length
    )
    return token_ids % id_count, computed_lens, total_lens, total_lens + 99


def _create_step_input(slot_count: int) -> tuple[Tensor, ...]:
    logits = create_logits("Zipf", slot_count, torch.bfloat16, _VOCAB_SIZE)
    return (
        *_create_pack_input(slot_count, _MAX_LENGTH, 1000, 1),
        logits,
        torch.arange(slot_count),
        *_create_stop_conditions(slot_count),
    )


def _run_step(*arguments: Tensor) -> Any:
    *state, quotas, block_table, logits, seeds, max_lens, stop_ids = arguments
    ids, computed_lens, total_lens = state
    step = serveops.pack_step(
        ids,
        computed_lens,
        total_lens,
        quotas,
        block_table,
        block_size=_BLOCK_SIZE,
        capacity=len(ids),
    )
    sampled_tokens = serveops.sample(
        logits, seeds, step.logit_lens, top_k=20, top_p=0.8, rows=step.logit_rows
    )
    return serveops.append_tokens_(
        ids, computed_lens, total_lens, sampled_tokens, step.kv_lens, max_lens, stop_ids=stop_ids
    )


def generate_workloads(scale: float) -> Iterator[Workload]:
    for name, slot_count, quota, is_edge_case in (
        ("256 decodes", 256, 1, False),
        ("one prefill of 8,192 tokens", 1, 8192, False),
        ("64 prefills of 128 tokens", 64, 128, True),
        ("2,048 decodes", 2048, 1, True),
    ):
        slot_count = scale_size(slot_count, scale)
        sizes = {"block_size": _BLOCK_SIZE, "capacity": slot_count * quota}
        yield Workload(
            "pack_step",
            name,
            partial(_create_pack_input, slot_count, 16_384, max(quota, 1000), quota),
            partial(serveops.pack_step, **sizes),
            [Baseline("torch", partial(torch_step.pack_step, **sizes))],
            is_edge_case=is_edge_case,
        )
    yield Workload(
        "append_tokens_",
        "256 slots",
        partial(_create_append_input, scale_size(256, scale)),
        partial(_call_append_tokens, serveops),
        [Baseline("torch", partial(_call_append_tokens, torch_step))],
    )
    yield Workload(
        "append_tokens_",
        "256 slots, 4 stop sequences of 8 tokens",
        partial(_create_stop_sequence_input, scale_size(256, scale)),
        partial(_call_append_with_sequences, serveops),
        [Baseline("torch", partial(_call_append_with_sequences, torch_step))],
    )
    yield Workload(
        "append_tokens_",
        f"after pack_step and sample (top-k 20, top-p 0.8), 64 x {_VOCAB_SIZE} bfloat16",
        partial(_create_step_input, scale_size(64, scale)),
        _run_step,
        read_bytes=scale_size(64, scale) * _VOCAB_SIZE * 2,
    )
    # With 1,000 distinct ids, 2-grams recur but 4-grams do not, so the whole history is searched.
    for total_length, id_count in ((2048, 1000), (32_000, 1000), (32_000, 30)):
        yield Workload(
            "ngram_draft_",
            f"64 slots, {total_length:,} tokens of {id_count:,} words",
            partial(_create_draft_input, scale_size(64, scale), total_length, id_count),
            partial(serveops.ngram_draft_, k=3),
            is_edge_case=id_count == 30,
        )
