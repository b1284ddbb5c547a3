"""The token that a seed gives: across backends, small changes of the logits, and other seeds."""

import numpy as np
import pytest
import torch

import serveops
from serveops.reference.gumbel_max import derive_row_seeds
from tests.support.sampling_logits import compute_agreement, for_each_filter, make_zipf_logits


@for_each_filter
def test_sample_keeps_most_tokens_under_small_logit_changes(settings, device):
    torch.manual_seed(0)
    logits = make_zipf_logits(2000, 8000).to(device.device)
    tokens = serveops.sample(logits, 0, 0, **settings)
    for perturbed_logits in (logits + 0.03 * torch.randn_like(logits), logits.bfloat16()):
        assert (
            compute_agreement(tokens, serveops.sample(perturbed_logits, 0, 0, **settings)) >= 0.95
        )


@for_each_filter
def test_sample_matches_reference_tokens(settings, device):
    logits = make_zipf_logits(2000, 1500)
    tokens = serveops.sample(logits.to(device.device), 0, 0, **settings)
    assert compute_agreement(tokens, serveops.sample(logits.numpy(), 0, 0, **settings)) >= 0.999


def test_sample_derives_row_seeds_from_any_scalar_seed_type(device):
    logits = torch.zeros(4, 999, device=device.device)
    expected = serveops.sample(logits, derive_row_seeds(2**63 - 2, np.arange(4)), 5)
    for seed in (2**63 - 2, np.int64(2**63 - 2), torch.tensor(2**63 - 2)):
        assert torch.equal(serveops.sample(logits, seed, 5), expected)


def test_sample_keeps_released_tokens_for_per_row_seeds_and_row_zero(device):
    logits = torch.zeros(4, 100_000, device=device.device)
    assert serveops.sample(logits, [42, 43, 44, 45], 0).tolist() == [69096, 69336, 25071, 17597]
    assert serveops.sample(logits, 42, 0)[0] == 69096


@pytest.mark.parametrize("stride", [1, 64, 2**32, 0x9E3779B97F4A7C15])
@pytest.mark.parametrize("rows", [None, list(range(127, 0, -2))], ids=["no rows", "rows"])
def test_sample_shares_no_noise_between_evenly_spaced_scalar_seeds(stride, rows, device):
    logits = torch.zeros(64, 1000, device=device.device)
    sequences = [
        torch.stack([serveops.sample(logits, seed, step, rows=rows) for step in range(4)], 1)
        for seed in ((42 + index * stride) % 2**64 for index in range(8))
    ]
    assert len(torch.cat(sequences).unique(dim=0)) == 8 * 64
