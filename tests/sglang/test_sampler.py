"""The plugin's sampler against SGLang's, on SGLang's batch classes."""

import pytest
import torch
from sglang.srt.layers import sampler as upstream
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from serveops.bench.sglang_sampler import time_samplers
from serveops.integrations.sglang.comparison import Request, make_sampling_info
from serveops.integrations.sglang.sampler import Sampler

pytestmark = pytest.mark.usefixtures("configure")

VOCAB_SIZE = 200
REQUESTS = [
    Request(),
    Request(top_k=1),
    Request(0.7, top_k=5, top_p=0.3),
    Request(1.5, top_p=0.2, min_p=0.5),
    Request(1.2, top_k=30, top_p=0.6, min_p=0.2),
]


def make_logits(row_count):
    return 2 * torch.randn(row_count, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


def run_sampler(sampler, logits, requests, top_counts=None, token_ids=None, seeds=None, **fields):
    output = LogitsProcessorOutput(next_token_logits=logits.clone())
    sampling_info = make_sampling_info(requests, VOCAB_SIZE, "cpu", seeds)
    vars(sampling_info).update(fields)
    token_ids = token_ids or [None] * len(logits)
    positions = torch.full((len(logits),), 3)
    tokens = sampler(
        output, sampling_info, top_counts is not None, top_counts, token_ids, positions
    )
    return tokens, output


@pytest.mark.parametrize("request_settings", REQUESTS[2:], ids=str)
def test_sampler_matches_distribution_of_upstream_filters(request_settings):
    row_count, logits = 20_000, make_logits(1)
    sampling_info = make_sampling_info([request_settings], VOCAB_SIZE, "cpu")
    weights, ids = (logits / sampling_info.temperatures).softmax(1).sort(descending=True)
    upstream.top_k_top_p_min_p_filter_sorted_probs_torch(
        weights, sampling_info.top_ks, sampling_info.top_ps, sampling_info.min_ps, True
    )
    torch.manual_seed(0)
    tokens, _ = run_sampler(Sampler(), logits.expand(row_count, -1), [request_settings] * row_count)
    frequencies = tokens.bincount(minlength=VOCAB_SIZE)[ids] / row_count
    assert torch.equal(frequencies > 0, weights > 0)
    torch.testing.assert_close(frequencies, weights / weights.sum(), rtol=0, atol=0.015)


def test_sampler_output_for_seeded_row_is_independent_of_batch():
    logits, seeds = make_logits(len(REQUESTS)), [5, 6, -7, 8, 2**63 - 1]
    batched_tokens, _ = run_sampler(Sampler(), logits, REQUESTS, seeds=seeds)
    for row, (request, seed) in enumerate(zip(REQUESTS, seeds, strict=True)):
        unbatched_tokens, _ = run_sampler(Sampler(), logits[row : row + 1], [request], seeds=[seed])
        assert unbatched_tokens == batched_tokens[row]


@pytest.mark.parametrize("is_original", [False, True])
@pytest.mark.parametrize("requests", [REQUESTS, [Request(0.5, top_k=1)] * 5], ids=["mix", "greedy"])
@pytest.mark.parametrize(
    ("top_counts", "token_ids"),
    [([0, 3, 5, 0, 5], None), ([150, 0, 0, 1, 0], None), ([1] * 5, [None, [7, 9], *[None] * 3])],
)
def test_sampler_logprobs_match_upstream(monkeypatch, is_original, requests, top_counts, token_ids):
    monkeypatch.setattr(upstream, "SGLANG_RETURN_ORIGINAL_LOGPROB", is_original)
    logits = make_logits(5)
    logits[0, 0] = 30  # Both samplers then choose the same token in this row.
    (expected_tokens, expected), (tokens, actual) = (
        run_sampler(sampler, logits, requests, top_counts, token_ids)
        for sampler in (upstream.Sampler(), Sampler())
    )
    is_same = tokens == expected_tokens
    assert is_same[:2].all()
    torch.testing.assert_close(
        actual.next_token_logprobs[is_same], expected.next_token_logprobs[is_same]
    )
    for suffix in ("top_logprobs_val", "top_logprobs_idx", "token_ids_logprobs_val"):
        name = f"next_token_{suffix}"
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name))


def test_sampler_matches_log_softmax_bits_in_deterministic_mode(configure):
    configure(enable_deterministic_inference=True)
    logits = make_logits(64)
    tokens, output = run_sampler(Sampler(), logits, [Request(0.7)] * 64, [0] * 64, seeds=range(64))
    expected = (logits / torch.tensor([[0.7]])).log_softmax(1)[range(64), tokens]
    assert torch.equal(output.next_token_logprobs, expected)


def test_sampling_mask_matches_upstream():
    fields = {
        "sampling_mask_batch_indices": torch.tensor([1, 2, 4]),
        "sampling_support_logprobs_capture_indices": torch.tensor([0, 1, 2]),
    }
    expected, actual = (
        run_sampler(sampler, make_logits(5), REQUESTS, **fields)[1].sampling_mask_output
        for sampler in (upstream.Sampler(), Sampler())
    )
    assert actual.lengths.tolist() == expected.lengths.tolist()
    assert actual.statuses.tolist() == expected.statuses.tolist() == [0, 0, 0]
    torch.testing.assert_close(actual.support_logprobs, expected.support_logprobs)
    for row, length in enumerate(expected.lengths):
        assert actual.token_ids[row, :length].tolist() == expected.token_ids[row, :length].tolist()


def test_sampler_gives_valid_ids_for_row_with_nan():
    logits = make_logits(2)
    logits[1, 5] = torch.nan
    tokens, output = run_sampler(Sampler(), logits, [Request()] * 2, [2, 2])
    assert tokens[1] == 0
    assert output.next_token_top_logprobs_idx[1].tolist() == [0, 0]


def test_time_samplers_restores_logits_before_each_call():
    logits, is_restored = make_logits(2), []

    def record_and_overwrite_logits(output, *_):
        is_restored.append(torch.equal(output.next_token_logits, logits))
        output.next_token_logits.zero_()

    sampling_info = make_sampling_info([Request(top_p=0.9)] * 2, VOCAB_SIZE, "cpu")
    times = time_samplers(
        [upstream.Sampler(), record_and_overwrite_logits, Sampler()], logits, sampling_info, 2
    )
    assert is_restored == [True, True]
    assert len(times) == 3
