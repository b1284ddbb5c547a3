"""`lm_head` on a real model's hidden states. This session is the one that downloads models."""

import torch

import serveops
from serveops.bench import model_head, model_logits
from serveops.builder.torch_libraries import get_best_device
from serveops.testing.cases.quantized_head import compare_logits


def test_lm_head_is_closer_to_exact_than_bfloat16_on_real_hidden_states():
    inputs = model_logits.compute_head_inputs(model_head.get_head_path())
    hidden, weight = (tensor.bfloat16() for tensor in inputs)
    head = serveops.quantize_lm_head(weight.to(get_best_device()))
    logits = serveops.lm_head(hidden.to(get_best_device()), head).cpu()

    exact_logits = hidden.double() @ weight.double().T
    arguments = {"hidden": hidden.float().numpy(), "weight": weight.float().numpy(), "k": 64}
    compare_logits(arguments, 0, logits.numpy(), exact_logits.numpy())
    assert torch.equal(logits.argmax(1), exact_logits.argmax(1))

    def compute_total_variation(values):
        return (values.double().softmax(1) - exact_logits.softmax(1)).abs().sum(1).mean() / 2

    assert compute_total_variation(logits) < compute_total_variation(exact_logits.bfloat16()) / 10
    # Few estimates have an error under 2e-5, so the sum counts the recomputed logits.
    assert ((logits - exact_logits).abs() < 2e-5).sum(1).median() < 1000
