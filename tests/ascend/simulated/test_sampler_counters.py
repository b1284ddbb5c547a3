"""Bounds on the sampler's reads, launches and modelled cycles, from the simulator's counters."""

import numpy as np
import pytest
import torch

import serveops
from serveops.testing.case import make_case_factory
from serveops.testing.sampling_inputs import make_normal_logits, to_float32
from tests.ascend.simulated.measurement import run_with_counters
from tests.ascend.simulator.controls import simulate_capture, take_counters
from tests.ascend.step_edge_cases import make_row_with_unrepresentative_sample

VOCAB_SIZE = 152_064


def make_model_logits(batch_size):
    """Shuffled rows with the quantiles of SmolLM2-135M's logits, widened to VOCAB_SIZE.

    Each gap below the maximum logit is the median at that rank over 64 positions of prose and code.
    """
    ranks = [0, 1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 25_000, 45_000, 49_151]
    gaps = [0, 1.3, 3.3, 5.1, 7, 8.8, 10.4, 12.2, 14.5, 17.4, 20.5, 25.3, 38.2]
    row = -np.interp(np.log1p(np.linspace(0, ranks[-1], VOCAB_SIZE)), np.log1p(ranks), gaps)
    return np.float32(np.random.default_rng(0).permuted(np.tile(row, (batch_size, 1)), axis=1))


ROWS = {
    "model": make_model_logits(1)[0],
    "normal": make_normal_logits(1, VOCAB_SIZE)[0],
    "flat": make_normal_logits(1, VOCAB_SIZE)[0] / 300,
    "equal": np.zeros(VOCAB_SIZE),
    "sorted": -np.log(np.arange(1, VOCAB_SIZE + 1)),
}
REQUIRED_ARGUMENTS = {
    "sample": {"seeds": 1, "steps": 2},
    "top_logprobs": {"tokens": [5], "k": 20},
    "sampling_mask": {"max_ids": 64},
}


def count_row_reads(npu, row, op="sample", **arguments):
    """Returns how often the op reads the row, to one decimal, and the call's counters."""
    case = make_case_factory(op, **REQUIRED_ARGUMENTS[op])(
        "", logits=to_float32([row]), **arguments
    )
    counters, _ = run_with_counters(case, npu)
    assert counters.max_block_count == -(-len(row) // 4096), (
        "max_block_count must be the tile count"
    )
    assert counters.bytes_written < len(row) * 4 / 20, "bytes_written must be under 5% of the row"
    return round(counters.bytes_copied_in / 4 / len(row), 1), counters


def measure_sample_call(npu, logits, **settings):
    logits = npu.to_tensor(logits)
    take_counters()
    serveops.sample(logits, 1, 2, **settings)
    npu.synchronize()
    return take_counters()


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize(
    ("settings", "max_read_count"),
    [
        ({"temperature": 0}, 1),
        ({}, 2),
        ({"min_p": 0.01}, 2),
        ({"top_k": 50, "top_p": 0.9}, 3),
        ({"top_p": 0.95}, 3),
        ({"top_p": 0.1, "min_p": 1e-4, "truncate_top_p": True}, 3),
        ({"top_k": 90_000, "top_p": 0.5, "min_p": 1e-9}, 4),
    ],
    ids=str,
)
def test_sample_reads_row_at_most_four_times(row, settings, max_read_count, npu):
    read_count, counters = count_row_reads(npu, ROWS[row], **settings)
    assert 1 <= read_count <= max_read_count
    assert counters.max_core_scalar_accesses < VOCAB_SIZE / 100


@pytest.mark.parametrize("top_k", [2600, 5300, 6400, 12_800])
def test_sample_reads_row_three_times_for_top_k_near_pivot(top_k, npu):
    rows = np.random.default_rng(top_k).normal(0, 3, (12, VOCAB_SIZE))
    assert max(count_row_reads(npu, row, top_k=top_k)[0] for row in rows) <= 3


def test_top_logprobs_and_sampling_mask_read_row_three_times(npu):
    assert count_row_reads(npu, ROWS["normal"], "top_logprobs")[0] <= 3
    assert count_row_reads(npu, ROWS["normal"], "sampling_mask", top_p=0.9)[0] <= 3


def test_threshold_search_is_bounded_for_unrepresentative_pivots(npu):
    row = make_row_with_unrepresentative_sample(40_000)
    assert 3 < count_row_reads(npu, row, top_k=30_000, top_p=0.9)[0] <= 34


@pytest.mark.parametrize(
    ("settings", "launch_count"),
    [
        ({"top_k": 1}, 2),
        ({}, 3),
        ({"top_k": VOCAB_SIZE, "min_p": [0.1]}, 3),
        ({"top_k": 50, "top_p": [0.9]}, 3),
        ({"top_p": [0.9]}, 4),
        ({"top_k": [0], "top_p": [1]}, 5),
    ],
    ids=str,
)
def test_sample_omits_launches_for_disabled_scalar_filters(settings, launch_count, npu):
    _, counters = count_row_reads(npu, ROWS["model"], temperature=[0.7], **settings)
    assert counters.launch_count == launch_count


# The baselines below are the counters of the kernels of release 0.2.0 for the same calls.


def test_unfiltered_sample_halves_vector_work_for_model_logits(npu):
    counters = measure_sample_call(npu, make_model_logits(64))
    assert counters.vector_instructions <= 203_641 / 2
    assert counters.vector_repeats <= 12_162_604 / 2


@pytest.mark.parametrize(
    ("batch_size", "documented_baseline", "profiled_baseline"),
    [(1, 139_418, 216_029), (64, 838_104, 1_751_698)],
)
def test_top_p_sample_halves_modelled_cycles_in_both_rate_tables(
    batch_size, documented_baseline, profiled_baseline, npu
):
    counters = measure_sample_call(npu, make_model_logits(batch_size), top_p=0.9)
    assert counters.documented_cycles <= documented_baseline / 2
    assert counters.profiled_cycles <= profiled_baseline / 2


def test_sampling_ops_do_not_read_padding_rows(npu):
    common_arguments = {"logits": make_normal_logits(3, 20_000), "rows": [-1] * 3}
    history = {"token_ids": [[1]], "prompt_lens": [0], "total_lens": [1] * 3}
    for case in (
        make_case_factory("sample")("", **common_arguments, seeds=0, steps=0, top_p=0.5),
        make_case_factory("top_logprobs")("", **common_arguments, tokens=[0] * 3, k=2),
        make_case_factory("adjust_logits")("", **common_arguments, **history),
    ):
        assert run_with_counters(case, npu)[0].bytes_copied_in == 0


def test_sample_rejects_scalar_seed_and_step_during_capture(npu):
    logits, steps = npu.to_tensor(make_normal_logits(2, 9)), torch.tensor([3, 3]).to(npu.device)
    expected = serveops.sample(logits, 1, 3).tolist()
    with simulate_capture():
        with pytest.raises(ValueError, match="every replay"):
            serveops.sample(logits, 1, 3)
        tokens = serveops.sample(logits, 1, steps)
    assert tokens.tolist() == expected
