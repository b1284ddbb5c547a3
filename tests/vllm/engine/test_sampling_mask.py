"""`return_sampling_mask`, in an engine whose prefill steps have no drafts and whose others do."""

import math

import pytest
from vllm.v1.worker.gpu.spec_decode import rejection_sampler as upstream

from serveops.integrations.vllm import sampler
from serveops.integrations.vllm.comparison import find_sampler_mismatch
from serveops.integrations.vllm.installation import install_sampler, uninstall_sampler
from tests.vllm.engine.engines import SEEDED_SETTINGS, generate_replies, get_runner, start_engine

PROMPT = {"prompt_token_ids": [7, 8, 9]}


@pytest.fixture(scope="module")
def llm(tiny_model):
    return start_engine(
        tiny_model,
        return_sampling_mask=True,
        logprobs_mode="processed_logprobs",
        max_logprobs=30,
        speculative_config={"model": tiny_model, "num_speculative_tokens": 2},
    )


@pytest.mark.parametrize("uses_chunked_bitmask", [False, True], ids=["ids", "bitmask_in_chunks"])
def test_sampling_mask_has_tokens_with_finite_logprobs(llm, uses_chunked_bitmask, monkeypatch):
    assert type(get_runner(llm).sampler) is sampler.Sampler
    if uses_chunked_bitmask:
        monkeypatch.setattr(sampler, "MAX_COMPACT_SUPPORT", 3)
        monkeypatch.setattr(upstream, "MAX_CHUNK_BYTES", 1)
    # The drafter does not apply `logit_bias`, so some drafts are rejected.
    settings = [{"top_k": 2, "seed": 0}, {**SEEDED_SETTINGS, "logit_bias": {5: 6}}, SEEDED_SETTINGS]
    requests = [
        (PROMPT, {**request_settings, "logprobs": 30, "detokenize": False})
        for request_settings in settings
    ]
    for reply in generate_replies(llm, requests, 5):
        expected = [
            sorted(token for token, score in scores.items() if score.logprob > -math.inf)
            for scores in reply.logprobs
        ]
        assert reply.sampling_mask.token_ids == expected


def test_startup_comparison_checks_masks_against_upstream(llm, monkeypatch):
    runner = get_runner(llm)
    uninstall_sampler(runner)
    assert find_sampler_mismatch(runner) is None
    create_masks = sampler.SamplingMaskTensors
    monkeypatch.setattr(
        sampler,
        "SamplingMaskTensors",
        lambda ids, *other_fields: create_masks(ids + 1, *other_fields),
    )
    assert "different sampling masks" in find_sampler_mismatch(runner)
    install_sampler(runner)
