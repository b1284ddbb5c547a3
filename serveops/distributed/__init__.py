"""`sample` and `top_logprobs` for logits that are split by vocabulary over `torch.distributed`."""

import math
import os
from typing import Any

import torch
import torch.distributed as dist

from serveops.arguments.filters import FilterOrder
from serveops.arguments.per_row import Ints, OptionalInts, OptionalReals
from serveops.backends.frameworks import Tensor
from serveops.distributed.rank_state import SUMMARY_WORDS, TOTALS_WORDS, RankState
from serveops.sampling import Logprobs
from serveops.vocab import VocabShard

__all__ = ["sample", "top_logprobs"]

# torch 2.13 deprecates the second name.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def sample(
    logits: Tensor,
    shard: VocabShard,
    seeds: Ints,
    steps: Ints,
    *,
    group: dist.ProcessGroup | None = None,
    temperature: OptionalReals = 1.0,
    top_k: OptionalInts = 0,
    top_p: OptionalReals = 1.0,
    min_p: OptionalReals = 0.0,
    filter_order: FilterOrder = "min_p_first",
    token_bitmask: Tensor | None = None,
    rows: Tensor | None = None,
    max_top_k: int | None = None,
) -> Tensor:
    """Returns on every rank of `group` the tokens that `serveops.sample` gives for the whole rows.

    `logits` is this rank's columns, laid out as `shard` says, on the CPU or CUDA. Every rank passes
    the same other arguments. Ids and `token_bitmask` are those of the whole vocabulary.

    `max_top_k` guarantees that no row has a larger `top_k` that is on. At 128 or less, it saves
    collectives when `top_k` is a tensor.

    Invalid input values: as for `serveops.sample`; a `top_k` above `max_top_k`; ranks that differ
    in a seed, a step, a setting or `token_bitmask`; shards that overlap or leave a gap; gathered
    logits; a bitmask that is split like the logits; another rank's invalid argument. Every rank
    reports them. Fallback output: -1.
    """
    return _run_call(
        group,
        logits,
        shard,
        seeds=seeds,
        steps=steps,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        filter_order=filter_order,
        token_bitmask=token_bitmask,
        rows=rows,
        max_top_k=max_top_k,
    )


def top_logprobs(
    logits: Tensor,
    shard: VocabShard,
    tokens: Tensor,
    k: int,
    *,
    group: dist.ProcessGroup | None = None,
    temperature: OptionalReals = 1.0,
    top_k: OptionalInts = 0,
    top_p: OptionalReals = 1.0,
    min_p: OptionalReals = 0.0,
    filter_order: FilterOrder = "min_p_first",
    token_bitmask: Tensor | None = None,
    rows: Tensor | None = None,
    max_top_k: int | None = None,
) -> Logprobs:
    """Returns on every rank of `group` what `serveops.top_logprobs` gives for the whole rows.

    The logits, the keywords and the invalid values are those of `sample` here. So is a `k` above V.
    """
    return _run_call(
        group,
        logits,
        shard,
        tokens=tokens,
        k=k,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        filter_order=filter_order,
        token_bitmask=token_bitmask,
        rows=rows,
        max_top_k=max_top_k,
    )


def _run_call(group: dist.ProcessGroup | None, logits: Tensor, shard: Any, **keywords: Any) -> Any:
    rank_count = dist.get_world_size(group)
    try:
        if keywords.get("tokens", ()) is None:
            raise TypeError("top_logprobs: tokens must be a tensor, got None")
        rank_state = RankState(logits, shard, **keywords)
    except Exception:
        _send_failure(logits, rank_count, group)
        raise
    rank_state.merge_message(_gather_summaries(rank_state.summary, rank_count, group))
    for _ in range(rank_state.rounds):
        totals = rank_state.compute_totals()
        dist.all_reduce(totals, group=group)
        rank_state.merge_message(totals)
    return rank_state.get_result()


def _gather_summaries(summary: Tensor, rank_count: int, group: dist.ProcessGroup | None) -> Tensor:
    summaries = summary.new_empty(rank_count * summary.shape[0], SUMMARY_WORDS)
    _all_gather(summaries, summary, group=group)
    return summaries.view(rank_count, *summary.shape)


def _send_failure(logits: Any, rank_count: int, group: dist.ProcessGroup | None) -> None:
    """Joins the other ranks' collectives with all-zero messages, which they report as an error."""
    # Without a shape the batch size is unknown, and a collective of another size could abort.
    if rank_count == 1 or not hasattr(logits, "shape") or torch.compiler.is_compiling():
        return
    device_types = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    is_on_group_device = torch.is_tensor(logits) and logits.device.type in device_types
    device = logits.device if is_on_group_device else torch.device(device_types[0])
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return  # No collective runs during a capture, so no rank is waiting.
    batch_size = math.prod(logits.shape[:-1])
    summary = torch.zeros(batch_size, SUMMARY_WORDS, dtype=torch.int64, device=device)
    summaries = _gather_summaries(summary, rank_count, group)
    # On the CPU and in strict mode the other ranks raise now. Otherwise they finish the call.
    is_strict = os.environ.get("SERVEOPS_STRICT", "") not in ("", "0")
    if device.type == "cuda" and not is_strict and batch_size:
        round_count = int(summaries[:, 0, 0].max())
        for _ in range(round_count):
            dist.all_reduce(summary.new_zeros(batch_size, TOTALS_WORDS), group=group)
