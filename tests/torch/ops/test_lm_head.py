"""Inputs that the shared cases cannot express: bfloat16, other batches, and weights that change."""

import pytest
import torch

import serveops
from serveops.testing.cases.quantized_head import compare_logits, make_aligned_error_inputs
from tests.support import modes


def assert_top_k_is_exact(logits, hidden, weight, k):
    exact_logits = hidden.double() @ weight.double().T
    arrays = {"hidden": hidden.float().cpu().numpy(), "weight": weight.float().cpu().numpy()}
    compare_logits({**arrays, "k": k}, 0, logits.cpu().numpy(), exact_logits.cpu().numpy())


def make_inputs(device, batch_size=3, vocab_size=2000, hidden_size=72):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(row_count, hidden_size, generator=generator).to(device.device)
        for row_count in (batch_size, vocab_size)
    ]


@pytest.mark.compute_sanitizer
@pytest.mark.parametrize("k", [1, 200])
def test_lm_head_row_is_independent_of_batch_and_weight_layout(k, device):
    hidden, weight = (tensor.bfloat16() for tensor in make_inputs(device, 70, 9001, 328))
    head = serveops.quantize_lm_head(weight)
    logits = serveops.lm_head(hidden, head, k)
    assert_top_k_is_exact(logits, hidden, weight, k)
    for batch_size in (1, 2, 11, 30):
        assert torch.equal(serveops.lm_head(hidden[-batch_size:], head, k), logits[-batch_size:])
    transposed_head = serveops.quantize_lm_head(weight.T.contiguous().T)
    assert torch.equal(serveops.lm_head(hidden, transposed_head, k), logits)


def test_lm_head_on_shards_gives_top_k_of_whole_vocabulary(device):
    hidden, weight = make_inputs(device)
    heads = map(serveops.quantize_lm_head, weight.split(700))
    logits = torch.cat([serveops.lm_head(hidden, head, 16) for head in heads], 1)
    assert_top_k_is_exact(logits, hidden, weight, 16)


def test_quantize_lm_head_adds_under_one_percent_to_int8_copy():
    head = serveops.quantize_lm_head(torch.empty(151_936, 1024, device="meta"))
    tensors = (head.codes, head.token_stats, head.column_stats)
    assert sum(tensor.nbytes for tensor in tensors) < 1.01 * head.weight.numel()


def step_optimizer(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=1e-3).step()


UPDATES = {
    "optimizer": step_optimizer,
    "one row": lambda weight: weight.detach()[5].neg_(),
    "new storage": lambda weight: setattr(weight, "data", -weight.data),
}


@pytest.mark.parametrize("update", UPDATES)
def test_lm_head_rejects_updated_weight_until_refresh(update, device):
    hidden, weight = make_inputs(device)
    weight = torch.nn.Parameter(weight)
    head = serveops.quantize_lm_head(weight)
    address = head.codes.data_ptr()
    UPDATES[update](weight)
    with pytest.raises(ValueError, match=r"updated in place .* call head.refresh\(\)"):
        serveops.lm_head(hidden, head)
    head.refresh()
    assert head.codes.data_ptr() == address
    assert_top_k_is_exact(serveops.lm_head(hidden, head).detach(), hidden, weight.detach(), 64)


@pytest.mark.filterwarnings("ignore:serveops found an invalid input")
@pytest.mark.parametrize("is_inference", [False, True])
def test_lm_head_reports_update_that_torch_does_not_record(is_inference, device):
    with torch.inference_mode(is_inference):
        hidden, weight = make_inputs(device)
        head = serveops.quantize_lm_head(weight)
        weight.data.neg_()
    assert not head.is_stale
    with pytest.raises(ValueError, match="outside the int8 copy's error bound"):
        serveops.lm_head(hidden, head), serveops.check()
    head.refresh()
    assert_top_k_is_exact(serveops.lm_head(hidden, head), hidden, weight, 64)


def test_compiled_lm_head_accepts_existing_head(device):
    hidden, weight = make_inputs(device)
    arguments = {"hidden": hidden, "head": serveops.quantize_lm_head(weight)}
    assert torch.equal(
        modes.call_compiled(serveops.lm_head, arguments), serveops.lm_head(**arguments)
    )


def test_lm_head_rejects_plain_weight_and_head_of_other_framework(device):
    hidden, weight = make_inputs(device)
    with pytest.raises(TypeError, match="head must come from quantize_lm_head, got Tensor"):
        serveops.lm_head(hidden, weight)
    with pytest.raises(ValueError, match="the framework and the device of head"):
        serveops.lm_head(hidden, serveops.quantize_lm_head(weight.cpu().numpy()))


def test_lm_head_rejects_weight_of_other_shape(device):
    hidden, weight = make_inputs(device)
    head = serveops.quantize_lm_head(weight[:100])
    with pytest.raises(ValueError, match=r"codes must have shape \[2000, 128\]"):
        torch.ops.serveops.lm_head(
            hidden, weight, head.codes, head.token_stats, head.column_stats, 1
        )


@pytest.mark.filterwarnings("ignore:serveops found an invalid input")
def test_aligned_error_case_detects_bound_that_is_five_percent_too_small(device):
    hidden, weight = map(device.to_tensor, make_aligned_error_inputs(64).values())
    head = serveops.quantize_lm_head(weight)
    head.token_stats[:, 1] *= 0.95
    with pytest.raises(ValueError, match="outside the int8 copy's error bound"):
        serveops.lm_head(hidden, head, 1), serveops.check()
