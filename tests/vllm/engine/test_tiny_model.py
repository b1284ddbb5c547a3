"""Compares the samplers within one engine, and tests the engine options that keep vLLM's."""

import math

import pytest
from vllm import envs

from serveops.integrations import vllm_bench
from tests.vllm.engine.engines import (
    NGRAM_DRAFTS,
    RELEASE_ONLY,
    SEEDED_SETTINGS,
    OverwriteLogits,
    generate_replies,
    generate_tokens,
    get_runner,
    start_engine,
)

PROMPT = {"prompt_token_ids": [7, 8, 9, 7, 8]}


@pytest.fixture(
    scope="module",
    params=[None, pytest.param(NGRAM_DRAFTS, marks=RELEASE_ONLY)],
    ids=["plain", "drafts"],
)
def llm(request, tiny_model):
    return start_engine(
        tiny_model,
        speculative_config=request.param and dict(request.param),
        logits_processors=[OverwriteLogits],
        worker_extension_cls=vllm_bench.WORKER_EXTENSION,
        max_logprobs=-1,
    )


@pytest.mark.parametrize(
    ("logprobs_mode", "last_request"),
    [
        ("raw_logprobs", {}),
        ("raw_logits", {}),
        ("processed_logprobs", {}),
        ("processed_logprobs", {"logprobs": -1}),
        ("processed_logprobs", {"logprobs": None, "logprob_token_ids": [3, 9]}),
        ("processed_logits", {}),
    ],
)
def test_logprobs_match_upstream_sampler(llm, logprobs_mode, last_request, monkeypatch):
    """The bias forces the token, so that both samplers get the same logits."""
    monkeypatch.setattr(get_runner(llm).sampler, "logprobs_mode", logprobs_mode)
    common_settings = {
        "logit_bias": {9: 30},
        "frequency_penalty": 0.5,
        "logprobs": 4,
        "detokenize": False,
    }
    settings = [
        {"temperature": 0},
        {"temperature": 1.3, "top_k": 3},
        {**SEEDED_SETTINGS, **last_request},
    ]
    replies = {}
    for name in ("vllm", "serveops"):
        llm.collective_rpc("select_sampler", args=(name,))
        replies[name] = generate_replies(
            llm, [(PROMPT, common_settings | overrides) for overrides in settings], 3
        )

    def summarize_finite_scores(scores):
        finite_scores = {
            token: score for token, score in scores.items() if score.logprob > -math.inf
        }
        return {
            token: (pytest.approx(score.logprob, abs=1e-4), score.rank)
            for token, score in finite_scores.items()
        }

    for upstream_reply, reply in zip(replies["vllm"], replies["serveops"], strict=True):
        assert list(upstream_reply.token_ids) == list(reply.token_ids) == [9] * 3
        for expected, actual in zip(upstream_reply.logprobs, reply.logprobs, strict=True):
            assert (
                summarize_finite_scores(actual).keys() == summarize_finite_scores(expected).keys()
            )
            for token, logprob_and_rank in summarize_finite_scores(expected).items():
                assert (actual[token].logprob, actual[token].rank) == logprob_and_rank


@pytest.mark.parametrize("logprobs_mode", ["raw_logprobs", "processed_logprobs"])
def test_sampler_logprobs_ignore_other_requests_in_batch_invariant_mode(
    llm, logprobs_mode, monkeypatch
):
    """The last request's parameters would otherwise select the kernel for the whole batch."""
    llm.collective_rpc("select_sampler", args=("serveops",))
    monkeypatch.setattr(get_runner(llm).sampler, "logprobs_mode", logprobs_mode)
    monkeypatch.setattr(envs, "VLLM_BATCH_INVARIANT", True)
    common_settings = {**SEEDED_SETTINGS, "logprobs": 3, "detokenize": False}
    requests = [({"prompt_token_ids": [token]}, common_settings) for token in range(8)]
    results = [
        [
            reply.logprobs
            for reply in generate_replies(llm, [*requests, (PROMPT, last_settings)], 1)[:-1]
        ]
        for last_settings in (
            {},
            {"logprob_token_ids": [3], "detokenize": False},
            {"logit_bias": {1: 1}},
        )
    ]
    assert results[0] == results[1] == results[2]


def test_sampler_gives_valid_ids_for_row_with_nan(llm, monkeypatch):
    monkeypatch.setattr(get_runner(llm).sampler, "logprobs_mode", "processed_logprobs")
    settings = {"extra_args": {"set": ([4], math.nan)}, "logprobs": 2, "detokenize": False}
    all_nan_settings = {"extra_args": {"set": (range(256), math.nan)}}
    requests = [
        (PROMPT, request_settings)
        for request_settings in (settings, {"temperature": 0}, all_nan_settings)
    ]
    one_nan_reply, greedy_reply, all_nan_reply = generate_replies(llm, requests, 3)
    assert list(all_nan_reply.token_ids) == [0] * 3
    assert one_nan_reply.token_ids == greedy_reply.token_ids
    assert min(token for scores in one_nan_reply.logprobs for token in scores) >= 0


@RELEASE_ONLY
def test_engine_gives_same_long_seeded_text_with_and_without_drafts(tiny_model):
    restricted_settings = {
        "allowed_token_ids": [7, 8, 9],
        "temperature": 2,
        "presence_penalty": 0.5,
    }
    requests = [(PROMPT, {**restricted_settings, "seed": seed}) for seed in range(3)]
    undrafted_tokens = generate_tokens(start_engine(tiny_model), requests, 12)
    assert len(set(map(tuple, undrafted_tokens))) == 3
    assert (
        generate_tokens(
            start_engine(tiny_model, speculative_config=dict(NGRAM_DRAFTS)), requests, 12
        )
        == undrafted_tokens
    )


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("use_fp64_gumbel", {"use_fp64_gumbel": True}),
        ("enable_trace_replay", {"enable_trace_replay": True}),
        ("GPUWatermarkSampler", {"watermark_config": {"key": 1}}),
        (
            "rejection_sample_method=block",
            {"speculative_config": {**NGRAM_DRAFTS, "rejection_sample_method": "block"}},
        ),
        ("draft_sample_method=probabilistic", {}),
    ],
)
def test_unsupported_engine_option_keeps_upstream_sampler(tiny_model, feature, options):
    speculative_config = {
        "model": tiny_model,
        "num_speculative_tokens": 2,
        "draft_sample_method": "probabilistic",
    }
    llm = start_engine(
        tiny_model,
        worker_extension_cls=vllm_bench.WORKER_EXTENSION,
        **options or {"speculative_config": speculative_config},
    )
    assert type(get_runner(llm).sampler).__module__.startswith("vllm.")
    assert (
        llm.collective_rpc("describe_sampling")[0]["fallback_cause"]
        == f"{feature} is not supported"
    )
    assert generate_tokens(llm, [(PROMPT, {"allowed_token_ids": [9]})], 1) == [[9]]
