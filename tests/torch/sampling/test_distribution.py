"""The distribution of the sampling ops, against transformers, torch and a float64 model."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import serveops
from serveops.reference.filters import Filters, compute_probabilities
from tests.support.distributions import (
    FALSE_ALARM,
    assert_mode_matches_model,
    assert_tokens_fit,
    compute_model_probabilities,
    for_each_mode,
)
from tests.support.sampling_logits import make_row

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def assert_samples_fit(row, probabilities, device, mask=None, **settings):
    sample_count = 50_000 if device.kind == "cuda" else min(10_000, 30_000_000 // len(row))
    if mask is not None:
        settings["token_bitmask"] = device.to_tensor(mask).expand(sample_count, -1)
    tokens = serveops.sample(row.to(device.device).expand(sample_count, -1), 11, 3, **settings)
    assert_tokens_fit(device.to_numpy(tokens), probabilities)


def assert_ops_match_warpers(row, warpers, device, **settings):
    logprobs = transformers.LogitsProcessorList(warpers)(None, row[None].double()).log_softmax(-1)
    assert_samples_fit(row, logprobs.exp()[0].numpy(), device, **settings)
    result = serveops.top_logprobs(row[None].to(device.device), [0], 128, **settings)
    expected = logprobs.gather(1, result.top_ids.cpu()).float()
    torch.testing.assert_close(result.top_logprobs.cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "vocab_size"),
    [("Zipf", 3001), ("sorted", 20_000), ("normal", 152_064), ("Zipf", 300_000)],
)
@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [
        (0.8, 0, 0, 1),
        (1.0, 0, 50, 0.9),
        (1.0, 0, 0, 0.9),
        (2.0, 0, 0, 0.05),
        (3.0, 0, 256, 1),
        (3.0, 0, 257, 1),
        (1.5, 0, 2500, 0.7),
        (1.3, 0.021, 0, 1),
        (1.3, 0.021, 100, 0.8),
    ],
)
def test_sampling_ops_match_transformers_warpers_in_default_order(
    kind, vocab_size, temperature, min_p, top_k, top_p, device
):
    warpers = [
        transformers.TemperatureLogitsWarper(temperature),
        transformers.MinPLogitsWarper(min_p),
        transformers.TopKLogitsWarper(top_k or vocab_size),
        transformers.TopPLogitsWarper(top_p),
    ]
    settings = {"temperature": temperature, "min_p": min_p, "top_k": top_k, "top_p": top_p}
    assert_ops_match_warpers(make_row(kind, vocab_size), warpers, device, **settings)


@pytest.mark.parametrize("vocab_size", [3001, 50_257])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 0.9, 0.021), (0, 0.3, 0.003), (100, 0.8, 0.051)]
)
def test_sampling_ops_match_generate_processors_for_min_p_last(
    vocab_size, top_k, top_p, min_p, device
):
    settings = {"temperature": 1.1, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=0, n_embd=2, n_head=1, vocab_size=50_257)
    )
    config = transformers.GenerationConfig(do_sample=True, num_beams=1, **settings)
    warpers = model._get_logits_processor(config, device="cpu")
    assert_ops_match_warpers(
        make_row("Zipf", vocab_size), warpers, device, filter_order="min_p_last", **settings
    )


@for_each_mode
def test_sampling_ops_match_float64_model_for_small_vocabulary(mode, device):
    assert_mode_matches_model(device, mode, sample_count=20_000)


@for_each_mode
@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.7},
        {"top_p": 0.9, "min_p": 0.01},
        {"top_k": 50, "top_p": 0.7, "min_p": 0.001},
        {"top_k": 4000, "top_p": 0.4},
    ],
    ids=str,
)
def test_sample_matches_float64_model_for_tied_bfloat16_logits(settings, mode, device):
    row = (make_row("Zipf", 9000) * 1.3).bfloat16()
    probabilities = compute_model_probabilities(row.tolist(), **settings, **mode)
    assert_samples_fit(row, probabilities, device, **settings, **mode)


@pytest.mark.parametrize("top_p", [0.3, 0.7, 0.95])
def test_sampling_ops_match_inverse_cdf_with_truncate_top_p(top_p, device):
    """Paddle's top_p_sampling, which has no CPU kernel, inverts the CDF at top_p * uniform."""
    row = make_row("Zipf", 30)
    probabilities, ids = row.double().softmax(0).sort(descending=True)
    uniforms = (torch.arange(10**6, dtype=torch.float64) + 0.5) / 10**6
    tokens = ids[torch.searchsorted(probabilities.cumsum(0), uniforms * top_p)]
    expected = tokens.bincount(minlength=30).double() / 10**6
    assert_samples_fit(row, expected.numpy(), device, top_p=top_p, truncate_top_p=True)
    logits = row.to(device.device).expand(30, -1)
    result = serveops.top_logprobs(logits, range(30), 0, top_p=top_p, truncate_top_p=True)
    torch.testing.assert_close(result.token_logprobs.exp().cpu(), expected.float())


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("settings", [{}, {"top_k": 40}, {"top_k": 400}, {"top_p": 0.4}], ids=str)
def test_sample_matches_reference_for_tied_and_masked_logits(settings, dtype, device):
    row = (make_row("normal", 5000) / 4).round().to(dtype)
    mask = np.random.default_rng(0).integers(-(2**31), 2**31, (1, 150), np.int32)
    probabilities = compute_probabilities(row[None].float().numpy(), Filters(**settings), mask)[0]
    assert_samples_fit(row, probabilities, device, mask=mask, **settings)


def test_sample_is_independent_across_seeds_and_steps(device):
    logits = torch.zeros(1, 8, device=device.device).expand(20_000, -1)
    counter = torch.arange(20_000, device=device.device)
    baseline_tokens = serveops.sample(logits, counter, 0)
    for seeds, steps in ((counter + 1, 0), (counter + 2**32, 0), (counter, 1), (counter, 2**32)):
        pairs = baseline_tokens * 8 + serveops.sample(logits, seeds, steps)
        assert stats.chisquare(pairs.bincount(minlength=64).cpu()).pvalue > FALSE_ALARM


def test_sample_noise_is_independent_across_token_ids(device):
    """The token sampled from one pair of ids is independent of that from the next pair."""
    for distance in (1, 2, 256, 65_536):
        vocab_size = 4 * distance
        logits = torch.full((2, vocab_size), -torch.inf, device=device.device)
        logits[0, [0, distance]] = logits[1, [2 * distance, 3 * distance]] = 0
        sample_count = min(20_000, 200_000_000 // vocab_size)
        first_tokens, second_tokens = (
            serveops.sample(row.expand(sample_count, -1), 5, 0) for row in logits
        )
        pairs = first_tokens // distance * 2 + second_tokens // distance - 2
        assert stats.chisquare(pairs.bincount(minlength=4).cpu()).pvalue > FALSE_ALARM


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab_size", [50_257, 300_000])
def test_top_logprobs_matches_torch_log_softmax(vocab_size, dtype, device):
    logits = torch.stack([make_row(kind, vocab_size) for kind in ("Zipf", "sorted", "normal")]).to(
        dtype
    )
    tokens = torch.tensor([[0], [vocab_size - 1], [77]])
    logprobs = logits.double().log_softmax(-1)
    values, ids = logprobs.sort(descending=True, stable=True)
    token_logprobs = logprobs.gather(1, tokens)
    ranks = (logprobs >= token_logprobs).sum(1)
    expected = (token_logprobs[:, 0].float(), ranks, ids[:, :99], values[:, :99].float())
    actual = serveops.top_logprobs(logits.to(device.device), tokens, 99)
    torch.testing.assert_close(tuple(actual), expected, check_device=False, rtol=1e-6, atol=1e-6)
