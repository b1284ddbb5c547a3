"""Penalties on CUDA against the CPU, at the history lengths where the kernel changes its path."""

import itertools

import pytest
import torch

import serveops
from serveops import VocabShard

VOCAB_SIZE, MAX_LENGTH = 50_257, 34_000
BOUNDARY_LENGTHS = (0, 4096, 4097, 8191, 8192, 16_385, MAX_LENGTH)
PROMPT_LENS, TOTAL_LENS = torch.tensor(
    list(itertools.combinations_with_replacement(BOUNDARY_LENGTHS, 2))
).T
PENALTIES = {"repetition": 1.3, "frequency": 0.1, "presence": 0.2}


def make_inputs(dtype):
    generator = torch.Generator().manual_seed(0)
    history = (
        (VOCAB_SIZE ** torch.rand(len(TOTAL_LENS), MAX_LENGTH, generator=generator) - 2)
        .floor()
        .to(dtype)
    )
    is_placeholder = torch.arange(MAX_LENGTH) % 97 == 0
    logits = torch.randn(len(TOTAL_LENS), VOCAB_SIZE, generator=generator)
    return logits, history.masked_fill(is_placeholder, VOCAB_SIZE)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize("shard", [None, VocabShard(100, VOCAB_SIZE + 100)], ids=["whole", "shard"])
@pytest.mark.compute_sanitizer
def test_adjust_logits_matches_cpu_at_boundary_lengths(shard, is_strided, dtype):
    logits, history = make_inputs(dtype)
    cuda_history = history.cuda().T.contiguous().T if is_strided else history.cuda()
    expected = serveops.adjust_logits(
        logits, history, PROMPT_LENS, TOTAL_LENS, shard=shard, **PENALTIES
    )
    actual = serveops.adjust_logits(
        logits.cuda(), cuda_history, PROMPT_LENS.cuda(), TOTAL_LENS.cuda(), shard=shard, **PENALTIES
    )
    assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("position", [8192, 16_383, 16_384, MAX_LENGTH - 1])
@pytest.mark.compute_sanitizer
def test_apply_penalties_skips_id_whose_low_half_is_in_vocabulary(position):
    history = torch.zeros(1, MAX_LENGTH, dtype=torch.int64, device="cuda")
    history[0, position] = 2**32 + 1
    logits = torch.ones(1, VOCAB_SIZE, device="cuda")
    serveops.apply_penalties_(logits, history, [8192], [MAX_LENGTH], presence=1.0)
    serveops.check()
    assert logits[0, :2].tolist() == [0, 1]
