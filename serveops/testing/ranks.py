"""All the ranks of `serveops.distributed` in one process, on one device."""

from collections.abc import Sequence
from typing import Any

import torch

from serveops.distributed.rank_state import RankState
from serveops.vocab import VocabShard


def slice_shard_columns(logits: torch.Tensor, shard: VocabShard) -> torch.Tensor:
    """Returns a rank's columns of `logits`. The padding is NaN, so that tests detect a read."""
    start, end, padding_count, added_start, added_end = shard
    padding_columns = logits.new_full((len(logits), padding_count), torch.nan)
    return torch.cat(
        [logits[:, start:end], padding_columns, logits[:, added_start:added_end]], dim=1
    )


def run_exchanges(rank_states: Sequence[RankState]) -> list[torch.Tensor]:
    """Completes each rank's call, and returns the result of each simulated collective."""
    received_messages = [torch.stack([rank_state.summary for rank_state in rank_states])]
    while True:
        for rank_state in rank_states:
            rank_state.merge_message(received_messages[-1])
        if len(received_messages) > rank_states[0].rounds:
            return received_messages
        received_messages.append(
            torch.stack([rank_state.compute_totals() for rank_state in rank_states]).sum(0)
        )


def run_on_each_rank(
    logits: torch.Tensor, shards: Sequence[VocabShard], **keywords: Any
) -> list[Any]:
    """Splits `logits` by `shards`, runs a `RankState` for each, and returns each rank's result."""
    rank_states = [
        RankState(slice_shard_columns(logits, shard), shard, **keywords) for shard in shards
    ]
    run_exchanges(rank_states)
    return [rank_state.get_result() for rank_state in rank_states]
