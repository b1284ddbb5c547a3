"""torch logits and settings for the tests of the sampling ops."""

import numpy as np
import pytest
import torch

import serveops

FILTERS = [
    {},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    {"top_k": 50, "top_p": 0.9},
    {"temperature": 0.8, "top_p": 0.95},
    {"min_p": 0.05},
    {"top_k": 1000},
    {"top_p": 0.7, "truncate_top_p": True},
    {"top_k": 1000, "top_p": 0.7, "filter_order": "joint"},
    {"top_p": 0.7, "min_p": 0.001, "filter_order": "min_p_last"},
]
for_each_filter = pytest.mark.parametrize("settings", FILTERS, ids=str)


def make_zipf_logits(row_count, vocab_size):
    """Returns `[row_count, vocab_size]` Zipf logits, shuffled independently in each row."""
    rank_count = serveops.populate_indices(row_count, vocab_size, like=torch.empty(0, device="cpu"))
    return -serveops.shuffle_rows(rank_count, 0).values.log1p()


def make_row(kind, vocab_size):
    generator = torch.Generator().manual_seed(vocab_size)
    if kind == "normal":
        return 2 * torch.randn(vocab_size, generator=generator)
    zipf_logits = -torch.arange(vocab_size).log1p()
    return (
        zipf_logits
        if kind == "sorted"
        else zipf_logits[torch.randperm(vocab_size, generator=generator)]
    )


def make_edge_case_rows(vocab_size):
    generator = torch.Generator().manual_seed(vocab_size)
    normal_logits, ids = torch.randn(vocab_size, generator=generator), torch.arange(vocab_size)
    return torch.stack(
        [
            make_zipf_logits(1, vocab_size)[0],
            2 * normal_logits,
            2 * normal_logits - 100,
            1e-3 * normal_logits,
            normal_logits.round(),
            normal_logits * 0,
            (3 * normal_logits).sort().values,
            normal_logits.masked_fill(ids % 400 > 0, torch.finfo(torch.bfloat16).min),
            normal_logits.masked_fill(normal_logits < 1, -torch.inf),
            # The likely tokens lie in a few groups, as in model logits, or one in each group.
            2 * normal_logits - 2 * ids.log1p(),
            normal_logits + 8 * (ids % 256 == 7),
        ]
    )


def compute_agreement(tokens, other_tokens):
    """Returns the fraction of rows in which `tokens` equals `other_tokens`."""
    return np.mean(np.array(tokens.tolist()) == np.array(other_tokens.tolist()))
