"""The distribution of the NumPy reference, with which every backend is compared."""

import itertools

import numpy as np
import pytest

import serveops
from serveops.reference.filters import Filters, compute_probabilities
from serveops.testing import check_sampler
from serveops.testing.devices import Device
from tests.support.distributions import assert_mode_matches_model, for_each_mode

DESCENDING = np.log([[0.4, 0.3, 0.2, 0.1]], dtype=np.float32)
ALL_FILTERS = {"top_k": 3, "min_p": 0.6, "top_p": 0.5}


@pytest.mark.parametrize(
    ("logits", "settings", "weights"),
    [
        (DESCENDING, {"top_k": 3, "top_p": 0.75}, [4, 3, 0, 0]),
        (DESCENDING, {"top_p": 0.75}, [4, 3, 2, 0]),
        (DESCENDING, {"top_p": 0}, [1, 0, 0, 0]),
        (DESCENDING, {"temperature": 0.5}, [16, 9, 4, 1]),
        (DESCENDING, {"temperature": 0.5, "min_p": 0.4}, [16, 9, 0, 0]),
        (DESCENDING, {"min_p": 0.6, "top_p": 0.55}, [1, 0, 0, 0]),
        (DESCENDING, {"token_bitmask": np.array([[0b1110]]), "top_k": 2}, [0, 3, 2, 0]),
        (DESCENDING, ALL_FILTERS, [1, 0, 0, 0]),
        (DESCENDING, {**ALL_FILTERS, "filter_order": "min_p_last"}, [4, 3, 0, 0]),
        (DESCENDING, {**ALL_FILTERS, "filter_order": "joint"}, [4, 3, 0, 0]),
        (DESCENDING, {"top_k": 2, "top_p": 0.5, "filter_order": "min_p_last"}, [1, 0, 0, 0]),
        (DESCENDING, {"top_k": 2, "top_p": 0.5, "filter_order": "joint"}, [4, 3, 0, 0]),
        (DESCENDING, {"top_p": 0.5, "truncate_top_p": True}, [4, 1, 0, 0]),
        ([[0] * 4], {"top_p": 0.625, "truncate_top_p": True}, [2, 2, 1, 0]),
        ([[1, 3, 3, 3, 0]], {"top_k": 2}, [0, 1, 1, 0, 0]),
        ([[0] * 10], {"top_p": 0.3}, [1] * 3 + [0] * 7),
    ],
)
def test_reference_probabilities_match_worked_examples(logits, settings, weights):
    settings = dict(settings)
    mask = settings.pop("token_bitmask", None)
    probabilities = compute_probabilities(np.array(logits, np.float32), Filters(**settings), mask)[
        0
    ]
    np.testing.assert_allclose(probabilities, np.divide(weights, sum(weights)), rtol=1e-6)


@for_each_mode
def test_reference_ops_match_float64_model(mode):
    assert_mode_matches_model(Device(), mode)


def test_reference_sample_passes_check_sampler():
    steps = itertools.count()

    def sample_tokens(logits, temperature, top_k, top_p):
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        return serveops.sample(logits, 0, next(steps), **settings)

    report = check_sampler(sample_tokens, like=np.empty(0), vocab_size=64, draws=4096)
    assert report.passed, report


def test_sample_accepts_signed_and_unsigned_seeds():
    logits, unsigned_seeds = np.zeros((2, 999), np.float32), [2**64 - 1, 5]
    expected = serveops.sample(logits, [-1, 5], 0).tolist()
    for seeds in (
        unsigned_seeds,
        [[seed] for seed in unsigned_seeds],
        np.array(unsigned_seeds, np.uint64),
    ):
        assert serveops.sample(logits, seeds, 0).tolist() == expected
