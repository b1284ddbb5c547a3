"""SERVEOPS_VLLM_LM_HEAD=1 in a whole engine."""

from types import SimpleNamespace

import pytest
import torch
import transformers

import serveops
from serveops.integrations.vllm import lm_head
from tests.vllm.engine.engines import (
    SEEDED_SETTINGS,
    generate_replies,
    generate_tokens,
    get_runner,
    sample_reference_tokens,
    start_engine,
)

PROMPT = {"prompt_token_ids": [7, 8, 9]}


@pytest.fixture(scope="module")
def llm(tiny_model):
    """An engine with int8 LM heads, and `tiny_model` as both the target and the draft model."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SERVEOPS_VLLM_LM_HEAD", "1")
        speculative_config = {"model": tiny_model, "num_speculative_tokens": 1}
        return start_engine(tiny_model, speculative_config=speculative_config)


@pytest.fixture
def lm_head_callers(llm, monkeypatch):
    """Records whether each call of `serveops.lm_head` is for the "target" or the "drafter"."""
    callers, compute_logits = [], serveops.lm_head
    target_layer = get_runner(llm).model.lm_head

    def record_and_compute_logits(hidden, head, k):
        callers.append("target" if head.weight.is_set_to(target_layer.weight) else "drafter")
        return compute_logits(hidden, head, k)

    monkeypatch.setattr(serveops, "lm_head", record_and_compute_logits)
    return callers


def load_reference_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory)


def test_target_and_drafter_use_lm_head_and_text_is_unchanged(llm, tiny_model, lm_head_callers):
    [tokens] = generate_tokens(llm, [(PROMPT, SEEDED_SETTINGS)], 3)
    assert tokens == sample_reference_tokens(load_reference_model(tiny_model), (7, 8, 9), 3)
    assert lm_head_callers[:4] == ["target", "drafter"] * 2


@pytest.mark.parametrize(
    "settings", [{"logit_bias": {3: 50}}, {"logprobs": 1, "detokenize": False}], ids=str
)
def test_step_that_reads_tail_logits_uses_upstream_head(llm, lm_head_callers, settings):
    generate_replies(llm, [(PROMPT, settings)], 1)
    assert lm_head_callers == ["drafter"]


def test_prompt_logprobs_use_upstream_head(llm, lm_head_callers):
    generate_replies(llm, [(PROMPT, {"prompt_logprobs": 1, "detokenize": False})], 1)
    # The only call computes the sampled token's logits.
    assert lm_head_callers.count("target") == 1


def test_step_with_grammar_uses_upstream_head(llm, lm_head_callers):
    runner = get_runner(llm)
    heads = runner.model.logits_processor._apply_head.func.__self__
    sample = heads.wrap_sample(lambda hidden, *_: runner.model.compute_logits(hidden))
    sample(torch.ones(1, 64), None, object())
    assert lm_head_callers == []


def test_step_above_row_limit_uses_upstream_head(llm, lm_head_callers):
    generate_tokens(llm, [(PROMPT, {})] * (lm_head.MAX_ROW_COUNTS["cpu"] + 1), 1)
    assert lm_head_callers == []


UPDATES = {
    "reload_weights": lambda runner, weights: runner.reload_weights(iter(weights.items())),
    "load_weights": lambda runner, weights: runner.model.load_weights(weights.items()),
    "in place": lambda runner, weights: runner.model.lm_head.weight.copy_(
        weights["lm_head.weight"]
    ),
}


@pytest.mark.parametrize("update_name", UPDATES)
def test_step_after_weight_update_uses_new_weight(llm, tiny_model, lm_head_callers, update_name):
    original_model, negated_model = (
        load_reference_model(tiny_model),
        load_reference_model(tiny_model),
    )
    negated_model.lm_head.weight.data.neg_()
    for reference_model in (negated_model, original_model):
        llm.collective_rpc(
            lambda worker, weights: UPDATES[update_name](worker.model_runner, weights),
            args=(reference_model.state_dict(),),
        )
        [tokens] = generate_tokens(llm, [(PROMPT, SEEDED_SETTINGS)], 1)
        assert tokens == sample_reference_tokens(reference_model, (7, 8, 9), 1)
    assert lm_head_callers.count("target") == 2


@pytest.fixture
def unpatched_runner(llm, monkeypatch):
    """The runner without the plugin's head, until the end of the test."""
    runner = get_runner(llm)
    for target in (runner, runner.model, runner.model.logits_processor):
        monkeypatch.setattr(target, "__dict__", dict(vars(target)))
    del runner.sample, runner.model.logits_processor._apply_head
    runner.speculator = None
    return runner


def test_install_lm_head_adds_int8_copy_to_model_memory(unpatched_runner):
    initial_memory_usage = unpatched_runner.model_memory_usage
    lm_head.install_lm_head_or_fall_back(unpatched_runner)
    assert unpatched_runner.model_memory_usage - initial_memory_usage == 256 * 64 + 8 * (256 + 64)


def test_lm_head_keeps_exact_logits_despite_larger_padding_logits(unpatched_runner):
    """The 156 rows past the vocabulary have the largest logits."""
    unpatched_runner.model.logits_processor.org_vocab_size = 100
    weight = unpatched_runner.model.lm_head.weight
    heads = lm_head.QuantizedHeads(unpatched_runner)
    assert heads.add_model(
        "head", unpatched_runner.model, unpatched_runner.model_config, heads.compute_target_logits
    )
    hidden = torch.linalg.lstsq(weight, (torch.arange(256)[:, None] >= 100) * 100.0).solution.T
    logits = heads.call_with_heads(heads.compute_target_logits, hidden)
    torch.testing.assert_close(logits.topk(64).values, (hidden @ weight[:100].T).topk(64).values)


@pytest.mark.parametrize("cause", ["LoRA", "SimpleNamespace", "bias", "project", "differ"])
def test_unsupported_head_falls_back_with_one_warning(
    unpatched_runner, cause, monkeypatch, get_warnings
):
    model = unpatched_runner.model
    layer, processor = model.lm_head, model.logits_processor
    if cause == "LoRA":
        unpatched_runner.lora_config = object()
    elif cause == "SimpleNamespace":
        monkeypatch.setattr(layer, "quant_method", SimpleNamespace(apply=layer.quant_method.apply))
    elif cause == "bias":
        model.compute_logits = lambda hidden: processor(layer, hidden, torch.zeros(256))
    elif cause == "project":
        model.compute_logits = lambda hidden: hidden @ layer.weight.T
    else:
        model.compute_logits = lambda hidden: -processor(layer, hidden)
    lm_head.install_lm_head_or_fall_back(unpatched_runner)
    [warning] = get_warnings()
    assert warning.startswith("serveops falls back to vllm's LM head: ")
    assert cause in warning
    assert "sample" not in vars(unpatched_runner)
    assert "_apply_head" not in vars(processor)
