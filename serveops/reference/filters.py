"""The distribution of the sampling ops, in float64 and by a full sort."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

FILTER_ORDERS = ("min_p_first", "min_p_last", "joint")


class Filters(NamedTuple):
    """The sampling settings. `temperature`, `top_k`, `top_p` and `min_p` are scalars or `[B]`."""

    temperature: ArrayLike = 1.0
    top_k: ArrayLike = 0
    top_p: ArrayLike = 1.0
    min_p: ArrayLike = 0.0
    filter_order: str = "min_p_first"
    truncate_top_p: bool = False


def unpack_bitmask(bitmask: np.ndarray, vocab_size: int) -> np.ndarray:
    """Unpacks `bitmask` to bool `[B, vocab_size]`. The ids past a narrower mask are False."""
    ids = np.arange(vocab_size)
    missing_words = max(-(-vocab_size // 32) - bitmask.shape[1], 0)
    words = np.pad(bitmask, ((0, 0), (0, missing_words)))
    return (words[:, ids // 32] >> ids % 32 & 1).astype(bool)


def mask_logits(logits: np.ndarray, token_bitmask: np.ndarray | None) -> np.ndarray:
    """Returns `logits` as float64, with -inf for the tokens that `token_bitmask` forbids."""
    values = logits.astype(np.float64)
    if token_bitmask is not None:
        values[~unpack_bitmask(token_bitmask, logits.shape[1])] = -np.inf
    return values


@np.errstate(all="ignore")
def compute_logprobs(values: np.ndarray, filters: Filters) -> np.ndarray:
    """Returns the log-probabilities of the logits `values` after `filters`.

    A row with a NaN or +inf, or with no logit above -inf, is all NaN.
    """
    temperature, top_p, min_p = (
        np.asarray(setting, np.float32).astype(np.float64).reshape(-1, 1)
        for setting in (filters.temperature, filters.top_p, filters.min_p)
    )
    top_k = np.where(temperature == 0, 1, np.reshape(filters.top_k, (-1, 1)))
    order = np.argsort(-values, axis=1, kind="stable")
    max_logits = values.max(axis=1, keepdims=True, initial=-np.inf)
    log_weights = (np.take_along_axis(values, order, axis=1) - max_logits) / temperature.clip(
        2**-64, 2**64
    )
    in_top_k = (top_k <= 0) | (np.arange(values.shape[1]) < top_k)
    is_kept = in_top_k & (log_weights >= np.log(min_p))

    in_total = {"min_p_first": is_kept, "min_p_last": in_top_k, "joint": np.True_}
    weights = np.where(in_total[filters.filter_order], np.exp(log_weights), 0)
    weight_above = weights.cumsum(axis=1) - weights
    top_p_weight = top_p * weights.sum(axis=1, keepdims=True)
    # The margin exceeds the rounding error: top_p = 0.3 keeps three of ten equal tokens.
    is_kept &= (top_p == 1) | (weight_above < top_p_weight * (1 - 2**-21)) | (weight_above == 0)
    if filters.truncate_top_p:
        is_truncated = (top_p < 1) & (weight_above > 0) & (weight_above + weights > top_p_weight)
        log_weights = np.where(is_truncated, np.log(top_p_weight - weight_above), log_weights)

    log_weights = np.where(is_kept, log_weights, -np.inf)
    sorted_logprobs = log_weights - np.log(np.exp(log_weights).sum(axis=1, keepdims=True))
    logprobs = np.empty_like(values)
    np.put_along_axis(
        logprobs, order, np.where(np.isfinite(max_logits), sorted_logprobs, np.nan), axis=1
    )
    return logprobs


def compute_probabilities(
    logits: np.ndarray, filters: Filters, token_bitmask: np.ndarray | None = None
) -> np.ndarray:
    """The distribution of `sample`, as float64 `[B, V]`. A row that gives -1 is all zero."""
    return np.nan_to_num(np.exp(compute_logprobs(mask_logits(logits, token_bitmask), filters)))
