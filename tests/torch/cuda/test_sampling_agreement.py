"""The CUDA sampler at a real vocabulary size, where clusters and every step of its search run."""

import pytest
import torch

import serveops
from tests.support.sampling_logits import compute_agreement, make_edge_case_rows

VOCAB_SIZE = 152_064
MODES = [
    {},
    {"truncate_top_p": True},
    {"filter_order": "min_p_last", "truncate_top_p": True},
    {"filter_order": "joint"},
]
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
each_mode = pytest.mark.parametrize("mode", MODES, ids=str)


@each_dtype
@each_mode
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 50, "top_p": 0.9},
        {"top_k": 5000, "top_p": 0.6},
        {"top_p": 0.9},
        {"top_p": 0.3, "min_p": 0.05, "temperature": 0.8},
    ],
    ids=str,
)
def test_sample_gives_the_same_tokens_on_cpu_and_cuda(settings, mode, dtype):
    logits = make_edge_case_rows(VOCAB_SIZE)[0].to(dtype)
    expected, actual = (
        serveops.sample(row.expand(2000, -1), 0, 0, **settings, **mode)
        for row in (logits, logits.cuda())
    )
    assert compute_agreement(actual, expected) >= 0.999


@each_dtype
@pytest.mark.parametrize("truncate_top_p", [False, True])
@pytest.mark.parametrize("batch_size", [16, 33, 66, 1500])
@pytest.mark.compute_sanitizer
def test_sample_from_top_p_candidates_matches_exact_threshold(batch_size, truncate_top_p, dtype):
    top_p = torch.tensor([0.1, 0.5, 0.9, 0.95, 0.999]).repeat(300)[:batch_size].cuda()
    settings = {"top_p": top_p, "truncate_top_p": truncate_top_p, "temperature": 0.9}
    for step, row in enumerate(make_edge_case_rows(VOCAB_SIZE).to(dtype).cuda()):
        row[-1] = -torch.inf
        logits = row.expand(batch_size, -1)
        # This top_k removes no finite logit, but selects the exact threshold search.
        expected = serveops.sample(logits, 1, step, top_k=VOCAB_SIZE - 1, **settings)
        assert serveops.sample(logits, 1, step, **settings).tolist() == expected.tolist()


@each_dtype
@pytest.mark.parametrize(
    ("vocab_size", "mode"),
    [*((VOCAB_SIZE, mode) for mode in MODES), (50_257, MODES[3]), (300_001, MODES[0])],
    ids=str,
)
@pytest.mark.compute_sanitizer
def test_sampling_ops_match_cpu_at_every_cluster_size(vocab_size, mode, dtype):
    filters = torch.cartesian_prod(
        torch.tensor([0, 2, 64, 65, 500, 1024, 3072, 3073, 40_000.0]),
        torch.tensor([1, 0.9, 0.013]),
        torch.tensor([0, 0.02]),
    )
    settings = {"top_k": filters[:, 0].long(), "top_p": filters[:, 1], "min_p": filters[:, 2]}
    settings |= mode
    rows = torch.arange(len(filters))
    for row in make_edge_case_rows(vocab_size).to(dtype):
        logits, cuda_logits = (device_row.expand(len(rows), -1) for device_row in (row, row.cuda()))
        tokens = serveops.sample(logits, 0, 0, rows=rows, **settings)
        logprobs = serveops.top_logprobs(logits, tokens, 30, **settings)
        mask = serveops.sampling_mask(logits, 100, **settings)
        for batch_size in (6, 27, 54):
            for batch_rows in rows.split(batch_size):
                batch_logits = cuda_logits[: len(batch_rows)]
                options = {"rows": batch_rows, **settings}
                sampled_tokens = serveops.sample(batch_logits, 0, 0, **options)
                assert sampled_tokens.tolist() == tokens[batch_rows].tolist()
                results = serveops.top_logprobs(batch_logits, sampled_tokens, 30, **options)
                for actual, expected in zip(results, logprobs, strict=True):
                    torch.testing.assert_close(
                        actual.cpu(), expected[batch_rows], rtol=0, atol=1e-3
                    )
                assert_masks_agree(
                    serveops.sampling_mask(batch_logits, 100, **options), mask, batch_rows
                )


@pytest.mark.parametrize("mode", MODES[2:], ids=str)
@pytest.mark.parametrize(
    ("vocab_size", "top_k", "top_p"),
    [
        (vocab_size, top_k, top_p)
        for vocab_size, top_ks in ((33_001, (50, 300, 10_000)), (VOCAB_SIZE, (50, 1024, 40_000)))
        for top_k, top_p in ((0, 0.9), (0, 0.05), *((top_k, 0.9) for top_k in top_ks))
    ],
)
@pytest.mark.compute_sanitizer
def test_sampled_tokens_are_in_mask_and_have_finite_logprobs(vocab_size, top_k, top_p, mode):
    """racecheck runs only the narrow rows, which are just wide enough for a cluster."""
    logits = make_edge_case_rows(vocab_size).bfloat16().cuda()
    settings = {"top_k": top_k, "top_p": top_p, **mode}
    tokens = serveops.sample(logits, 3, 0, **settings)
    assert serveops.top_logprobs(logits, tokens, 5, **settings)[0].isfinite().all()
    mask_words = serveops.sampling_mask(logits, 8, **settings).bitmask.gather(
        1, tokens[:, None] // 32
    )
    assert (mask_words[:, 0] >> tokens % 32 & 1).all()


def assert_masks_agree(actual, expected, rows):
    """Asserts that the masks `actual` and `expected` agree, up to rounding.

    Rounding may move top-p's threshold by one token, which changes exactly one bit.
    """
    bitmask, counts, ids = (field.cpu() for field in actual)
    count_difference = (counts - expected.counts[rows]).abs()
    assert count_difference.max() <= 1
    assert torch.equal((bitmask != expected.bitmask[rows]).sum(1), count_difference.long())
    assert torch.equal(ids[count_difference == 0], expected.ids[rows][count_difference == 0])
