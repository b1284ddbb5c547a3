"""Properties of the tiling, and of the integer arithmetic that emulates floats."""

import ctypes
import itertools
import math

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

seeded_settings = settings(max_examples=500, derandomize=True, deadline=None, database=None)
sizes = st.one_of(st.integers(0, 130), st.integers(0, 2**20), st.integers(0, 2**40))


def call_int64_function(function, *arguments):
    function.restype = ctypes.c_int64
    return function(*map(ctypes.c_int64, arguments))


@seeded_settings
@given(sizes, sizes, st.sampled_from([1, 512, 8192]), st.integers(1, 64))
@example(1, 65, 1, 48)
def test_plan_grid_covers_each_element_once(
    native_library, row_count, column_count, granularity, core_count
):
    row_count = min(row_count, 2**52 // max(column_count, 1))
    partitions = np.zeros((core_count, 4), np.int64)
    used_core_count = call_int64_function(
        native_library.plan_partitions,
        row_count,
        column_count,
        granularity,
        core_count,
        partitions.ctypes.data,
    )
    assert 1 <= used_core_count <= core_count
    partition_bounds = partitions[:used_core_count].tolist()

    # Distinct pairs of a row part and a column part, each of which splits its axis without gaps.
    axis_ranges = [
        sorted({(bounds[axis], bounds[axis + 1]) for bounds in partition_bounds}) for axis in (0, 2)
    ]
    assert sorted(partition_bounds) == [
        [*row_range, *column_range] for row_range, column_range in itertools.product(*axis_ranges)
    ]
    for ranges, size in zip(axis_ranges, (row_count, column_count), strict=True):
        assert [0, *(end for _, end in ranges)] == [*(begin for begin, _ in ranges), size]
        assert size == 0 or all(begin < end for begin, end in ranges)
    assert all(begin % granularity == 0 for begin, _ in axis_ranges[1])

    # The largest partition is no larger than with a split along only one axis.
    max_partition_size = max(
        (row_end - row_begin) * (column_end - column_begin)
        for row_begin, row_end, column_begin, column_end in partition_bounds
    )
    max_column_count = min(
        -(-column_count // (granularity * core_count)) * granularity, column_count
    )
    assert max_partition_size <= min(
        -(-row_count // core_count) * column_count, row_count * max_column_count
    )


def assert_frame_step_matches_ieee(native_library, frame, seconds, rate, float_type):
    with np.errstate(all="ignore"):
        time = float_type(frame) * (float_type(seconds) * float_type(rate))
    fraction, exponent = math.frexp(float_type(rate))
    rate_arguments = (int(fraction * 2**53), exponent - 53, np.finfo(float_type).nmant + 1)
    step = call_int64_function(
        native_library.compute_frame_step, frame, int(seconds.view(np.uint32)), *rate_arguments
    )
    assert step == (int(time) if seconds >= 0 and time < 2**36 else -1), (frame, seconds, rate)


@pytest.mark.parametrize("float_type", [np.float32, np.float64])
def test_frame_step_matches_ieee_for_common_frame_rates(native_library, float_type):
    for fps, rate, frame in itertools.product(range(1, 61), (1, 2, 2.4, 25), range(0, 120, 3)):
        assert_frame_step_matches_ieee(
            native_library, frame, np.float32(20 / fps), rate, float_type
        )


@pytest.mark.parametrize("float_type", [np.float32, np.float64])
def test_frame_step_matches_ieee_for_random_and_special_values(native_library, float_type):
    generator = np.random.default_rng(0)
    special_seconds = np.float32(
        [0, -0.0, 1e-45, -1e-45, 1e-38, 3e38, np.inf, np.nan, 2**35, 2**36]
    )
    for seconds, rate, frame in itertools.product(
        special_seconds, (0, 1e-40, 1e-300, 1, 2**35), (0, 1, 2)
    ):
        assert_frame_step_matches_ieee(native_library, frame, seconds, rate, float_type)
    for _ in range(10_000):
        frame, seconds, rate = 2 ** generator.uniform([0, -20, -5], [31, 10, 10])
        # A short mantissa makes rounding ties likely.
        seconds = np.float32(seconds if generator.random() < 0.5 else np.float16(seconds))
        assert_frame_step_matches_ieee(
            native_library, int(frame), seconds, rate if generator.random() < 0.5 else 3, float_type
        )
