"""Workloads for serveops.distributed: one rank's kernels, with the exchanges done beforehand."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import serveops
from serveops.bench.logits import VOCAB_SIZE, create_logits
from serveops.bench.workload import Baseline, Workload, has_equal_values, scale_size
from serveops.distributed.rank_state import RankState
from serveops.testing.ranks import run_exchanges, slice_shard_columns

_RANK_COUNT = 8
_SHARDS = [
    serveops.VocabShard.of_rank(VOCAB_SIZE, rank, _RANK_COUNT) for rank in range(_RANK_COUNT)
]
# Each tuple of settings repeats cyclically over the rows of the batch.
_MIX = {"top_k": (0, 0, 50, 20), "top_p": (1.0, 0.9, 0.95, 0.8)}
_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0.0},
    "unfiltered": {},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"top_p": 0.9},
    "a mix, max_top_k 64": {**_MIX, "max_top_k": 64},
    "a mix, no max_top_k": _MIX,
    "k = 20, no filter": {"k": 20},
}


class _Input(NamedTuple):
    logits: torch.Tensor
    local_logits: torch.Tensor
    keywords: dict[str, Any]
    received: list[torch.Tensor]


def _create_input(settings: dict[str, Any], batch_size: int) -> tuple[_Input]:
    logits = create_logits("Zipf", batch_size, torch.bfloat16)
    keywords = {
        name: torch.tensor((value * batch_size)[:batch_size]) if isinstance(value, tuple) else value
        for name, value in settings.items()
    }
    row_indices = torch.arange(batch_size)
    keywords |= (
        {"tokens": row_indices} if "k" in settings else {"seeds": row_indices, "steps": row_indices}
    )
    shard_logits = [slice_shard_columns(logits, shard) for shard in _SHARDS]
    states = [
        RankState(local_logits, shard, **keywords)
        for local_logits, shard in zip(shard_logits, _SHARDS, strict=True)
    ]
    return (_Input(logits, shard_logits[0], keywords, run_exchanges(states)),)


def _run_first_rank(inputs: _Input) -> Any:
    state = RankState(inputs.local_logits, _SHARDS[0], **inputs.keywords)
    state.merge_message(inputs.received[0])
    for totals in inputs.received[1:]:
        state.compute_totals()
        state.merge_message(totals)
    return state.get_result()


def _run_unsharded_op(inputs: _Input) -> Any:
    keywords = {name: value for name, value in inputs.keywords.items() if name != "max_top_k"}
    if "k" in keywords:
        return serveops.top_logprobs(inputs.logits, **keywords)
    return serveops.sample(inputs.logits, **keywords)


def generate_workloads(scale: float) -> Iterator[Workload]:
    for name, settings in _SETTINGS.items():
        for batch_size in (1, 64, 256):
            yield Workload(
                "distributed.top_logprobs" if "k" in settings else "distributed.sample",
                name,
                partial(_create_input, settings, scale_size(batch_size, scale)),
                _run_first_rank,
                [Baseline("whole row", _run_unsharded_op)],
                comparator=partial(has_equal_values, atol=1e-3),
                batch_size=batch_size,
                runs_on_cpu=batch_size == 1,
                runs_on_npu=False,
            )
