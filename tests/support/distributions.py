"""A model of the sampler's distribution, and a statistical test of it on any backend."""

import math

import numpy as np
import pytest
from scipy import stats

import serveops
from serveops.reference.filters import FILTER_ORDERS, unpack_bitmask

FALSE_ALARM = 1e-5
MODES = [
    {"filter_order": order, "truncate_top_p": truncate_top_p}
    for order in FILTER_ORDERS
    for truncate_top_p in (False, True)
]
for_each_mode = pytest.mark.parametrize(
    "mode", MODES, ids=lambda mode: mode["filter_order"] + "-truncated" * mode["truncate_top_p"]
)


def compute_model_probabilities(
    row,
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    filter_order="min_p_first",
    truncate_top_p=False,
):
    """Returns the probabilities of the logits `row` by the documented rule, in float64.

    It processes one token at a time, and shares no code with the reference.
    """
    ids = sorted(range(len(row)), key=lambda token: (-row[token], token))
    weights = [math.exp((float(row[token]) - float(row[ids[0]])) / temperature) for token in ids]
    top_k_count = top_k or len(ids)
    kept_count = min(top_k_count, sum(weight >= min_p for weight in weights))
    total_count = {"min_p_first": kept_count, "min_p_last": top_k_count, "joint": len(ids)}
    remaining_weight = top_p * sum(weights[: total_count[filter_order]]) if top_p < 1 else math.inf
    probabilities = np.zeros(len(row))
    for token, weight in zip(ids[:kept_count], weights, strict=False):
        if remaining_weight > 0:
            probabilities[token] = min(weight, remaining_weight) if truncate_top_p else weight
        remaining_weight -= weight
    return probabilities / probabilities.sum()


def assert_tokens_fit(tokens, probabilities):
    """Asserts by a chi-square test that the frequencies of `tokens` fit `probabilities`."""
    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    bin_count = min(len(tokens) / 40, 2000)
    # Rare tokens are pooled by rank and then by id, so that a bias along either is detected.
    for order in (np.argsort(-probabilities, kind="stable"), np.arange(len(probabilities))):
        order = order[probabilities[order] > 0]
        bins = ((probabilities[order].cumsum() - probabilities[order] / 2) * bin_count).astype(int)
        actual = np.bincount(bins, counts[order])
        expected = np.bincount(bins, probabilities[order] * len(tokens))
        assert stats.chisquare(actual[expected > 0], expected[expected > 0]).pvalue > FALSE_ALARM


def assert_mode_matches_model(device, mode, sample_count=2000):
    """Checks the three sampling ops under settings that distinguish the modes."""
    row = -np.log1p(np.random.default_rng(0).permutation(40)).astype(np.float32)
    logits = device.to_tensor(np.tile(row, (sample_count, 1)))
    for settings in (
        {"temperature": 0.8, "top_k": 9, "top_p": 0.66, "min_p": 0.15},
        {"top_p": 0.7, "min_p": 0.06},
        {"top_p": 0.37},
    ):
        expected = compute_model_probabilities(row, **settings, **mode)
        tokens = serveops.sample(logits, 11, 3, **settings, **mode)
        assert_tokens_fit(device.to_numpy(tokens), expected)
        result = serveops.top_logprobs(logits[:40], np.arange(40), 0, **settings, **mode)
        actual = np.exp(device.to_numpy(result.token_logprobs))
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
        bitmask = device.to_numpy(serveops.sampling_mask(logits[:1], **settings, **mode).bitmask)
        np.testing.assert_array_equal(unpack_bitmask(bitmask, 40)[0], expected > 0)
