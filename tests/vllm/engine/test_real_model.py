"""SmolLM2, with the plugin loaded through its entry point, with n-gram drafts and without."""

import math

import pytest
import torch
from vllm.config import ReasoningConfig
from vllm.sampling_params import StructuredOutputsParams

from tests.vllm.engine.engines import (
    NGRAM_DRAFTS,
    SEEDED_SETTINGS,
    OverwriteLogits,
    generate_replies,
    generate_tokens,
    get_runner,
    record_token_counts,
    sample_reference_tokens,
    start_engine,
)

CAPITAL_PROMPT = "The capital of France is"
REPETITIVE_PROMPT = "red green blue" + " red green blue" * 5
STORY_PROMPT = "Once upon a time, in a land very far from here, there lived a"
GREEDY = {"temperature": 0}


@pytest.fixture(scope="module", params=[None, NGRAM_DRAFTS], ids=["plain", "drafts"])
def llm(request):
    engine = start_engine(
        speculative_config=request.param and dict(request.param),
        logits_processors=[OverwriteLogits],
        reasoning_config=ReasoningConfig(
            reasoning_start_str="<issue_start>", reasoning_end_str="<issue_closed>"
        ),
        max_logprobs=200,
        # Prompts are then prefilled in chunks, batched with other requests' decodes.
        max_num_batched_tokens=40,
    )
    assert type(get_runner(engine).sampler).__module__ == "serveops.integrations.vllm.sampler"
    return engine


def encode_text(llm, text):
    return llm.get_tokenizer().encode(text)


def test_engine_matches_transformers_in_greedy_text_and_logprobs(llm, reference_model):
    requests = [(CAPITAL_PROMPT, 1.0), (REPETITIVE_PROMPT, 1.0), (REPETITIVE_PROMPT, 3.0)]
    replies = generate_replies(
        llm,
        [
            (text, {**GREEDY, "logprobs": 2, "repetition_penalty": penalty})
            for text, penalty in requests
        ],
    )
    assert replies[1].token_ids != replies[2].token_ids
    for (text, penalty), reply in zip(requests, replies, strict=True):
        expected = reference_model.generate(
            torch.tensor([encode_text(llm, text)]),
            max_new_tokens=6,
            do_sample=False,
            repetition_penalty=penalty,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert list(reply.token_ids) == expected.sequences[0, -len(expected.logits) :].tolist()
        for token, actual, [row_logits] in zip(
            reply.token_ids, reply.logprobs, expected.logits, strict=True
        ):
            assert set(actual) == {token, *row_logits.topk(2).indices.tolist()}
            for token_id, score in actual.items():
                assert score.logprob == pytest.approx(
                    row_logits.log_softmax(0)[token_id].item(), abs=1e-3
                )
                assert score.rank == (row_logits >= row_logits[token_id]).sum()


def test_seeded_request_matches_sampling_without_engine(llm, reference_model, monkeypatch):
    token_counts = record_token_counts(llm, monkeypatch)
    assert generate_tokens(llm, [(REPETITIVE_PROMPT, SEEDED_SETTINGS)]) == [
        sample_reference_tokens(reference_model, (*encode_text(llm, REPETITIVE_PROMPT),))
    ]
    assert (max(token_counts) > 1) is (get_runner(llm).rejection_sampler is not None), (
        f"some draft must be accepted if and only if drafts are enabled, got {token_counts}"
    )


def test_request_features_apply_without_changing_seeded_request(llm, reference_model):
    [paris_id], [reasoning_end_id] = encode_text(llm, " Paris"), encode_text(llm, "<issue_closed>")
    eos_id = llm.get_tokenizer().eos_token_id
    features = {
        "choice": {"structured_outputs": StructuredOutputsParams(choice=["Rome", "Oslo"])},
        "bias": {"logit_bias": {700: 100}},
        "allowed": {"allowed_token_ids": [800, 801]},
        "bad word": {**GREEDY, "bad_words": ["Paris"]},
        "minimum": {"logit_bias": {eos_id: 100}, "min_tokens": 2},
        "forced": {"extra_args": {"set": ([40_000], math.inf)}, "max_tokens": 1},
        "many logprobs": {**GREEDY, "logprobs": 150, "max_tokens": 1},
        "named logprobs": {**GREEDY, "logprob_token_ids": [9], "max_tokens": 1},
    }
    requests = [(CAPITAL_PROMPT, {"max_tokens": 3, **settings}) for settings in features.values()]
    reasoning_request = ("<issue_start>", {"thinking_token_budget": 1, "max_tokens": 3, **GREEDY})
    seeded_reply, *replies, reasoning_reply = generate_replies(
        llm, [(STORY_PROMPT, SEEDED_SETTINGS), *requests, reasoning_request], max_tokens=4
    )
    assert list(seeded_reply.token_ids) == sample_reference_tokens(
        reference_model, (*encode_text(llm, STORY_PROMPT),), 4
    )

    replies_by_feature = dict(zip(features, replies, strict=True))
    tokens = {name: list(reply.token_ids) for name, reply in replies_by_feature.items()}
    assert "Rome".startswith(replies_by_feature["choice"].text) or "Oslo".startswith(
        replies_by_feature["choice"].text
    )
    assert replies_by_feature["choice"].text
    assert tokens["bias"] == [700] * 3
    assert set(tokens["allowed"]) <= {800, 801}
    assert tokens["many logprobs"] == [paris_id] != tokens["bad word"][:1]
    assert tokens["minimum"].index(eos_id) == 2
    assert tokens["forced"] == [40_000]
    assert len(replies_by_feature["many logprobs"].logprobs[0]) == 150
    assert set(replies_by_feature["named logprobs"].logprobs[0]) == {paris_id, 9}
    assert reasoning_reply.token_ids[1] == reasoning_end_id
