"""The LM head. `lm_head` computes every logit in float64, which satisfies its guarantee."""

import numpy as np

from serveops.reference.checks import MAX_INT32, Checks
from serveops.reference.faults import report_rows

MAX_K = 1024
_FLOAT32 = np.finfo(np.float32)


def _read_matrix(checks: Checks, name: str, array: np.ndarray, shape: str) -> np.ndarray:
    is_accepted = array.dtype.name in ("float32", "float16", "bfloat16")
    checks.expect_dtype(name, array, is_accepted, "float32, float16 or bfloat16")
    checks.expect_rank(name, array, 2, 2, shape)
    return np.ascontiguousarray(array, np.float64)


def _round_up_to_float32(values: np.ndarray) -> np.ndarray:
    return (values * (1 + 2**-16) + float(_FLOAT32.tiny)).astype(np.float32)


@np.errstate(invalid="ignore")
def quantize_lm_head(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    op = "quantize_lm_head"
    values = _read_matrix(Checks(op), "weight", weight, "[V, D]")
    vocab_size, hidden_size = values.shape
    flat_values = values.astype(np.float32).ravel()
    report_rows(op, ("kWeight", ~np.isfinite(flat_values), flat_values), per_row=hidden_size)

    means = (values.sum(0) / max(vocab_size, 1)).astype(np.float32)
    deviations = values - means
    rms = np.sqrt((deviations**2).sum(0) / max(vocab_size, 1))
    column_scales = np.fmin(np.fmax(rms, _FLOAT32.tiny), _FLOAT32.max).astype(np.float32)
    normalized_values = np.where(np.isfinite(means), deviations / column_scales, 0)

    # A row's dot product with any int8 vector must fit in int32.
    max_code = min(127, MAX_INT32 // (128 * max(hidden_size, 1)))
    scales = _round_up_to_float32(np.abs(normalized_values).max(1, initial=0) / max(max_code, 1))
    codes = np.rint(normalized_values / scales[:, None]).clip(-max_code, max_code)
    error_norms = _round_up_to_float32(
        np.linalg.norm(normalized_values - codes * scales[:, None], axis=1)
    )
    return (
        np.pad(codes.astype(np.int8), ((0, 0), (0, -hidden_size % 64))),
        np.stack([scales, error_norms], 1),
        np.stack([means, column_scales], 1),
    )


@np.errstate(invalid="ignore", over="ignore")
def lm_head(
    hidden: np.ndarray,
    weight: np.ndarray,
    codes: np.ndarray,
    token_stats: np.ndarray,
    column_stats: np.ndarray,
    k: int,
) -> np.ndarray:
    checks = Checks("lm_head")
    hidden_states = _read_matrix(checks, "hidden", hidden, "[B, D]")
    matrix = _read_matrix(checks, "weight", weight, "[V, D]")
    if hidden_states.shape[1] != matrix.shape[1]:
        checks.reject_shape("hidden", hidden, f"{matrix.shape[1]} columns, as weight has")
    checks.expect_in_range("k", k, 1, min(len(matrix), MAX_K))

    logits = np.full((len(hidden_states), len(matrix)), np.nan, np.float32)
    if np.isfinite(column_stats).all():
        # One row at a time, since a matrix product's summation order depends on the batch.
        for row in np.flatnonzero(np.isfinite(hidden_states).all(1)):
            logits[row] = matrix @ hidden_states[row]
    return logits
