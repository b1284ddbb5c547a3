"""A compiled call equals the eager call, for any sequence of host values."""

import math

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import serveops

LARGE_INT = 2**40 + 1
VIDEO = serveops.MRopeConfig(tokens_per_second=10, time_precision="float64")


def sample_with_seeds(logits, seeds):
    return serveops.sample(logits, seeds, 3)


def sample_with_steps(logits, steps):
    return serveops.sample(logits, 3, steps)


def sample_with_top_k(logits, top_k):
    return serveops.sample(logits, [1, 2], 3, top_k=top_k)


def shuffle_with_seed(logits, seed):
    return serveops.shuffle_rows(logits, seed).indices


def apply_frequency_penalty(like, frequency):
    # A float32 penalty would round these values to 1.
    logits = torch.ones_like(like[:, :2])
    return serveops.apply_penalties_(logits, [[0], [1]], [0, 0], [1, 1], frequency=frequency)


def get_top_p_logprobs(logits, top_p):
    """Returns token 1's log-probability under `top_p`, among four equal logits.

    Each token has probability 0.25, so the last bit of `top_p` changes the result.
    """
    return serveops.top_logprobs(logits[:, :4] * 0, [1, 1], 0, top_p=top_p).token_logprobs


def embed_ids(weight, ids):
    return serveops.vocab_parallel_embedding(
        ids, weight, serveops.VocabShard(LARGE_INT, LARGE_INT + 2)
    )


def mask_from_start_index(like, start_index):
    tokens = torch.full((1,), LARGE_INT + 1, device=like.device)
    return serveops.get_masked_input_and_mask(tokens, start_index, 2**62, 0, 0, 0).masked_input


def get_video_positions(like, seconds):
    tokens = torch.full((3,), 151656, device=like.device)
    grids = [[3, 2, 2]]
    return serveops.mrope_positions(
        tokens, VIDEO, video_grid_thw=grids, second_per_grid_ts=seconds
    )[0]


def get_masked_positions(like, attention_mask):
    return serveops.mrope_positions(like[:, :2].long(), attention_mask=attention_mask).positions


def generate_decay_logits(like, large_value):
    return serveops.geometric_decay_logits(1, 2, 1, large_value, like=like)


def make_fill_call(dtype):
    def restore_with_fill(like, fill):
        return serveops.restore_padding(like[0, :0].to(dtype), [0, 0], 1, fill=fill)

    return restore_with_fill


ABOVE_QUARTER = 0.25 + 1e-9
VALUE_SEQUENCES = {
    "lists": (
        sample_with_seeds,
        [[5, 1], [5, LARGE_INT], [-LARGE_INT, 2**53 + 1], [2**63 - 1, -(2**63)], [0, 7]],
    ),
    "tuples": (sample_with_steps, [(5, 1), (6, LARGE_INT), (LARGE_INT, -3)]),
    "columns": (sample_with_seeds, [[[5], [1]], [[6], [LARGE_INT]], [(LARGE_INT,), (2**62 + 1,)]]),
    "ranges": (
        sample_with_seeds,
        [range(2), range(LARGE_INT, LARGE_INT + 2), range(2**63 - 1, 2**63 + 1)],
    ),
    "unsigned lists": (
        sample_with_seeds,
        [[5, 2**63], [6, 2**64 - 1], [2**63 + 9, -4], [2**63 + 8, -5]],
    ),
    "scalars": (
        sample_with_seeds,
        [5, LARGE_INT, -LARGE_INT, 2**63 - 1, 2**63, 2**64 - 1, 2**63 + 5, -(2**63)],
    ),
    "scalar steps": (sample_with_steps, [2**64 - 1, 2**63 + 5, 7]),
    "shuffle": (
        shuffle_with_seed,
        [5, LARGE_INT, 2**64 - 1, 2**63 + 5, np.uint32(2**31), np.int32(-4)],
    ),
    "NumPy seeds": (sample_with_seeds, [np.int64(LARGE_INT), np.int64(4), np.uint32(2**31)]),
    "arrays": (
        sample_with_seeds,
        [np.array([5, LARGE_INT]), np.uint64([7, 2**64 - 1]), np.uint32([7, 2**32 - 1])],
    ),
    "lists of NumPy ints": (
        sample_with_seeds,
        [
            [np.int64(LARGE_INT), 3],
            [np.int64(LARGE_INT + 1), LARGE_INT],
            [np.uint32(2**31), np.int8(-2)],
        ],
    ),
    "lists of int8": (sample_with_seeds, [[np.int8(3), np.int8(4)]]),
    "lists of tensors": (
        sample_with_seeds,
        [[torch.tensor(LARGE_INT), 3], [torch.tensor(4), LARGE_INT]],
    ),
    "top_k": (sample_with_top_k, [[1, 2], [LARGE_INT, 2], [3, 2**32 + 1]]),
    "scalar top_k": (sample_with_top_k, [2, 2**32 + 1, np.int16(3)]),
    "floats": (
        get_top_p_logprobs,
        [[0.25, ABOVE_QUARTER], [ABOVE_QUARTER, 0.25], (0.5, 1), [0.5 + 1e-9, 0.25]],
    ),
    "scalar floats": (
        get_top_p_logprobs,
        [0.25, ABOVE_QUARTER, 0.5, 1, np.float64(ABOVE_QUARTER), np.float32(0.25)],
    ),
    "NumPy floats": (
        get_top_p_logprobs,
        [np.array([0.25, ABOVE_QUARTER]), [np.float32(0.25), ABOVE_QUARTER]],
    ),
    "penalties": (
        apply_frequency_penalty,
        [[0.1, 1e-50], [1 + 1e-9, 2**24 + 1], [3, -0.7], [2**63, -1]],
    ),
    "nested ids": (
        embed_ids,
        [
            [[LARGE_INT, 1]],
            [[LARGE_INT + 1, LARGE_INT]],
            [[1, LARGE_INT + 1]],
            [np.array([LARGE_INT, 0])],
            [],
        ],
    ),
    "bounds": (mask_from_start_index, [1, LARGE_INT, np.int64(LARGE_INT - 1), [LARGE_INT - 2]]),
    "seconds": (get_video_positions, [[0.7], [0.3], (2,), np.array([0.7]), [torch.tensor(0.9)]]),
    "masks": (
        get_masked_positions,
        [[[True, False], [True, True]], [[0, 1], [1, 1]], [[1, 1], [True, 0]]],
    ),
    "large_value": (generate_decay_logits, [0.1, 0.7, 3, 2**70, [2.5]]),
    "int fill": (
        make_fill_call(torch.int64),
        [1, 2**63 - 1, -(2**53) - 1, np.int64(2**53 + 1), True],
    ),
    "unsigned fill": (make_fill_call(torch.uint64), [3, 2**64 - 1, 2**63 + 1, np.uint8(7)]),
    "float fill": (make_fill_call(torch.float64), [0.1, 0.7, -math.inf, 2**70, np.float64(0.3)]),
}


def assert_compiled_matches_eager(function, values, device, **options):
    logits = torch.linspace(0, 1, 2000, device=device.device, dtype=torch.float32).reshape(2, -1)
    torch.compiler.reset()
    compiled_function = torch.compile(function, fullgraph=True, **options)
    for value in values:
        assert (
            device.to_numpy(compiled_function(logits, value)).tobytes()
            == device.to_numpy(function(logits, value)).tobytes()
        )


@pytest.mark.parametrize("name", VALUE_SEQUENCES)
def test_compiled_call_matches_eager_as_values_change(name, device):
    assert_compiled_matches_eager(*VALUE_SEQUENCES[name], device, backend="aot_eager")


@pytest.mark.parametrize("name", ["scalars", "floats"])
def test_compiled_call_matches_eager_with_dynamic_values(name, device):
    assert_compiled_matches_eager(*VALUE_SEQUENCES[name], device, backend="aot_eager", dynamic=True)


def test_inductor_call_matches_eager_as_values_change(device):
    def run_step(logits, settings):
        row_seeds, step, top_p = settings
        return torch.cat(
            [
                sample_with_seeds(logits, row_seeds),
                sample_with_steps(logits, step),
                get_top_p_logprobs(logits, top_p).isfinite(),
            ]
        )

    values = [
        ([5, 1], 4, [0.5, 0.25]),
        ([LARGE_INT, 2**64 - 1], 2**63 + 5, [ABOVE_QUARTER, 0.25]),
        ([-(2**63), 2**63], 2**64 - 1, [0.25, 0.25]),
    ]
    assert_compiled_matches_eager(run_step, values, device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_compiled_call_ignores_default_dtype(dtype, device):
    torch.set_default_dtype(dtype)
    try:
        for name in ("floats", "seconds"):
            assert_compiled_matches_eager(
                VALUE_SEQUENCES[name][0], VALUE_SEQUENCES[name][1][:2], device, backend="aot_eager"
            )
    finally:
        torch.set_default_dtype(torch.float32)


def test_call_with_random_seeds_compiles_at_most_twice(device):
    counter = CompileCounterWithBackend("aot_eager")
    row_seeds = np.random.default_rng(0).integers(2**64, size=(20, 2), dtype=np.uint64).tolist()
    assert_compiled_matches_eager(
        sample_with_seeds, row_seeds, device, backend=counter, dynamic=True
    )
    assert counter.frame_count <= 2


def test_call_with_changing_floats_compiles_twice(device):
    counter = CompileCounterWithBackend("aot_eager")
    assert_compiled_matches_eager(
        get_top_p_logprobs,
        [[0.2 + index / 70, 0.6 - index / 20] for index in range(9)],
        device,
        backend=counter,
    )
    assert counter.frame_count == 2
