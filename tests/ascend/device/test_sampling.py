"""Properties of the sampler that the shared NumPy cases do not cover."""

import numpy as np
import pytest
import torch

import serveops
from serveops import VocabShard
from serveops.reference.gumbel_max import compute_gumbel_noise
from serveops.testing.case import make_case_factory, make_seeded_ints
from serveops.testing.sampling_inputs import make_normal_logits
from serveops.testing.verify import verify_case
from tests.support.distributions import assert_mode_matches_model, for_each_mode

MIXED_SETTINGS = {
    "temperature": np.float32([1, 0.6, 1.5, 0] * 2),
    "top_k": np.array([0, 40, 0, 0, 0, 9000, 0, 0]),
    "top_p": np.float32([1, 0.9, 0.95, 1, 1, 0.7, 0.3, 1]),
    "min_p": np.float32([0, 0, 0, 0, 0.05, 0, 0.01, 0]),
}


def test_sample_matches_reference_tokens_without_tolerance(npu):
    logits, rows = make_normal_logits(4000, 150) / 2, np.arange(4000) % 8
    arguments = {"seeds": 5, "steps": np.arange(4000), "rows": rows, **MIXED_SETTINGS}
    is_equal = npu.to_numpy(serveops.sample(npu.to_tensor(logits), **arguments)) == serveops.sample(
        logits, **arguments
    )
    assert is_equal.mean() >= 0.999


@for_each_mode
def test_sampling_ops_fit_model_in_each_filter_mode(mode, npu):
    assert_mode_matches_model(npu, mode)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9999}, {"min_p": 1e-7}], ids=str)
def test_sample_selects_pruned_token_with_outlier_noise(settings, each_npu):
    """Long rows are pruned about 14 below the maximum logit, except for high-noise tokens."""
    vocab_size, seeds = 16_384, np.arange(700)
    noise = compute_gumbel_noise(
        seeds.astype(np.uint64), np.zeros(700, np.uint64), np.arange(vocab_size)
    )
    noise_differences = noise.max(axis=1) - noise[:, 0]
    seeds = seeds[(noise.max(axis=1) > 14.4) & (noise_differences < 15.5)]
    assert len(seeds) >= 2
    logits = np.full((len(seeds), vocab_size), -17, np.float32)
    outlier_ids = noise[seeds].argmax(axis=1)
    logits[:, 0] = 0
    logits[np.arange(len(seeds)), outlier_ids] = 0.05 - noise_differences[seeds]

    tokens = serveops.sample(each_npu.to_tensor(logits), seeds, 0, **settings)
    assert tokens.tolist() == outlier_ids.tolist()


@pytest.mark.parametrize("truncate_top_p", [False, True])
def test_sample_matches_reference_when_top_p_rejects_every_candidate(truncate_top_p, npu):
    """Logits decrease with the noise, so the rejected candidates exceed the list capacity."""
    vocab_size, seeds = 300, np.arange(8, dtype=np.uint64)
    noise = compute_gumbel_noise(seeds, np.zeros(8, np.uint64), np.arange(vocab_size))
    logits = np.float32(-0.01 * noise)
    arguments = {"seeds": np.int64(seeds), "steps": 0, "truncate_top_p": truncate_top_p}
    arguments["top_p"] = np.float32([0.9, 0.5, 0.1, 0.01] * 2)
    tokens = serveops.sample(npu.to_tensor(logits), **arguments)
    assert tokens.tolist() == serveops.sample(logits, **arguments).tolist()


def test_sampling_mask_holds_exactly_the_tokens_with_finite_logprobs(npu):
    row = make_normal_logits(1, 20_000, "float16")
    sorted_ids = np.argsort(-row[0], kind="stable")
    for top_p in (0.3, 0.9, 0.99):
        mask = serveops.sampling_mask(npu.to_tensor(row), 20_000, top_p=top_p)
        kept_count = mask.counts.cpu().item()
        assert mask.ids.cpu()[0, :kept_count].tolist() == sorted(sorted_ids[:kept_count])
        logits, boundary_ids = (
            npu.to_tensor(row.repeat(2, axis=0)),
            sorted_ids[kept_count - 1 : kept_count + 1],
        )
        logprobs = serveops.top_logprobs(logits, boundary_ids, 3, top_p=top_p).token_logprobs
        assert logprobs.cpu().isfinite().tolist() == [True, False]


def test_sampling_ops_match_cpu_for_bfloat16(each_npu):
    logits = torch.from_numpy(make_normal_logits(8, 33_000)).bfloat16()
    settings = {
        **MIXED_SETTINGS,
        "temperature": torch.from_numpy(MIXED_SETTINGS["temperature"]).bfloat16(),
    }
    history = make_seeded_ints(0, 33_000, 8, 50), [20] * 8, [50] * 8

    def run_step(logits):
        tokens = serveops.sample(logits, 1, 2, **settings)
        logprobs = serveops.top_logprobs(logits, tokens, 9, **settings)
        return tokens, *logprobs, serveops.adjust_logits(logits, *history, repetition=1.3)

    for actual_result, expected_result in zip(
        run_step(logits.to(each_npu.device)), run_step(logits), strict=True
    ):
        torch.testing.assert_close(actual_result.cpu(), expected_result, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_apply_penalties_matches_cpu_for_every_16_bit_value(dtype, npu):
    all_values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).reshape(4, -1)
    history = (
        torch.arange(0, 2**14, 3).repeat(4, 1),
        torch.tensor([9] * 4),
        torch.tensor([5462] * 4),
    )
    results = []
    for device in ("cpu", npu.device):
        serveops.load(logits := all_values.clone().to(device))
        tables = (table.to(device) for table in history)
        torch.ops.serveops.apply_penalties_(logits, *tables, None, None, None, 0.7, 0.0, 1e-7)
        results.append(logits.cpu())
    torch.testing.assert_close(*results, atol=0, rtol=0, equal_nan=True)


def test_sample_reads_logits_with_zero_stride(npu):
    column = make_normal_logits(3, 1)
    logits = npu.to_tensor(column).expand(3, 700)
    expected = serveops.sample(column.repeat(700, axis=1), 0, 0, top_k=600)
    assert serveops.sample(logits, 0, 0, top_k=600).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "shard",
    [VocabShard(9000, 17_000, 100, 30, 900), VocabShard(2**31 - 9000, 2**31 - 30, 0, 0, 0)],
    ids=str,
)
def test_adjust_logits_matches_reference_for_shard(shard, npu):
    ids = np.concatenate(
        [make_seeded_ints(0, 9000, 2, 900) + shard[0] - 9, make_seeded_ints(-1, 999, 2, 900)],
        axis=1,
    )
    rules = {"bias_sequences": ids[:, ::90, None], "bias_values": np.ones((2, 20))}
    history = {"token_ids": ids, "prompt_lens": [0, 1000], "total_lens": [1800, 1700]}
    make_case = make_case_factory(
        "adjust_logits", logits=make_normal_logits(2, 8970), repetition=1.5, frequency=0.1
    )
    verify_case(make_case("shard", **history, **rules, shard=shard), npu)


def test_shard_totals_raises_not_implemented_on_npu(npu):
    serveops.load(logits := npu.to_tensor(make_normal_logits(1, 4)))
    with pytest.raises(NotImplementedError, match="there is no kernel for torch's npu"):
        torch.ops.serveops.shard_totals(logits, None, logits, 0, 4, 0, 0, 0)
