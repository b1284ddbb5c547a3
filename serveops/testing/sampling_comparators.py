"""Compares the sampling ops' results with the reference's, up to the effects of rounding."""

import numpy as np

import serveops
from serveops.reference import faults
from serveops.reference.filters import unpack_bitmask
from serveops.reference.gumbel_max import compute_gumbel_noise, derive_row_seeds
from serveops.testing.case import Arguments

# The relative tolerance of `top_p` and `min_p`.
_FILTER_TOLERANCE = 1e-5


def _widen_filters(arguments: Arguments, tolerance: float) -> Arguments:
    """Moves `top_p` and `min_p` to keep more tokens, or fewer if `tolerance` is negative."""
    top_p, min_p = (
        np.asarray(disabled_value if arguments.get(name) is None else arguments[name], np.float64)
        for name, disabled_value in (("top_p", 1), ("min_p", 0))
    )
    return {
        **arguments,
        "top_p": np.where(top_p < 1, (top_p * (1 + tolerance)).clip(max=1), top_p),
        "min_p": np.where(min_p < 1, (min_p * (1 - tolerance)).clip(max=1), min_p),
    }


def compare_tokens(
    arguments: Arguments, result_index: int, actual: np.ndarray, expected: np.ndarray
) -> None:
    """Accepts another token if rounding could reorder the two scores or move a filter's cutoff."""
    np.testing.assert_array_equal(actual.clip(max=0), expected.clip(max=0), "rows that give -1")
    if np.array_equal(actual, expected):
        return
    settings = dict(arguments)
    seeds, steps = (
        np.array(settings.pop(name)).astype(np.uint64).ravel() for name in ("seeds", "steps")
    )
    requests = np.arange(len(actual)) if settings.get("rows") is None else settings["rows"].ravel()
    seeds = (
        derive_row_seeds(seeds, requests) if seeds.size == 1 else seeds.take(requests, mode="clip")
    )

    def compute_scores(tokens: np.ndarray, tolerance: float) -> np.ndarray:
        with faults.record_faults():
            result = serveops.top_logprobs(
                **_widen_filters(settings, tolerance), tokens=tokens, k=1
            )
        # Relative to the top-1 token, because the normaliser depends on `tolerance`.
        log_weights = result.token_logprobs - result.top_logprobs[:, 0]
        return log_weights + compute_gumbel_noise(seeds, steps, tokens[:, None])[:, 0]

    scores = compute_scores(actual, _FILTER_TOLERANCE)
    is_near_tie = np.isfinite(scores) & (
        scores >= compute_scores(expected, -_FILTER_TOLERANCE) - 1e-4
    )
    for row in np.flatnonzero((actual != expected) & ~is_near_tie)[:1]:
        raise AssertionError(f"row {row} sampled token {actual[row]}, expected {expected[row]}")


def compare_logprobs(
    arguments: Arguments, result_index: int, actual: np.ndarray, expected: np.ndarray
) -> None:
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    if arguments.get("truncate_top_p"):
        # A truncated weight is a difference of two sums, so its error is absolute.
        is_close = np.isfinite(actual) & np.isfinite(expected)
        is_close &= np.abs(np.exp(actual) - np.exp(expected)) < 2e-6
        actual = np.where(is_close, expected, actual)
    # Rounding may move top-p's cutoff by a token, whose weight then changes the normaliser.
    tolerance = 2e-6 if np.all(arguments.get("top_p", 1) == 1) else 1e-4
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=tolerance)


def compare_masks(
    arguments: Arguments, result_index: int, actual: np.ndarray, expected: np.ndarray
) -> None:
    """Accepts any kept set between those of slightly narrower and slightly wider filters."""
    if np.array_equal(actual, expected):
        return
    with faults.record_faults():
        narrow_mask, wide_mask = (
            serveops.sampling_mask(**_widen_filters(arguments, tolerance))
            for tolerance in (-_FILTER_TOLERANCE, _FILTER_TOLERANCE)
        )
    field = serveops.SamplingMask._fields[result_index]
    if field == "counts":
        is_mismatch = (actual < narrow_mask.counts) | (actual > wide_mask.counts)
    elif field == "bitmask":
        is_mismatch = (narrow_mask.bitmask & ~actual | actual & ~wide_mask.bitmask).any(axis=1)
    else:
        vocab_size = arguments["logits"].shape[1]
        is_required, is_allowed = (
            unpack_bitmask(mask.bitmask, vocab_size) for mask in (narrow_mask, wide_mask)
        )
        is_mismatch = np.zeros(len(actual), bool)
        for index, ids in enumerate(actual):
            actual_ids = ids[ids >= 0]
            expected_ids = np.union1d(
                np.flatnonzero(is_required[index]), actual_ids[is_allowed[index, actual_ids]]
            )
            is_mismatch[index] = ids.tolist() != [*expected_ids, *[-1] * len(ids)][: len(ids)]
    for row in np.flatnonzero(is_mismatch)[:1]:
        raise AssertionError(f"{field} of row {row} is {actual[row]}, expected {expected[row]}")
