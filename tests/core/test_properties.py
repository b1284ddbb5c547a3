"""Properties of the reference, checked with independent NumPy expressions."""

import itertools
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import serveops
from serveops import MRopeConfig, VocabShard
from serveops.testing.case import make_nonzero_array
from serveops.testing.cases import SUITES
from serveops.testing.devices import Device
from serveops.testing.fuzz import generate_case
from serveops.testing.layouts import CANONICAL, LAYOUTS
from serveops.testing.verify import verify_case

for_60_examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)
# With any other layout, `verify_case` would compare two identical NumPy calls.
VIEW_AND_HOST_LAYOUTS = [
    layout for layout in LAYOUTS if layout.to_tensor is not CANONICAL.to_tensor
]


@pytest.mark.parametrize("op", SUITES)
def test_reference_matches_canonical_layout_on_random_cases(op):
    cases = (generate_case(op, Random(f"{op} {seed}"))[0] for seed in range(60))
    valid_cases = [case for case in cases if not case.argument_error]
    assert len(valid_cases) >= 10
    for case, layout in zip(valid_cases, itertools.cycle(VIEW_AND_HOST_LAYOUTS), strict=False):
        verify_case(case, Device(), layout)


@for_60_examples
@given(lengths=st.lists(st.integers(0, 5), max_size=6), side=st.sampled_from(["left", "right"]))
def test_padding_ops_match_boolean_mask(lengths, side):
    x = make_nonzero_array(len(lengths), 5, 2)
    is_valid = np.arange(5) < np.array(lengths, int)[:, None]
    is_valid = is_valid if side == "right" else is_valid[:, ::-1]
    packed = serveops.remove_padding(x, lengths, padding_side=side)
    assert np.array_equal(packed.values, x[is_valid])
    assert np.array_equal(packed.batch_ids, is_valid.nonzero()[0])
    assert np.array_equal(
        packed.padding_offsets + np.arange(is_valid.sum()), np.flatnonzero(is_valid)
    )
    restored_values = serveops.restore_padding(
        packed.values, packed.cu_seqlens, 5, padding_side=side
    )
    assert np.array_equal(restored_values, x * is_valid[..., None])


@for_60_examples
@given(
    vocab_size=st.integers(0, 300),
    added_vocab_size=st.integers(0, 70),
    rank_count=st.sampled_from([1, 2, 4, 8]),
)
def test_shard_embeddings_sum_to_full_embedding(vocab_size, added_vocab_size, rank_count):
    table = make_nonzero_array(vocab_size + added_vocab_size, 2)
    ids = np.arange(vocab_size + added_vocab_size)
    embedding_sum = np.zeros_like(table)
    for rank in range(rank_count):
        start, end, padding_count, *added_range = shard = VocabShard.of_rank(
            vocab_size, rank, rank_count, added_vocab_size=added_vocab_size
        )
        weight = np.concatenate(
            [table[start:end], make_nonzero_array(padding_count, 2), table[slice(*added_range)]]
        )
        embedding_sum += serveops.vocab_parallel_embedding(ids, weight, shard)
    assert np.array_equal(embedding_sum, table)


@for_60_examples
@given(random=st.randoms(use_true_random=False))
def test_get_position_ids_matches_mrope_positions(random):
    arguments = SUITES["get_position_ids"].generate_arguments(random)
    positions = serveops.mrope_positions(
        arguments["input_ids"], image_grid_thw=arguments["image_grid_thw"]
    ).positions
    assert np.array_equal(serveops.get_position_ids(**arguments), positions.T)


def test_of_rank_matches_vllm_partition():
    shards = [VocabShard.of_rank(1010, rank, 2, added_vocab_size=16) for rank in range(2)]
    assert shards == [(0, 512, 0, 1010, 1026), (512, 1010, 14, 1026, 1026)]


@pytest.mark.parametrize(
    ("call", "error_type", "message_pattern"),
    [
        (lambda: VocabShard.of_rank(100, 2, 2), ValueError, "rank must be below"),
        (lambda: VocabShard.of_rank(100, 0, 3), ValueError, "multiple of world_size"),
        (lambda: VocabShard.of_rank(-1, 0, 1), ValueError, "vocab_size"),
        (lambda: MRopeConfig(spatial_merge_size=0), ValueError, "spatial_merge_size"),
        (lambda: MRopeConfig(tokens_per_second=float("nan")), ValueError, "tokens_per_second"),
        (lambda: MRopeConfig(time_precision="half"), ValueError, "time_precision"),
        (lambda: MRopeConfig.from_hf({"model_type": "llava"}), ValueError, "'llava'"),
        (lambda: serveops.batch_gather([1, 2], [0]), TypeError, "x must be a NumPy array"),
        (lambda: serveops.batch_gather(np.zeros(2), None), TypeError, "indices"),
        (lambda: serveops.batch_gather(np.zeros((2, 2)), [[0], [0, 1]]), ValueError, "rectangular"),
        (lambda: serveops.batch_gather(np.zeros(2), [2**70]), TypeError, "64 bits"),
    ],
)
def test_invalid_argument_message_names_cause(call, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        call()


def test_error_message_distinguishes_adjacent_floats():
    with pytest.raises(ValueError, match=r"top_p value 1\.0000001 must"):
        serveops.sample(make_nonzero_array(1, 3), 0, 0, top_p=1.0000001)


def test_get_position_ids_rejects_overlapping_out():
    out = np.lib.stride_tricks.as_strided(np.zeros(4, np.int64), (2, 3), (8, 8))
    with pytest.raises(ValueError, match="overlapping"):
        serveops.get_position_ids(out, [7, 7], None)


def test_shuffle_rows_accepts_uint64_array_as_seed():
    values, seed = make_nonzero_array(2, 9), 2**63 + 1
    assert np.array_equal(
        serveops.shuffle_rows(values, np.array([seed], np.uint64))[1],
        serveops.shuffle_rows(values, seed)[1],
    )
