"""`sample`, `top_logprobs` and `sampling_mask` in NumPy."""

import numpy as np

from serveops.reference.checks import MAX_INT32, Checks
from serveops.reference.filters import FILTER_ORDERS, Filters, compute_logprobs, mask_logits
from serveops.reference.gumbel_max import compute_gumbel_noise, derive_row_seeds
from serveops.reference.requests import Requests, read_logits_shape

_PACKING_HINT = (
    "; pad a mask of tokens to a multiple of 32 columns, and pack it with "
    'np.packbits(mask, axis=1, bitorder="little").view(np.int32)'
)


def _read_filters(
    requests: Requests,
    tensors: tuple[np.ndarray | None, ...],
    scalars: tuple[float, int, float, float],
    filter_order: int,
    truncate_top_p: bool,
) -> Filters:
    def is_fraction(values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values <= 1)

    return Filters(
        requests.read_real_setting(
            "temperature",
            tensors[0],
            scalars[0],
            "kTemperature",
            lambda temperature: temperature >= 0,
        ),
        requests.read_int_setting("top_k", tensors[1], scalars[1]),
        requests.read_real_setting("top_p", tensors[2], scalars[2], "kTopP", is_fraction),
        requests.read_real_setting("min_p", tensors[3], scalars[3], "kMinP", is_fraction),
        FILTER_ORDERS[filter_order],
        truncate_top_p,
    )


def _check_bitmask(
    checks: Checks, mask: np.ndarray | None, batch_size: int, vocab_size: int
) -> None:
    if mask is None:
        return
    if mask.dtype != np.int32:
        raise TypeError(
            f"{checks.op}: token_bitmask must be int32, got {mask.dtype}{_PACKING_HINT}"
        )
    checks.expect_rank("token_bitmask", mask, 2, 2, "[B, ceil(V / 32)]")
    if len(mask) != batch_size:
        checks.reject_shape("token_bitmask", mask, f"{batch_size} rows")
    if vocab_size > 1 and (mask.shape[1] >= vocab_size or mask.shape[1] > max(vocab_size // 2, 32)):
        checks.reject_argument(
            "token_bitmask must hold 32 tokens in each word, but has shape "
            f"{list(mask.shape)} for {vocab_size} tokens{_PACKING_HINT}"
            f". If it is packed, pass mask[:, :{-(-vocab_size // 32)}]"
        )


def sample(
    logits: np.ndarray,
    seeds_tensor: np.ndarray | None,
    steps_tensor: np.ndarray | None,
    temperature_tensor: np.ndarray | None,
    top_k_tensor: np.ndarray | None,
    top_p_tensor: np.ndarray | None,
    min_p_tensor: np.ndarray | None,
    token_bitmask: np.ndarray | None,
    seed: int,
    step: int,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    rows: np.ndarray | None,
    filter_order: int,
    truncate_top_p: bool,
) -> np.ndarray:
    checks = Checks("sample")
    batch_size, vocab_size = read_logits_shape(checks, logits)
    _check_bitmask(checks, token_bitmask, batch_size, vocab_size)
    requests = Requests(checks, rows, batch_size)
    tensors = temperature_tensor, top_k_tensor, top_p_tensor, min_p_tensor
    scalars = temperature, top_k, top_p, min_p
    filters = _read_filters(requests, tensors, scalars, filter_order, truncate_top_p)
    seeds = requests.read_int_setting("seeds", seeds_tensor, seed)
    if seeds_tensor is None or seeds_tensor.size == 1:
        seeds = derive_row_seeds(seeds, requests.ids)
    steps = Requests(checks, None, batch_size).read_int_setting("steps", steps_tensor, step)
    is_active = requests.report_faults()
    if vocab_size == 0:
        return np.full(batch_size, -1)

    logprobs = compute_logprobs(mask_logits(logits, token_bitmask), filters)
    scores = logprobs + compute_gumbel_noise(seeds, steps, np.arange(vocab_size))
    return np.where(is_active & ~np.isnan(scores[:, 0]), scores.argmax(axis=1), -1)


def top_logprobs(
    logits: np.ndarray,
    tokens: np.ndarray,
    k: int,
    temperature_tensor: np.ndarray | None,
    top_k_tensor: np.ndarray | None,
    top_p_tensor: np.ndarray | None,
    min_p_tensor: np.ndarray | None,
    token_bitmask: np.ndarray | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    rows: np.ndarray | None,
    filter_order: int,
    truncate_top_p: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    checks = Checks("top_logprobs")
    batch_size, vocab_size = read_logits_shape(checks, logits)
    _check_bitmask(checks, token_bitmask, batch_size, vocab_size)
    requests = Requests(checks, rows, batch_size)
    tensors = temperature_tensor, top_k_tensor, top_p_tensor, min_p_tensor
    scalars = temperature, top_k, top_p, min_p
    filters = _read_filters(requests, tensors, scalars, filter_order, truncate_top_p)
    tokens = checks.read_per_row_ints("tokens", tokens, batch_size)
    checks.expect_in_range("k", k, 0, min(vocab_size, 128))
    is_in_vocabulary = (tokens >= 0) & (tokens < vocab_size)
    is_active = requests.report_faults(("kToken", ~is_in_vocabulary & (tokens != -1), tokens))

    values = np.where(is_active[:, None], mask_logits(logits, token_bitmask), np.nan)
    is_valid = np.isfinite(values.max(axis=1, keepdims=True, initial=-np.inf))
    with np.errstate(over="ignore"):
        logprobs = compute_logprobs(values, filters).astype(np.float32)
    token_logprobs = np.full(batch_size, -np.inf, np.float32)
    token_logits = np.full((batch_size, 1), np.nan)
    token_logprobs[is_in_vocabulary] = logprobs[is_in_vocabulary, tokens[is_in_vocabulary]]
    token_logits[is_in_vocabulary, 0] = values[is_in_vocabulary, tokens[is_in_vocabulary]]
    order = np.argsort(-values, axis=1, kind="stable")[:, :k]
    ranks = (is_valid & (values >= token_logits)).sum(axis=1)
    top_ids = np.where(is_valid, order, -1)
    return token_logprobs, ranks, top_ids, np.take_along_axis(logprobs, order, axis=1)


def sampling_mask(
    logits: np.ndarray,
    max_ids: int,
    temperature_tensor: np.ndarray | None,
    top_k_tensor: np.ndarray | None,
    top_p_tensor: np.ndarray | None,
    min_p_tensor: np.ndarray | None,
    token_bitmask: np.ndarray | None,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    rows: np.ndarray | None,
    filter_order: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    checks = Checks("sampling_mask")
    batch_size, vocab_size = read_logits_shape(checks, logits)
    _check_bitmask(checks, token_bitmask, batch_size, vocab_size)
    requests = Requests(checks, rows, batch_size)
    tensors = temperature_tensor, top_k_tensor, top_p_tensor, min_p_tensor
    scalars = temperature, top_k, top_p, min_p
    filters = _read_filters(requests, tensors, scalars, filter_order, truncate_top_p=False)
    checks.expect_in_range("max_ids", max_ids, 0, MAX_INT32)
    checks.expect_result_fits(batch_size, max_ids)
    is_active = requests.report_faults()

    with np.errstate(over="ignore"):
        logprobs = compute_logprobs(mask_logits(logits, token_bitmask), filters).astype(np.float32)
    is_kept = is_active[:, None] & np.isfinite(logprobs)
    packed_bits = np.packbits(
        np.pad(is_kept, ((0, 0), (0, -vocab_size % 32))), axis=1, bitorder="little"
    )
    positions = is_kept.cumsum(axis=1) - 1
    id_rows, kept_ids = np.nonzero(is_kept & (positions < max_ids))
    ids = np.full((batch_size, max_ids), -1, np.int32)
    ids[id_rows, positions[id_rows, kept_ids]] = kept_ids
    return (
        np.ascontiguousarray(packed_bits).view(np.int32),
        is_kept.sum(axis=1, dtype=np.int32),
        ids,
    )
