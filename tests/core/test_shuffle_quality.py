"""Philox and the statistics of the reference's shuffle, which every backend must match."""

import math

import numpy as np
import pytest
from scipy import stats

import serveops
from serveops.reference.philox import generate_philox

FALSE_ALARM = 1e-5


def make_permutations(row_count, column_count, seed=0):
    return serveops.shuffle_rows(np.zeros((row_count, column_count), bool), seed).indices


def assert_uniform_distribution(outcomes, outcome_count):
    assert (
        stats.chisquare(np.bincount(outcomes.ravel(), minlength=outcome_count)).pvalue > FALSE_ALARM
    )


def assert_rate(is_success, expected_rate):
    assert (
        stats.binomtest(int(is_success.sum()), is_success.size, expected_rate).pvalue > FALSE_ALARM
    )


def test_philox_matches_published_vectors():
    assert generate_philox(0, 0, 0).ravel().tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]
    assert generate_philox(-1, -1, -1).ravel().tolist() == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]
    output_words = generate_philox(
        0x299F31D0A4093822, np.uint64(0x85A308D3243F6A88), 0x0370734413198A2E
    )
    assert output_words.ravel().tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("column_count", [2, 3, 4, 5, 6])
def test_shuffle_rows_is_uniform_over_permutations(column_count):
    codes = make_permutations(60_000, column_count) @ column_count ** np.arange(column_count)
    unique_codes, outcomes = np.unique(codes, return_inverse=True)
    assert len(unique_codes) == math.factorial(column_count)
    assert_uniform_distribution(outcomes, len(unique_codes))


@pytest.mark.parametrize("column_count", [8, 16, 64, 256, 257])
def test_shuffle_rows_is_uniform_over_parity(column_count):
    permutations = make_permutations(2000, column_count)
    inversions = sum(
        (permutations[:, [column]] > permutations[:, column:]).sum(axis=1)
        for column in range(column_count)
    )
    assert_rate(inversions % 2 == 1, 0.5)


@pytest.mark.parametrize(
    ("column_count", "row_count"), [(17, 20_000), (256, 6000), (257, 6000), (152_064, 30)]
)
def test_shuffle_rows_is_uniform_over_positions_and_index_differences(column_count, row_count):
    permutations = make_permutations(row_count, column_count).astype(np.int64)
    assert (np.sort(permutations) == np.arange(column_count)).all()
    bin_count = column_count if column_count < 1000 else 264
    bin_indices = (
        np.arange(column_count) * bin_count // column_count * bin_count
        + permutations * bin_count // column_count
    )
    table = np.bincount(bin_indices.ravel(), minlength=bin_count**2).reshape(bin_count, bin_count)
    assert stats.chi2_contingency(table).pvalue > FALSE_ALARM
    for distance in (1, 2, 16, 512):
        if distance < column_count:
            assert_uniform_distribution(
                (permutations[:, distance:] - permutations[:, :-distance]) % column_count - 1,
                column_count - 1,
            )


@pytest.mark.parametrize("column_count", [256, 257, 152_064])
def test_shuffle_rows_is_independent_across_rows_and_seeds(column_count):
    row_count = 2_000_000 // column_count
    permutations = make_permutations(row_count, column_count, seed=41)
    for other_permutations in (
        np.roll(permutations, 1, axis=0),
        make_permutations(row_count, column_count, seed=42),
    ):
        assert_uniform_distribution(
            (permutations - other_permutations) % column_count, column_count
        )
    assert_uniform_distribution(
        (permutations[1:] - make_permutations(row_count, column_count, seed=42)[:-1])
        % column_count,
        column_count,
    )


def test_shuffle_rows_is_independent_of_batch_size():
    assert (make_permutations(9, 300, seed=5)[:2] == make_permutations(2, 300, seed=5)).all()
