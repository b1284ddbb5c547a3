"""Cases of `quantize_lm_head` and `lm_head`.

A case of `lm_head` has a `weight`, which `Case.function` quantizes on the same backend.
"""

from collections.abc import Iterator
from random import Random

import numpy as np

from serveops.testing.case import Arguments, Case, Suite, format_fault, make_case_factory

_FLOAT32 = np.finfo(np.float32)


def make_normal_matrix(row_count: int, column_count: int, dtype: str = "float32") -> np.ndarray:
    return (
        np.random.default_rng((row_count, column_count))
        .standard_normal((row_count, column_count))
        .astype(dtype)
    )


def make_aligned_error_inputs(hidden_size: int) -> Arguments:
    """Inputs for which Cauchy-Schwarz is near equality, and the estimates misorder the tokens.

    Each column has mean 0 and the same RMS, and each token's scale is 1. Every code of token 0 is
    rounded down by 0.49 and every code of the next 8 up, so their estimates exceed token 0's by
    almost twice the error bound, although token 0 has the largest logit.
    """
    weight = np.full((9, hidden_size), 10.51)
    weight[0] = 10.49
    weight[0, : hidden_size // 8] += 1
    weight[:, -1] = 127
    # Cyclic shifts give every column the same RMS. Alternating signs keep their logits low.
    shifted_weights = [np.roll(weight, shift, 1) for shift in range(1, hidden_size)]
    signs = np.resize([1, -1], hidden_size)
    balancing_rows = np.concatenate(shifted_weights) * signs
    hidden = np.ones((1, hidden_size), np.float32)
    hidden[0, -1] = 0
    token_rows = np.concatenate([weight, balancing_rows])
    return {
        "hidden": hidden,
        "weight": np.concatenate([token_rows, -token_rows]).astype(np.float32),
    }


def compare_logits(
    arguments: Arguments, result_index: int, actual: np.ndarray, expected: np.ndarray
) -> None:
    """Checks `lm_head`'s guarantee against the exact logits, up to float32 accumulation error."""
    is_nan_row = np.isnan(expected).all(1)
    if not np.isnan(actual[is_nan_row]).all():
        raise AssertionError("a row with a non-finite input has a logit that is not NaN")
    if is_nan_row.all():
        return
    actual, expected = actual[~is_nan_row], expected[~is_nan_row].astype(np.float64)
    hidden = np.abs(arguments["hidden"][~is_nan_row].astype(np.float64))
    weight, k = np.abs(arguments["weight"].astype(np.float64)), arguments["k"]
    hidden_size = hidden.shape[1]
    tolerance = (hidden_size / 32 + 16) * 2**-24 * (hidden @ weight.T) + hidden_size * 2**-149
    threshold = np.sort(actual, 1)[:, -k, None]
    is_valid = np.where(
        actual >= threshold,
        np.abs(actual - expected) <= tolerance,
        (actual < threshold) & (expected <= threshold + tolerance),
    )
    for row, token in np.argwhere(~is_valid)[:1]:
        raise AssertionError(
            f"token {token} has the logit {actual[row, token]}, expected {expected[row, token]}; "
            f"the k-th largest is {threshold[row, 0]}"
        )


def _compare_head_tensor(
    arguments: Arguments, result_index: int, actual: np.ndarray, expected: np.ndarray
) -> None:
    """Compares one result of `quantize_lm_head` with the reference's, up to rounding.

    The summation order can move a column's statistics by an ulp, and so a code by 1.
    """
    if result_index == 0:
        np.testing.assert_allclose(actual.astype(np.int16), expected, rtol=0, atol=1)
    else:
        np.testing.assert_allclose(
            actual, expected, rtol=1e-3, atol=1e-5 if result_index == 1 else 0
        )


def _make_quantize_cases() -> Iterator[Case]:
    make_case = make_case_factory("quantize_lm_head", weight=make_normal_matrix(5, 3))
    yield make_case("example")
    yield make_case(
        "constant weight",
        weight=np.array([[3]], np.float32),
        expected=[[[0] * 64], [[float(_FLOAT32.tiny)] * 2], [[3, float(_FLOAT32.tiny)]]],
    )
    yield make_case("float16", weight=make_normal_matrix(700, 130, "float16"))
    yield make_case("70000 tokens", weight=make_normal_matrix(70_000, 2))
    yield make_case("extreme values", weight=np.sign(make_normal_matrix(9, 4)) * _FLOAT32.max)
    yield make_case("no tokens", weight=make_normal_matrix(0, 4))
    yield make_case("no columns", weight=make_normal_matrix(4, 0))
    for value in ("nan", "-inf"):
        weight = np.array([[1, 2], [3, float(value)], [5, 6]], np.float32)
        yield make_case(value, weight=weight, fault=format_fault(1, "kWeight", value))
    yield make_case(
        "integer dtype", weight=[[1]], argument_error=(TypeError, "weight must be float32")
    )
    yield make_case(
        "one-dimensional input",
        weight=np.ones(3, np.float32),
        argument_error=(ValueError, "[V, D]"),
    )


def _make_lm_head_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "lm_head",
        hidden=np.array([[3, 4], [-1, 0]], np.float32),
        weight=np.array([[1, 0], [0, 2], [1, 1]], np.float32),
        k=3,
    )
    yield make_case("example", expected=[[[3, 8, 7], [-1, 0, -1]]])
    # The batch sizes select each CUDA kernel, and each CPU row count.
    for batch_size, vocab_size, hidden_size, k, dtype in (
        (1, 1, 1, 1, "float32"),
        (3, 33, 7, 5, "float16"),
        (13, 4001, 200, 1024, "float16"),
        (30, 900, 1090, 64, "float32"),
        (70, 3000, 64, 1, "float16"),
        (2, 600, 2056, 8, "float16"),
        (300, 17_000, 8, 200, "float32"),
    ):
        yield make_case(
            f"{batch_size} x {vocab_size} x {hidden_size}",
            hidden=make_normal_matrix(batch_size, hidden_size, dtype),
            weight=make_normal_matrix(vocab_size, hidden_size, dtype),
            k=k,
        )
    for hidden_size in (16, 64):
        yield make_case(
            f"aligned error of {hidden_size}", **make_aligned_error_inputs(hidden_size), k=1
        )
    # On CUDA, other blocks than the best token's find that the threshold was too high.
    hidden, weight = make_aligned_error_inputs(64).values()
    weight = np.concatenate([weight[1:], np.zeros_like(weight, shape=(70_000, 64)), weight[:1]])
    yield make_case("aligned error with the best token last", hidden=hidden, weight=weight, k=1)

    hidden, weight = make_normal_matrix(3, 40), make_normal_matrix(2000, 40)
    outlier_scales = np.where(np.arange(40) % 20, 1, 1e6).astype(np.float32)
    token_scales = np.exp(5 * make_normal_matrix(2000, 1))
    non_finite_hidden = np.concatenate([hidden, hidden])
    non_finite_hidden[[0, 2, 4], [0, 5, 39]] = np.nan, np.inf, -np.inf
    for name, hidden_states, matrix in (
        ("hidden outliers", hidden * outlier_scales, weight),
        ("column outliers", hidden, weight * outlier_scales),
        ("token outliers", hidden, weight * token_scales),
        ("large mean", hidden, weight + 1e5),
        ("ties", np.sign(hidden), np.sign(weight)),
        ("equal logits", hidden, weight[[0] * 2000]),
        ("nearly equal logits", hidden, weight[np.arange(2000) % 2] + weight * 1e-4),
        ("zero hidden", hidden * 0, weight),
        ("zero weight", hidden, weight * 0),
        ("denormal logits", hidden * 1e-21, weight * 1e-21),
        ("denormal hidden", hidden * 1e-42, weight * 1e30),
        ("denormal weight", hidden * 1e30, weight * 1e-42),
        ("near overflow", hidden * 1e18, weight * 1e18),
        ("extreme weight", hidden * 1e-30, np.sign(weight) * _FLOAT32.max),
        ("non-finite rows", non_finite_hidden, weight),
        ("empty batch", hidden[:0], weight),
        ("no columns", hidden[:, :0], weight[:, :0]),
    ):
        yield make_case(name, hidden=hidden_states, weight=matrix, k=8)
    signs = np.sign(make_normal_matrix(1, 140_000, "float16"))
    yield make_case("int32 overflow", hidden=signs, weight=np.concatenate([signs, -signs]), k=1)

    for k in (0, 4):
        yield make_case(f"k of {k}", k=k, argument_error=(ValueError, "k must be between 1 and 3"))
    yield make_case(
        "k of 1025", hidden=hidden, weight=weight, k=1025, argument_error=(ValueError, "and 1024")
    )
    yield make_case(
        "hidden width mismatch", hidden=hidden, argument_error=(ValueError, "must have 2 columns")
    )
    yield make_case(
        "one-dimensional input",
        hidden=np.ones(2, np.float32),
        argument_error=(ValueError, "[B, D]"),
    )
    yield make_case(
        "integer dtype", hidden=[[1, 2]], argument_error=(TypeError, "hidden must be float32")
    )


def _generate_matrix(random: Random, row_count: int, column_count: int) -> np.ndarray:
    generator = np.random.default_rng(random.getrandbits(32))
    values = generator.standard_normal((row_count, column_count))
    if random.random() < 0.3:  # Rounding to integers creates ties.
        values = values.round()
    if random.random() < 0.3:
        return values.astype(np.float16)
    for shape in ((row_count, 1), (column_count,), ()):
        values *= np.exp(random.choice((0, 0, 3)) * generator.standard_normal(shape).clip(-3, 3))
    return (values + random.choice((0, 0, 100))).astype(np.float32)


def _generate_quantize_arguments(random: Random) -> Arguments:
    hidden_size = random.choice((1, 8, 63, 64, 72, 300, 520))
    return {"weight": _generate_matrix(random, random.choice((1, 2, 31, 33, 500)), hidden_size)}


def _generate_lm_head_arguments(random: Random) -> Arguments:
    weight = _generate_quantize_arguments(random)["weight"]
    hidden = _generate_matrix(random, random.choice((0, 1, 3, 9, 17, 33)), weight.shape[1])
    return {"hidden": hidden, "weight": weight, "k": min(random.choice((1, 5, 200)), len(weight))}


SUITES = (
    Suite(
        "quantize_lm_head",
        _make_quantize_cases,
        _generate_quantize_arguments,
        comparator=_compare_head_tensor,
    ),
    Suite("lm_head", _make_lm_head_cases, _generate_lm_head_arguments, comparator=compare_logits),
)
