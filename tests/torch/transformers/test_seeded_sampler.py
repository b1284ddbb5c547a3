import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers.generation import utils as generation_utils

import serveops
from serveops.integrations.seeded_sampler import SeededSampler
from tests.support.engines import VOCAB, make_tiny_llama
from tests.support.snippets import read_snippet

SETTINGS = {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "min_p": 0.01}
PROMPTS, SEEDS = [[5, 6, 7, 8, 9], [3], [4, 4, 2]], [11, 2**64 - 1, -3]


@pytest.fixture(scope="module")
def model():
    return make_tiny_llama()


def generate_replies(
    model, prompts, sampler, token_count=12, padded_length=0, earlier_processors=(), **options
):
    padded_length = max(padded_length, *map(len, prompts))
    ids = torch.tensor([[0] * (padded_length - len(prompt)) + prompt for prompt in prompts])
    mask = torch.arange(padded_length) >= torch.tensor(
        [[padded_length - len(prompt)] for prompt in prompts]
    )
    output = model.generate(
        ids,
        attention_mask=mask.long(),
        logits_processor=[*earlier_processors, sampler],
        max_new_tokens=token_count,
        pad_token_id=0,
        **{"do_sample": False} | options,
    )
    return output[:, padded_length:].tolist()


@torch.no_grad()
def sample_reference_tokens(model, prompt, seed, token_count=12, first_step=0):
    ids = list(prompt)
    for step in range(first_step, first_step + token_count):
        logits = model(torch.tensor([ids])).logits[:, -1]
        ids += serveops.sample(logits, [seed], step, filter_order="min_p_last", **SETTINGS).tolist()
    return ids[len(prompt) :]


def test_sampler_matches_reference_for_any_batch_order_and_padding(model):
    expected = [
        sample_reference_tokens(model, *request) for request in zip(PROMPTS, SEEDS, strict=True)
    ]
    assert generate_replies(model, PROMPTS, SeededSampler(SEEDS, **SETTINGS)) == expected
    reversed_sampler = SeededSampler(SEEDS[::-1], **SETTINGS)
    assert (
        generate_replies(model, PROMPTS[::-1], reversed_sampler, padded_length=9) == expected[::-1]
    )
    for seed in (11, np.int64(11), np.array([11]), torch.tensor([11])):
        assert generate_replies(model, PROMPTS[:1], SeededSampler(seed, **SETTINGS)) == expected[:1]
    assert generate_replies(model, PROMPTS[:1], SeededSampler(12, **SETTINGS)) != expected[:1]


def test_sampler_is_unaffected_by_other_row_finishing(model):
    full_replies = generate_replies(model, PROMPTS, SeededSampler(SEEDS, **SETTINGS))
    eos_token_id = next(token for token in full_replies[0][:6] if token not in full_replies[1])
    stopped_replies = generate_replies(
        model, PROMPTS, SeededSampler(SEEDS, **SETTINGS), eos_token_id=eos_token_id
    )
    assert stopped_replies[0] != full_replies[0]
    assert stopped_replies[1] == full_replies[1]


def test_sampler_uses_new_steps_for_each_call(model):
    sampler, step = SeededSampler([7], **SETTINGS), 0
    for prompt, token_count in [([5, 6], 12), ([5, 6], 12), ([3, 4, 9], 1), ([5], 4)]:
        expected = sample_reference_tokens(model, prompt, 7, token_count, first_step=step)
        assert generate_replies(model, [prompt], sampler, token_count) == [expected]
        step += token_count


def test_sampler_uses_new_steps_with_sliding_window(model):
    sampler, ids = SeededSampler([7], **SETTINGS), [5, 6, 7]
    for step in range(8):
        expected = sample_reference_tokens(model, ids[-3:], 7, 1, first_step=step)
        assert generate_replies(model, [ids[-3:]], sampler, 1) == [expected]
        ids += expected


def test_sampler_uses_new_steps_outside_generate():
    sampler, ids, scores = SeededSampler([7]), torch.tensor([[1]]), torch.zeros(1, 1000)
    for step in range(3):
        assert sampler(ids, scores).argmax(1) == serveops.sample(scores, [7], step)


def test_copied_sampler_continues_from_same_step(model):
    sampler = SeededSampler([7], **SETTINGS)
    generate_replies(model, [[5, 6]], sampler, 3)
    copied_sampler = copy.deepcopy(sampler)
    assert generate_replies(model, [[3]], sampler) == generate_replies(model, [[3]], copied_sampler)


def test_sampler_uses_no_steps_for_padding_of_finished_row(model):
    full_replies = generate_replies(model, PROMPTS[:2], SeededSampler(SEEDS[:2], **SETTINGS))
    eos_token_id = next(token for token in full_replies[0][:6] if token not in full_replies[1])
    sampler = SeededSampler(SEEDS[:2], **SETTINGS)
    generate_replies(model, PROMPTS[:2], sampler, eos_token_id=eos_token_id)
    assert generate_replies(model, [[3], [3]], sampler) == [
        sample_reference_tokens(
            model, [3], SEEDS[0], first_step=full_replies[0].index(eos_token_id) + 1
        ),
        sample_reference_tokens(model, [3], SEEDS[1], first_step=12),
    ]


def test_sampler_uses_new_steps_for_stopped_row_without_end_token(model):
    def stop_first_row(input_ids, scores, **_):
        return torch.tensor([True, False])

    sampler = SeededSampler(SEEDS[:2], **SETTINGS)
    [tokens, _] = generate_replies(model, PROMPTS[:2], sampler, stopping_criteria=[stop_first_row])
    assert tokens == sample_reference_tokens(model, PROMPTS[0], SEEDS[0])


@pytest.mark.skipif(
    not hasattr(generation_utils, "DeferredStopCheck"), reason="an older transformers"
)
def test_sampler_reuses_step_discarded_by_deferred_stop_check(model, monkeypatch):
    check_class = generation_utils.DeferredStopCheck
    monkeypatch.setattr(check_class, "is_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch, "Event", mock.Mock())  # The CPU has no events.
    lengths = []

    def stop_after_four_tokens(input_ids, scores, **_):
        lengths.append(input_ids.shape[1])
        return torch.tensor([input_ids.shape[1] >= 6])

    sampler = SeededSampler([7], **SETTINGS)
    [prefix] = generate_replies(
        model, [[5, 6]], sampler, stopping_criteria=[stop_after_four_tokens]
    )
    assert (len(prefix), lengths[-1]) == (4, 7)
    [continuation] = generate_replies(model, [[5, 6, *prefix]], sampler, 8)
    assert prefix + continuation == sample_reference_tokens(model, [5, 6], 7)


def test_sampler_rejects_concurrent_call_and_keeps_first_call_unchanged(model):
    sampler = SeededSampler([7], **SETTINGS)
    has_started, may_continue = threading.Event(), threading.Event()

    def pause_at_second_step(input_ids, scores):
        if input_ids.shape[1] == 3:
            has_started.set()
            assert may_continue.wait(120)
        return scores

    with ThreadPoolExecutor(1) as pool:
        first_call = pool.submit(
            generate_replies, model, [[5, 6]], sampler, earlier_processors=[pause_at_second_step]
        )
        try:
            assert has_started.wait(120)
            with pytest.raises(RuntimeError, match="another generate call"):
                generate_replies(model, [[3]], sampler)
        finally:
            may_continue.set()
        assert first_call.result() == [sample_reference_tokens(model, [5, 6], 7)]
    assert generate_replies(model, [[3]], sampler) == [
        sample_reference_tokens(model, [3], 7, first_step=12)
    ]


def test_sampler_is_usable_while_traceback_of_failed_call_is_alive(model):
    def fail_at_second_step(input_ids, scores):
        assert input_ids.shape[1] == 2
        return scores

    sampler = SeededSampler([7], **SETTINGS)
    with pytest.raises(AssertionError) as exception_info:
        generate_replies(model, [[5, 6]], sampler, earlier_processors=[fail_at_second_step])
    assert generate_replies(model, [[3]], sampler) == [
        sample_reference_tokens(model, [3], 7, first_step=1)
    ]
    assert exception_info.traceback


def test_watermark_before_sampler_biases_tokens(model):
    watermark = transformers.WatermarkingConfig(bias=50.0).construct_processor(VOCAB, "cpu")
    [tokens] = generate_replies(model, [[5, 6]], SeededSampler([7]), earlier_processors=[watermark])
    for previous_token, token in zip([6, *tokens], tokens, strict=False):
        assert watermark(torch.tensor([[previous_token]]), torch.zeros(1, VOCAB))[0, token] == 50


def test_sampler_rejects_later_processor():
    processors = transformers.LogitsProcessorList(
        [SeededSampler([7]), transformers.TopKLogitsWarper(2)]
    )
    with pytest.raises(ValueError, match="TopKLogitsWarper runs after the token is sampled"):
        processors(torch.tensor([[1]]), torch.zeros(1, 8))


def test_sampling_options_of_generate_do_not_change_tokens(model):
    options = {"do_sample": True, "temperature": 0.5, "top_p": 0.3, "renormalize_logits": True}
    tokens = generate_replies(model, [[5, 6]], SeededSampler([7], **SETTINGS), **options)
    assert tokens == [sample_reference_tokens(model, [5, 6], 7)]


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(4, 0.6, 0.5), (2, 0.6, 0.1), (4, 0.9, 0.2), (3, 0.7, 0.5)]
)
def test_sampler_keeps_same_tokens_as_transformers_warpers(top_k, top_p, min_p):
    scores, ids = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log().expand(200, -1), torch.zeros(200, 1)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    sampler = SeededSampler(range(200), top_k=top_k, top_p=top_p, min_p=min_p)
    is_sampled = sampler(ids, scores).isfinite().any(0)
    assert is_sampled.tolist() == warpers(ids, scores)[0].isfinite().tolist()


def test_sampler_disables_setting_of_none(model):
    sampler = SeededSampler([7], **dict.fromkeys(SETTINGS))
    assert generate_replies(model, [[5, 6]], sampler) == generate_replies(
        model, [[5, 6]], SeededSampler([7])
    )


def test_sampler_continuation_matches_one_longer_generate_call(model):
    sampler = SeededSampler([7], **SETTINGS)
    [prefix] = generate_replies(model, [[5, 6]], sampler, 5)
    [continuation] = generate_replies(model, [[5, 6, *prefix]], sampler, 7)
    assert prefix + continuation == sample_reference_tokens(model, [5, 6], 7)


def test_sampler_accepts_fully_masked_finished_row(model):
    full_replies = generate_replies(model, PROMPTS[:2], SeededSampler(SEEDS[:2], **SETTINGS))
    eos_token_id = next(
        token for token in full_replies[0][:6] if token not in full_replies[1] + PROMPTS[0] + [0, 3]
    )

    def apply_grammar(input_ids, scores):
        return scores.masked_fill((input_ids == eos_token_id).any(1, keepdim=True), -torch.inf)

    sampler = SeededSampler(SEEDS[:2], **SETTINGS)
    stopped_replies = generate_replies(
        model, PROMPTS[:2], sampler, earlier_processors=[apply_grammar], eos_token_id=eos_token_id
    )
    length = full_replies[0].index(eos_token_id) + 1
    assert stopped_replies == [full_replies[0][:length] + [0] * (12 - length), full_replies[1]]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_sampler_raises_for_row_without_valid_score(model, value):
    def invalidate_row(input_ids, scores):
        return scores.index_fill(0, torch.tensor([1]), value)

    with pytest.raises(ValueError, match="row 1 has"):
        generate_replies(model, PROMPTS, SeededSampler(SEEDS), earlier_processors=[invalidate_row])


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (SeededSampler([1, 2]), {}, "one seed for each of the 1 rows, got 2"),
        (SeededSampler([1], top_p=[1.5]), {}, "top_p"),
        (SeededSampler([1, 2]), {"num_beams": 2}, "beam search"),
        (
            SeededSampler([1]),
            {"watermarking_config": transformers.WatermarkingConfig()},
            "WatermarkLogitsProcessor runs after.*construct_processor",
        ),
        (
            SeededSampler([1]),
            {"watermarking_config": transformers.SynthIDTextWatermarkingConfig(2, [1, 2])},
            "SynthIDTextWatermarkLogitsProcessor runs after",
        ),
        (SeededSampler([1]), {"prompt_lookup_num_tokens": 2}, "assisted decoding"),
    ],
)
def test_sampler_rejects_unsupported_arguments(model, sampler, options, message):
    with pytest.raises(ValueError, match=message):
        generate_replies(model, PROMPTS[:1], sampler, **options)


def test_documented_sampler_example_gives_seeded_tokens(model):
    namespace = {"model": model, "inputs": {"input_ids": torch.tensor([[5, 6]])}}
    exec(read_snippet("transformers.md", "Seeded sampling", "python"), namespace)
    expected = generate_replies(model, [[5, 6]], SeededSampler(11, temperature=0.8, top_p=0.9), 8)
    assert namespace["tokens"][:, 2:].tolist() == expected
