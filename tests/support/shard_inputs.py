"""Rows, filters and shards that the tests of serveops.distributed share."""

from itertools import pairwise

import torch

import serveops
from serveops import VocabShard


def make_edge_case_rows(vocab_size):
    generator = torch.Generator().manual_seed(vocab_size)
    normal_logits = torch.randn(vocab_size, generator=generator)
    descending_logits = -torch.arange(vocab_size).log1p()
    min_float16 = torch.finfo(torch.float16).min
    return torch.stack(
        [
            descending_logits[torch.randperm(vocab_size, generator=generator)],
            descending_logits,
            descending_logits.flip(0),
            2 * normal_logits - 100,
            1e-3 * normal_logits,
            normal_logits.round(),
            normal_logits * 0,
            normal_logits.masked_fill(torch.arange(vocab_size) % 400 > 0, min_float16),
            normal_logits.masked_fill(normal_logits < 2, -torch.inf),
        ]
    )


def make_filter_combinations(vocab_size):
    """Keywords with a row for each filter combination. vLLM passes V for no top-k."""
    top_k, top_p, min_p = torch.cartesian_prod(
        torch.tensor([0, 1, 7, 64, 65, 128, 129, vocab_size // 2, vocab_size], dtype=torch.float32),
        torch.tensor([1, 0.9, 0.013]),
        torch.tensor([0, 0.02]),
    ).T
    temperature = torch.tensor([1, 0.7, 1.5, 1, 0.1])[torch.arange(len(top_k)) % 5]
    return {"temperature": temperature, "top_k": top_k.long(), "top_p": top_p, "min_p": min_p}


def make_uneven_shards(vocab_size, rank_count):
    """Returns uneven, unaligned, padded shards with added ids. Shard 1 is empty if ranks > 2."""
    boundaries = [
        vocab_size * (2 * index) ** 2 // (4 * rank_count) ** 2
        for index in range(2 * rank_count + 1)
    ]
    if rank_count > 2:
        boundaries[2], boundaries[rank_count + 2] = boundaries[1], boundaries[rank_count + 1]
    ranges = list(pairwise(boundaries))
    return [
        VocabShard(*ranges[rank], 3 * rank, *ranges[rank_count + rank])
        for rank in range(rank_count)
    ]


def make_even_shards(vocab_size, rank_count):
    return [
        VocabShard.of_rank(vocab_size, rank, rank_count, pad_to=8 * rank_count)
        for rank in range(rank_count)
    ]


def make_random_bitmask(batch_size, vocab_size):
    generator = torch.Generator().manual_seed(batch_size)
    return torch.randint(
        -(2**31), 2**31, (batch_size, -(-vocab_size // 32)), generator=generator
    ).int()


def assert_results_identical(results):
    """Asserts that `results` are exactly equal on all ranks."""
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)


def assert_logprobs_match(actual, logits, tokens, k, **keywords):
    expected = serveops.top_logprobs(logits, tokens, k, **keywords)
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=1e-5, atol=1e-3, equal_nan=True)
