"""`sampling_mask` against the other sampling ops on the same device, with no tolerance."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

import serveops
from serveops.reference.filters import FILTER_ORDERS, unpack_bitmask
from tests.support.sampling_logits import for_each_filter, make_edge_case_rows, make_zipf_logits


@for_each_filter
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sampling_mask_holds_exactly_the_tokens_with_finite_logprobs(settings, dtype, device):
    vocab_size, max_ids = 1100, 300
    logits = make_edge_case_rows(vocab_size).to(device.device, dtype)
    mask = serveops.sampling_mask(logits, max_ids, **settings)
    bitmask, counts, ids = map(device.to_numpy, mask)
    # The bits past the vocabulary are included, and must be 0.
    is_kept = unpack_bitmask(bitmask, 32 * bitmask.shape[1])
    for index, row in enumerate(logits):
        result = serveops.top_logprobs(
            row.expand(vocab_size, -1), np.arange(vocab_size), 0, **settings
        )
        expected = result.token_logprobs.isfinite().nonzero()[:, 0].tolist()
        assert np.flatnonzero(is_kept[index]).tolist() == expected
        assert counts[index] == len(expected)
        assert ids[index].tolist() == (expected + [-1] * max_ids)[:max_ids]


@pytest.mark.parametrize("filter_order", FILTER_ORDERS)
@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.001},
        {"top_p": 0.66, "min_p": 0.001},
        {"top_p": 0.9},
        {"top_k": 9000, "top_p": 0.7},
    ],
    ids=str,
)
def test_filtered_sample_equals_unfiltered_sample_under_mask(settings, filter_order, device):
    """`sample` tests top-p candidates, whereas `sampling_mask` finds the exact threshold."""
    settings = {**settings, "filter_order": filter_order}
    for row in make_edge_case_rows(20_000).to(device.device):
        logits = row.expand(60, -1)
        bitmask = serveops.sampling_mask(row[None], **settings).bitmask.expand(60, -1)
        expected = serveops.sample(logits, 0, 0, token_bitmask=bitmask)
        assert torch.equal(serveops.sample(logits, 0, 0, **settings), expected)


def test_replay_with_mask_gives_finite_logprobs_for_bfloat16_trainer(device):
    logits = make_zipf_logits(3000, 1000).to(device.device)
    settings = {"temperature": 0.9, "top_k": 50, "top_p": 0.9}
    tokens = serveops.sample(logits, 0, 0, **settings)
    bitmask = serveops.sampling_mask(logits, **settings).bitmask

    def get_logprobs(logits, **filters):
        return serveops.top_logprobs(logits, tokens, 0, **filters).token_logprobs

    expected = get_logprobs(logits, **settings)
    torch.testing.assert_close(
        get_logprobs(logits, temperature=0.9, token_bitmask=bitmask), expected
    )
    noise = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
    trainer_logits = (logits + 0.02 * noise.to(device.device)).bfloat16()
    assert get_logprobs(trainer_logits, **settings).isinf().any()
    actual = get_logprobs(trainer_logits, temperature=0.9, token_bitmask=bitmask)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.15)


def test_compiled_sampling_mask_accepts_new_sizes_without_recompiling(device):
    def get_mask(logits, max_ids):
        return serveops.sampling_mask(logits, max_ids, top_k=9, top_p=0.5, filter_order="joint")

    torch.compiler.reset()
    counter = CompileCounter()
    compiled_function = torch.compile(get_mask, fullgraph=True, dynamic=True, backend=counter)
    for batch_size in (3, 4, 9):
        arguments = make_zipf_logits(batch_size, 100 * batch_size).to(device.device), batch_size + 5
        torch.testing.assert_close(compiled_function(*arguments), get_mask(*arguments))
    assert counter.frame_count == 1
