"""The example engine on tiny models with random weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from examples.engine import Engine, Limits, Request
from examples.paged_model import PagedModel, PagedVisionModel
from serveops import Finish
from serveops.bench.baselines import torch_step
from serveops.testing.devices import TorchDevice
from tests.support import vision_models
from tests.support.engines import (
    MAX_LEN,
    VOCAB,
    get_results,
    make_tiny_engine,
    make_tiny_llama,
    make_varied_requests,
)

REQUESTS = make_varied_requests(14)
PROMPT = [5, 9, 3, 3, 8]


@pytest.fixture(scope="module")
def unbatched_replies():
    return make_tiny_engine(slot_count=1).run_requests(REQUESTS)


@pytest.mark.parametrize(
    "limits",
    [
        {"slot_count": 14, "block_count": 300},
        {"slot_count": 3, "chunk_size": 1},
        {"slot_count": 5, "chunk_size": 7, "draft_count": 3},
        {"slot_count": 4, "chunk_size": 2, "draft_count": 5, "block_count": 16},
        {"slot_count": 4, "draft_count": 1, "block_count": 150, "block_size": 1},
        {"slot_count": 5, "chunk_size": 7, "draft_count": 3, "draft_vocab_size": VOCAB},
        {"slot_count": 3, "chunk_size": 1, "draft_count": 1, "draft_vocab_size": VOCAB + 9},
        {"slot_count": 4, "draft_count": 2, "draft_vocab_size": 3},
    ],
    ids=str,
)
def test_engine_output_is_independent_of_drafts_chunks_and_batch(limits, unbatched_replies):
    engine = make_tiny_engine(**limits)
    replies = engine.run_requests(REQUESTS[::-1])[::-1]
    assert get_results(replies) == get_results(unbatched_replies)
    assert {reply.finish for reply in replies} == {Finish.STOP, Finish.LENGTH}
    for actual_reply, expected_reply in zip(replies, unbatched_replies, strict=True):
        assert actual_reply.logprobs == [
            pytest.approx(token_logprobs, abs=1e-4) for token_logprobs in expected_reply.logprobs
        ]
    assert sorted(engine.free_blocks) == list(range(engine.model.block_count))


def test_ngram_drafts_reduce_step_count_for_repeated_token():
    def count_steps(draft_count):
        engine, step_count = make_tiny_engine(slot_count=1, draft_count=draft_count), 0
        reply = engine.submit_request(Request(PROMPT, 40, logit_bias={1: 99.0}))
        while not reply.finish:
            engine.run_step()
            step_count += 1
        assert reply.tokens == [1] * 40
        return step_count

    assert count_steps(3) < 16 < 40 <= count_steps(0)


@pytest.mark.parametrize("chunk_size", [2, 64])
def test_engine_accepts_every_sampled_draft_when_models_are_equal(chunk_size):
    engine = make_tiny_engine(
        slot_count=1, chunk_size=chunk_size, draft_count=3, draft_vocab_size=VOCAB
    )
    reply = engine.submit_request(
        Request([*PROMPT, 4], 39, seed=3, temperature=1.5, repetition=1.2)
    )
    lengths = set()
    while not reply.finish:
        engine.run_step()
        lengths.add(len(reply.tokens))
    assert lengths == {0, *range(1, 39, 4), 39}


@pytest.mark.parametrize(
    "draft_settings", [{}, {"draft_count": 3, "draft_vocab_size": VOCAB}], ids=str
)
def test_engine_stops_at_first_stop_sequence_in_output(draft_settings):
    request = Request(PROMPT, 20, temperature=2.0)
    (full_reply,) = make_tiny_engine().run_requests([request])
    sequences = [
        [PROMPT[-1], full_reply.tokens[0]],
        full_reply.tokens[4:7],
        full_reply.tokens[8:10],
    ]
    (reply,) = make_tiny_engine(**draft_settings).run_requests(
        [replace(request, stop_sequences=sequences)]
    )
    assert (reply.tokens, reply.finish) == (full_reply.tokens[:7], Finish.STOP)


def test_engine_rejects_draft_model_with_other_block_size():
    model, draft_model = (PagedModel(make_tiny_llama(), 12, size) for size in (4, 8))
    with pytest.raises(ValueError, match="same block_count and block_size"):
        Engine(model, Limits(), draft_model=draft_model)


def generate_with_transformers(**options):
    output = make_tiny_llama().generate(
        torch.tensor([PROMPT]), max_new_tokens=24, do_sample=False, pad_token_id=47, **options
    )
    return output[0, len(PROMPT) :].tolist()


def test_engine_matches_transformers_for_each_setting():
    default_tokens = generate_with_transformers()
    stop_options = {"eos_token_id": default_tokens[2]}
    settings = [
        ({"repetition": 3.0}, {"repetition_penalty": 3.0}),
        ({"logit_bias": {11: 2.5}}, {"sequence_bias": [[[11], 2.5]]}),
        ({"bad_words": [default_tokens[3:5]]}, {"bad_words_ids": [default_tokens[3:5]]}),
        ({"stop_ids": default_tokens[2:3]}, stop_options),
        ({"stop_ids": default_tokens[2:3], "min_tokens": 3}, {**stop_options, "min_new_tokens": 3}),
    ]
    replies = make_tiny_engine(draft_count=2).run_requests(
        Request(PROMPT, 24, **request_settings) for request_settings, _ in settings
    )
    for reply, (_, options) in zip(replies, settings, strict=True):
        assert default_tokens != reply.tokens == generate_with_transformers(**options)


def test_engine_reports_raw_log_probabilities():
    request = Request(PROMPT, 12, temperature=2.0, repetition=1.5, logprobs=3)
    (reply,) = make_tiny_engine(draft_count=2, chunk_size=2).run_requests([request])
    logits = make_tiny_llama()(torch.tensor([PROMPT + reply.tokens])).logits[
        0, len(PROMPT) - 1 : -1
    ]
    for token, logprobs, row in zip(
        reply.tokens, reply.logprobs, logits.log_softmax(1), strict=True
    ):
        expected = {index: row[index].item() for index in [token, *row.topk(3).indices.tolist()]}
        assert logprobs == pytest.approx(expected, abs=1e-4)


def test_torch_baseline_matches_serveops_for_greedy_requests():
    greedy_requests = [replace(request, temperature=0) for request in REQUESTS]
    greedy_requests += [replace(request, temperature=2, top_k=1) for request in REQUESTS[:2]]
    baseline_engine = Engine(
        PagedModel(make_tiny_llama(), 12), Limits(4, MAX_LEN, chunk_size=9), torch_step
    )
    assert get_results(baseline_engine.run_requests(greedy_requests)) == get_results(
        make_tiny_engine().run_requests(greedy_requests)
    )


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request([]), "at least one token"),
        (Request(PROMPT, 36), r"max_tokens must be in \[0, 40\], got 41"),
        (Request(PROMPT, stop_ids=range(9)), r"stop_ids\) must be in \[0, 8\]"),
        (Request(PROMPT, stop_sequences=[[1]] * 5), r"stop_sequences\) must be in \[0, 4\]"),
        (Request(PROMPT, stop_sequences=[[1] * 9]), r"stop_sequences must be in \[0, 8\]"),
        (Request(PROMPT, logprobs=6), r"logprobs must be in \[0, 5\]"),
        (Request(PROMPT, top_p=1.5), "top_p"),
        (Request(PROMPT, logprobs=-1), r"logprobs must be in \[0, 5\]"),
        (Request(PROMPT, frequency=np.nan), "finite"),
        (Request(PROMPT, presence=1e40), "finite"),
        (Request(PROMPT, repetition=1e-60), "repetition positive"),
        (Request(PROMPT, media={"pixel_values": torch.ones(1)}), "text-only"),
        (Request([48]), "vocabulary"),
        (Request(PROMPT, logit_bias={48: 1.0}), "vocabulary"),
    ],
)
def test_submit_request_rejects_invalid_request(request_, message):
    with pytest.raises(ValueError, match=message):
        make_tiny_engine(block_count=10).submit_request(request_)


def test_engine_accepts_numpy_and_json_settings():
    canonical_request = Request(PROMPT, seed=-5, temperature=1.0, logit_bias={5: 2.0})
    converted_request = replace(canonical_request, seed=np.int64(-5), logit_bias={"5": 2.0})
    canonical_result, converted_result = get_results(
        make_tiny_engine().run_requests([canonical_request, converted_request])
    )
    assert canonical_result == converted_result


@pytest.mark.parametrize("chunk_size", [5, 64])
def test_engine_matches_transformers_when_chunks_split_images_and_video(chunk_size):
    model = vision_models.make_tiny_model("qwen2_5_vl", TorchDevice("cpu"))
    inputs = vision_models.add_pixel_values(model, vision_models.make_random_batch(model, seed=1))
    assert {"pixel_values", "pixel_values_videos"} <= set(inputs)
    output = model.generate(
        **inputs,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch.stack(output.logits, 1).log_softmax(2).max(2)

    requests = [
        Request(prompt, 8, logprobs=0, media=media) for prompt, media in split_prompts(inputs)
    ]
    max_len = output.sequences.shape[1]
    paged_model = PagedVisionModel(model, block_count=max_len, slot_count=2, max_len=max_len)
    replies = Engine(paged_model, Limits(2, max_len, chunk_size, draft_count=2)).run_requests(
        requests
    )
    assert [reply.tokens for reply in replies] == expected.indices.tolist()
    logprobs = [
        [max(token_logprobs.values()) for token_logprobs in reply.logprobs] for reply in replies
    ]
    torch.testing.assert_close(torch.tensor(logprobs), expected.values, atol=1e-3, rtol=0)


def split_prompts(inputs):
    """Yields the ids of each prompt of a batch, with its pixels and grids."""
    kinds = {
        vision_models.IMAGE: ("image_grid_thw", "pixel_values"),
        vision_models.VIDEO: ("video_grid_thw", "pixel_values_videos"),
    }
    remaining_inputs = dict(inputs)
    for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True):
        prompt, media = ids[mask.bool()], {}
        for token, (grid_key, pixel_key) in kinds.items():
            patch_count = 4 * int((prompt == token).sum())
            item_count = int((remaining_inputs[grid_key].prod(1).cumsum(0) <= patch_count).sum())
            row_counts = {grid_key: item_count, pixel_key: patch_count}
            if token == vision_models.VIDEO:
                row_counts["second_per_grid_ts"] = item_count
            for name, row_count in row_counts.items() if item_count else ():
                media[name], remaining_inputs[name] = (
                    remaining_inputs[name][:row_count],
                    remaining_inputs[name][row_count:],
                )
        yield prompt.tolist(), media
