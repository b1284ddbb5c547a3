"""serveops.distributed between real processes, and the sizes of its messages."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import serveops
from serveops import VocabShard
from serveops.distributed.rank_state import SUMMARY_WORDS, TOTALS_WORDS, RankState
from serveops.testing.ranks import run_exchanges
from tests.support.processes import run_interpreter

TABLES = {"top_k": torch.tensor([50, 0]), "top_p": torch.tensor([0.9, 0.8])}
TOKENS = {"tokens": [0, 0], "k": 5}


@pytest.mark.parametrize("rank_count", [2, 3, 4])
def test_gloo_processes_match_unsharded_ops_and_raise_together(device, rank_count, tmp_path):
    serveops.load(torch.empty(0, device=device.kind))

    def run_rank(rank):
        arguments = (
            "-m",
            "tests.support.gloo_rank",
            rank,
            rank_count,
            tmp_path / "store",
            device.kind,
        )
        return run_interpreter(*arguments, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(rank_count) as pool:
        assert all(output.endswith("done\n") for output in pool.map(run_rank, range(rank_count)))


def measure_message_bytes(vocab_size, dtype, keywords):
    """Returns the bytes per row of each message that one of eight ranks sends."""
    logits = torch.zeros(2, vocab_size // 8, dtype=dtype)
    rank_states = [
        RankState(logits, VocabShard.of_rank(vocab_size, rank, 8), **keywords) for rank in range(8)
    ]
    summaries, *totals = run_exchanges(rank_states)
    return [message[0].nbytes for message in (summaries[0], *totals)]


@pytest.mark.parametrize(
    ("keywords", "round_count"),
    [
        ({}, 0),
        ({"temperature": 0}, 0),
        ({"min_p": 0.05}, 0),
        ({"top_k": 50, "top_p": 0.9}, 0),
        ({"top_p": 0.9}, 1),
        ({"top_k": 1000}, 1),
        ({**TABLES, "max_top_k": 64}, 1),
        ({**TABLES, "max_top_k": 128}, 1),
        ({"top_k": 50, "top_p": 0.9, "filter_order": "joint"}, 1),
        ({**TABLES, "filter_order": "joint"}, 1),
        (TOKENS, 1),
        ({**TOKENS, "top_k": 50, "top_p": 0.9}, 1),
    ],
)
def test_rank_state_sends_under_5_percent_of_shard_bytes_for_common_settings(keywords, round_count):
    expected = [SUMMARY_WORDS * 8] + [TOTALS_WORDS * 8] * round_count
    message_sizes = measure_message_bytes(152_064, torch.bfloat16, keywords)
    assert message_sizes == expected == measure_message_bytes(8192, torch.float32, keywords)
    assert sum(message_sizes) <= 0.05 * 152_064 // 8 * 2


@pytest.mark.parametrize(
    ("dtype", "digit_count"), [(torch.bfloat16, 3), (torch.float16, 4), (torch.float32, 6)]
)
def test_threshold_search_uses_documented_collective_count(dtype, digit_count):
    assert measure_message_bytes(8192, dtype, TABLES) == [1112] + [768] * (1 + digit_count)
    assert len(measure_message_bytes(8192, dtype, {**TOKENS, "top_p": 0.9})) == 2 + digit_count
    assert len(measure_message_bytes(8192, dtype, {**TOKENS, **TABLES})) == 2 + 2 * digit_count
