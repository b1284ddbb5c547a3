"""Seeded random calls, valid and invalid, against the reference."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serveops import MRopeConfig, VocabShard
from serveops.reference.filters import FILTER_ORDERS
from serveops.testing.case import Case, make_case_factory, make_cu_seqlens
from serveops.testing.cases import SUITES
from serveops.testing.layouts import LAYOUTS
from serveops.testing.prompts import encode_prompt, format_image, format_video
from serveops.testing.verify import verify_case
from tests.ascend.edge_cases import ELEMENT_TYPES, make_random_bits, make_values_near

seeded_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
generators = st.integers(0, 2**32).map(np.random.default_rng)
layouts = st.sampled_from(
    [layout for layout in LAYOUTS if layout.name in ("canonical", "unaligned", "wider_rows")]
)
inner_shapes = st.sampled_from([(), (), (1,), (3,), (0,), (130,)])
shard_bounds = st.integers(0, 62).flatmap(
    lambda bits: st.integers(2**bits - 1, 2 ** (bits + 1) - 2)
)


@seeded_settings
@given(st.lists(shard_bounds, min_size=4, max_size=4), st.booleans(), st.floats(0, 1))
def test_masked_input_matches_reference_for_random_shards(
    each_npu, boundaries, is_added_first, padding_fraction
):
    first_start, first_end, second_start, second_end = sorted(boundaries)
    org_range, added_range = (
        ((second_start, second_end), (first_start, first_end))
        if is_added_first
        else ((first_start, first_end), (second_start, second_end))
    )
    shard = VocabShard(
        *org_range, int(padding_fraction * (second_start - first_end)) // 2, *added_range
    )
    case = make_case_factory("get_masked_input_and_mask")(
        "random", input=make_values_near(boundaries), **shard._asdict()
    )
    verify_case(case, each_npu)


@seeded_settings
@given(generators, st.sampled_from(ELEMENT_TYPES), inner_shapes, layouts)
def test_batch_gather_matches_reference_for_random_indices(
    each_npu, generator, dtype, inner_shape, layout
):
    batch_size, row_length, index_count = (
        int(2 ** generator.uniform(0, max_exponent)) for max_exponent in (3, 9, 9)
    )
    indices = generator.integers(
        -1, row_length + (generator.random() < 0.2), (batch_size, index_count)
    )
    x = make_random_bits(batch_size, row_length, *inner_shape, dtype=dtype)
    verify_case(make_case_factory("batch_gather")("random", x=x, indices=indices), each_npu, layout)


@seeded_settings
@given(generators, st.sampled_from(ELEMENT_TYPES), inner_shapes, layouts)
def test_padding_ops_match_reference_for_random_lengths(
    each_npu, generator, dtype, inner_shape, layout
):
    batch_size, width = (int(2 ** generator.uniform(0, 6.5)) for _ in range(2))
    range_excess = int(generator.random() < 0.3)
    lengths = generator.integers(-range_excess, width + 1 + range_excess, batch_size)
    token_count = int(max(0, lengths.sum() + generator.integers(-5 * range_excess, 20)))
    common_arguments = {
        "padding_side": str(generator.choice(["left", "right"])),
        "fill": int(generator.integers(3)),
    }
    remove_case = make_case_factory("remove_padding", **common_arguments)(
        "random",
        x=make_random_bits(batch_size, width, *inner_shape, dtype=dtype),
        seq_lens=lengths,
        row_map=generator.integers(-range_excess, batch_size + range_excess, batch_size),
        capacity=token_count,
    )
    packed_arguments = {
        "values": make_random_bits(token_count, *inner_shape, dtype=dtype),
        "cu_seqlens": make_cu_seqlens(lengths),
    }
    restore_case = make_case_factory("restore_padding", **common_arguments)(
        "random", **packed_arguments, max_len=width
    )
    for case in (
        remove_case,
        restore_case,
        make_case_factory("gather_last_token")("random", **packed_arguments),
    ):
        verify_case(case, each_npu, layout)


@seeded_settings
@given(generators, st.booleans(), st.sampled_from(["float32", "float64"]))
def test_mrope_positions_matches_reference_for_random_prompts(
    each_npu, generator, split_video_frames, precision
):
    config = MRopeConfig(
        tokens_per_second=generator.uniform(0, 30),
        split_video_frames=split_video_frames,
        time_precision=precision,
    )
    prompts, grids = [], {"image": [], "video": []}
    for _ in range(generator.integers(1, 5)):
        prompts.append("T" * generator.integers(600))
        for kind in generator.choice(["image", "video"], generator.integers(4)):
            grid = [int(generator.integers(1, 6)), *(2 * generator.integers(1, 20, 2)).tolist()]
            grids[kind].append(grid)
            prompts[-1] += format_image(grid) if kind == "image" else format_video(grid, config)
    ids = encode_prompt("".join(prompts) + "T")
    if generator.random() < 0.3:
        ids[generator.integers(len(ids))] = generator.choice([7, config.image_token_id])
    case = make_case_factory("mrope_positions")(
        "random",
        input_ids=ids,
        config=config,
        image_grid_thw=grids["image"],
        video_grid_thw=grids["video"],
        second_per_grid_ts=generator.uniform(0, 3, len(grids["video"])).astype(np.float32),
        cu_seqlens=make_cu_seqlens(np.array([len(prompt) for prompt in prompts])),
    )
    verify_case(case, each_npu)


@pytest.mark.parametrize(
    "op",
    [
        *("sample", "top_logprobs", "sampling_mask", "apply_penalties_", "adjust_logits"),
        *("pack_step", "append_tokens_", "ngram_draft_"),
    ],
)
def test_step_op_matches_reference_for_random_arguments(each_npu, op):
    generator = Random(str(each_npu.device))
    for _ in range(100):
        verify_case(Case(op, "random", SUITES[op].generate_arguments(generator)), each_npu)


@settings(seeded_settings, max_examples=25)
@given(generators)
def test_sampling_ops_match_reference_for_random_long_rows(npu, generator):
    vocab_size = int(2 ** generator.uniform(12, 16))
    logits = generator.normal(0, 2 ** generator.uniform(-3, 3), (2, vocab_size))
    logits[generator.random((2, vocab_size)) < generator.choice([0, 0.5, 0.999])] = -np.inf
    logits[1] = np.sort(logits[1].round(generator.integers(3)))[:: generator.choice([1, -1])]
    common_arguments = {
        "logits": logits.astype(generator.choice(["float16", "float32"])),
        "temperature": 2 ** generator.uniform(-2, 2, 2),
        "top_k": np.int64(2 ** generator.uniform(0, 18, 2)),
        "top_p": generator.uniform(0, 1.5, 2).clip(max=1),
        "min_p": generator.random(2) ** 30 * generator.integers(2, size=2),
        "filter_order": str(generator.choice(FILTER_ORDERS)),
    }
    common_arguments["top_k"] *= generator.integers(2, size=2)
    verify_case(
        make_case_factory("sampling_mask")("random", **common_arguments, max_ids=vocab_size % 999),
        npu,
    )
    common_arguments["truncate_top_p"] = bool(generator.integers(2))
    verify_case(
        make_case_factory("sample")("random", **common_arguments, seeds=vocab_size, steps=0), npu
    )
    tokens = generator.integers(vocab_size, size=2)
    verify_case(
        make_case_factory("top_logprobs")(
            "random", **common_arguments, tokens=tokens, k=vocab_size % 129
        ),
        npu,
    )
