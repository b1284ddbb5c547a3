"""A whole SGLang engine with SmolLM2, which loads the plugin through its entry point."""

import pytest
import sglang
import torch
import transformers
from huggingface_hub import snapshot_download

import serveops

TOKEN_COUNT = 6
PROMPTS = ["The capital of France is", "Once upon a time, there", "def add(a, b):"]
SETTINGS = {"temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.01}


@pytest.fixture(scope="module")
def model_path():
    patterns = ["*.json", "*.safetensors", "*.txt"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)


@pytest.fixture(scope="module")
def prompts(model_path):
    return transformers.AutoTokenizer.from_pretrained(model_path)(PROMPTS).input_ids


@pytest.fixture(scope="module")
def model(model_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def engine(model_path):
    serveops.load(torch.empty(0))
    engine = sglang.Engine(
        model_path=model_path,
        device="cpu",
        dtype="float32",
        host="127.0.0.1",
        attention_backend="torch_native",
        grammar_backend="none",
        max_total_tokens=1024,
    )
    yield engine
    engine.shutdown()


def generate_outputs(engine, prompts, settings, **options):
    parameters = [{"max_new_tokens": TOKEN_COUNT, "ignore_eos": True, **row} for row in settings]
    return engine.generate(input_ids=prompts, sampling_params=parameters, **options)


def compute_output_logits(model, prompt, tokens):
    return model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]


def test_engine_matches_transformers_for_greedy_requests(engine, model, prompts):
    # The sampled request makes the plugin's kernel choose the greedy tokens too.
    for last_settings in ({"temperature": 0}, SETTINGS):
        outputs = generate_outputs(engine, prompts, [{"temperature": 0}] * 2 + [last_settings])
        for prompt, output in zip(prompts[:2], outputs, strict=False):
            tokens = output["output_ids"]
            assert tokens == compute_output_logits(model, prompt, tokens).argmax(1).tolist()


@pytest.mark.parametrize("settings", [{"temperature": 1.3}, SETTINGS], ids=["no filter", "filters"])
def test_engine_matches_sample_for_seeded_request_alone_and_in_batch(
    engine, model, prompts, settings
):
    seeded_settings = {**settings, "sampling_seed": 11}
    [unbatched_output] = generate_outputs(engine, prompts[:1], [seeded_settings])
    *_, batched_output = generate_outputs(
        engine, prompts[::-1], [{"top_p": 0.5}, {"top_k": 1}, seeded_settings]
    )
    tokens = unbatched_output["output_ids"]
    assert batched_output["output_ids"] == tokens
    logits = compute_output_logits(model, prompts[0], tokens)
    positions = torch.arange(TOKEN_COUNT) + len(prompts[0]) - 1
    seeds = [11] * TOKEN_COUNT
    assert (
        tokens
        == serveops.sample(logits, seeds, positions, filter_order="joint", **settings).tolist()
    )


def test_engine_gives_different_text_for_unseeded_requests(engine, prompts):
    outputs = [
        output
        for _ in range(2)
        for output in generate_outputs(engine, [prompts[1]] * 2, [{"temperature": 3.0}] * 2)
    ]
    assert len({tuple(output["output_ids"]) for output in outputs}) == 4


def test_engine_logprobs_match_transformers(engine, model, prompts):
    options = {"return_logprob": True, "top_logprobs_num": [3, 0]}
    outputs = generate_outputs(engine, prompts[:2], [SETTINGS] * 2, **options)
    for prompt, output, top_count in zip(prompts, outputs, (3, 0), strict=False):
        tokens, metadata = output["output_ids"], output["meta_info"]
        expected = (compute_output_logits(model, prompt, tokens) / 1.3).log_softmax(1)
        actual = [logprob for logprob, _, _ in metadata["output_token_logprobs"]]
        assert actual == pytest.approx(expected[range(TOKEN_COUNT), tokens].tolist(), abs=1e-3)
        if top_count:
            top_ids = [[entry[1] for entry in step] for step in metadata["output_top_logprobs"]]
            assert top_ids == expected.topk(top_count).indices.tolist()


def test_engine_applies_logit_bias_before_sampler(engine, prompts):
    [output] = generate_outputs(engine, prompts[:1], [{**SETTINGS, "logit_bias": {"77": 100.0}}])
    assert output["output_ids"] == [77] * TOKEN_COUNT
