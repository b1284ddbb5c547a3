"""Workloads for `apply_penalties_` and `adjust_logits`."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

import serveops
from serveops.bench.baselines import torch_sampling, vllm_ascend_ops, vllm_sampling
from serveops.bench.logits import VOCAB_SIZE, create_logits
from serveops.bench.workload import (
    Arguments,
    Workload,
    create_torch_baselines,
    format_dtype,
    has_equal_values,
    scale_size,
)

_PENALTIES = {"repetition": 1.1, "frequency": 0.25, "presence": 0.5}


def _create_arguments(history_length: int, batch_size: int, dtype: torch.dtype) -> Arguments:
    # The token ids follow Zipf's law.
    token_ids = (VOCAB_SIZE ** torch.rand(batch_size, history_length) - 1).long()
    prompt_lens, total_lens = (
        torch.full((batch_size,), length_value)
        for length_value in (history_length // 2, history_length)
    )
    return create_logits("normal", batch_size, dtype), token_ids, prompt_lens, total_lens


def generate_workloads(scale: float) -> Iterator[Workload]:
    for op, dtype, history_lengths in (
        ("apply_penalties_", torch.float32, (2048, 32_768, 131_072)),
        ("adjust_logits", torch.float32, (2048, 32_768)),
        ("adjust_logits", torch.bfloat16, (2048, 32_768)),
    ):
        for history_length, batch_size in itertools.product(history_lengths, (1, 64)):
            is_in_place, row_count = op.endswith("_"), scale_size(batch_size, scale)
            token_count = row_count * history_length
            logit_bytes = row_count * VOCAB_SIZE * dtype.itemsize
            yield Workload(
                op,
                f"{history_length // 1024}k of history, {format_dtype(dtype)}",
                partial(_create_arguments, history_length, row_count, dtype),
                partial(getattr(serveops, op), **_PENALTIES),
                [
                    *create_torch_baselines(partial(getattr(torch_sampling, op), **_PENALTIES)),
                    vllm_sampling.create_penalty_baseline(_PENALTIES, is_in_place),
                    *[vllm_ascend_ops.create_penalty_baseline(_PENALTIES)] * is_in_place,
                ],
                read_bytes=token_count * 8 + (token_count * 4 if is_in_place else logit_bytes),
                written_bytes=token_count * 4 * is_in_place,
                comparator=partial(has_equal_values, atol=1e-4),
                batch_size=batch_size,
                runs_on_cpu=dtype == torch.float32
                and batch_size == 64
                and history_length <= 32_768,
            )
