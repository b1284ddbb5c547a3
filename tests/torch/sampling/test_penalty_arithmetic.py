"""The penalties against transformers and plain torch, and the limits on their in-place write."""

import pytest
import torch
import transformers

import serveops
from serveops.bench.baselines import torch_sampling
from tests.support.sampling_logits import make_row


def test_apply_penalties_matches_transformers_repetition_penalty(device):
    logits, history = make_row("normal", 4 * 9000).view(4, -1), torch.randint(9000, (4, 500))
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.25)(history, logits.clone())
    logits = logits.to(device.device)
    serveops.apply_penalties_(logits, history, [0, 9, 499, 500], [500] * 4, repetition=1.25)
    assert torch.equal(logits.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_adjust_logits_penalises_every_16_bit_logit_in_float32(dtype, device):
    logits = torch.arange(2**16).to(torch.int16).view(dtype).repeat(2, 1)
    history = (torch.arange(2**16).repeat(2, 1), torch.tensor([0, 2**16]), torch.full((2,), 2**16))
    settings = {"repetition": 1.5, "frequency": 0.3, "presence": 0.125}
    expected = torch_sampling.apply_penalties_(logits.float(), *history, **settings)
    actual = serveops.adjust_logits(logits.to(device.device), *history, **settings)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_apply_penalties_skips_minus_one_in_history(device):
    logits = torch.ones(2, 4, device=device.device)
    serveops.apply_penalties_(logits, [[-1, -1], [-1, 1]], [1, 1], [2, 2], repetition=2, presence=1)
    assert logits.tolist() == [[1, 1, 1, 1], [1, -0.5, 1, 1]]


def test_apply_penalties_on_cpu_writes_nothing_if_any_row_is_invalid():
    logits = torch.ones(2, 4, device="cpu")
    with pytest.raises(ValueError, match="row 1: "):
        serveops.apply_penalties_(logits, [[0], [3]], [0, 0], [1, 2], presence=1)
    assert (logits == 1).all()


def test_apply_penalties_rejects_expanded_logits(device):
    logits = torch.ones(1, 4, device=device.device).expand(2, 4)
    with pytest.raises(ValueError, match="logits must not be an expanded"):
        serveops.apply_penalties_(logits, [[0], [1]], [0, 0], [1, 1])
