"""Bias rules and penalties."""

from typing import NamedTuple

import numpy as np

from serveops.reference import faults
from serveops.reference.checks import MAX_INT32, Checks
from serveops.reference.requests import Requests, read_float32, read_logits_shape
from serveops.reference.vocab import make_column_lookup

_MAX_FLOAT32 = np.finfo(np.float32).max


class _Rows(NamedTuple):
    """The history and the settings of each row of logits."""

    ids: np.ndarray
    prompts: np.ndarray
    totals: np.ndarray
    repetition: np.ndarray
    frequency: np.ndarray
    presence: np.ndarray


def _read_rows(
    requests: Requests,
    history: tuple[np.ndarray, np.ndarray, np.ndarray],
    tensors: tuple[np.ndarray | None, ...],
    scalars: tuple[float, ...],
) -> _Rows:
    checks, (token_ids, prompt_lens, total_lens) = requests.check, history
    checks.expect_rank("token_ids", token_ids, 2, 2, "[B, L]")
    if token_ids.shape[1] > MAX_INT32:
        checks.reject_shape("token_ids", token_ids, "fewer than 2^31 columns")
    ids = checks.read_ints("token_ids", requests.read_table("token_ids", token_ids))
    prompt_lengths = requests.read_table(
        "prompt_lens", checks.read_per_row_ints("prompt_lens", prompt_lens)
    )
    total_lengths = checks.read_per_row_ints("total_lens", total_lens, len(ids))
    requests.fault_conditions += [
        ("kTotalLength", (total_lengths < 0) | (total_lengths > ids.shape[1]), total_lengths),
        (
            "kPromptLength",
            (prompt_lengths < 0) | (prompt_lengths > total_lengths),
            prompt_lengths,
        ),
    ]

    def is_positive_finite(values: np.ndarray) -> np.ndarray:
        return (values > 0) & np.isfinite(values)

    return _Rows(
        ids,
        prompt_lengths,
        total_lengths,
        requests.read_real_setting(
            "repetition", tensors[0], scalars[0], "kRepetition", is_positive_finite
        ),
        requests.read_real_setting("frequency", tensors[1], scalars[1], "kFrequency", np.isfinite),
        requests.read_real_setting("presence", tensors[2], scalars[2], "kPresence", np.isfinite),
    )


def _find_first_fault_per_row(
    code: str, is_invalid: np.ndarray, values: np.ndarray
) -> faults.FaultCondition:
    invalid_values = np.zeros(len(is_invalid), values.dtype)
    row, column = (indices[::-1] for indices in is_invalid.nonzero())
    invalid_values[row] = values[row, column]
    return code, is_invalid.sum(axis=1) > 0, invalid_values


@np.errstate(all="ignore")
def _apply_penalties(logits: np.ndarray, rows: _Rows, is_valid: np.ndarray) -> None:
    ids, vocab_size = rows.ids, logits.shape[1]
    is_history_token = (
        (np.arange(ids.shape[1]) < rows.totals[:, None]) & (ids >= 0) & (ids < vocab_size)
    )
    row, position = (is_history_token & is_valid[:, None]).nonzero()
    flat_indices, inverse_indices = np.unique(
        row * vocab_size + ids[row, position], return_inverse=True
    )
    output_counts = np.bincount(inverse_indices, position >= rows.prompts[row]).astype(np.float32)
    row, token = np.divmod(flat_indices, max(vocab_size, 1))
    old_logits, factors = logits[row, token], rows.repetition[row]
    new_logits = np.where(old_logits > 0, old_logits / factors, old_logits * factors).clip(
        max=_MAX_FLOAT32
    )
    penalty = (rows.frequency[row] * output_counts + rows.presence[row]).clip(min=-_MAX_FLOAT32)
    new_logits = np.where(output_counts > 0, new_logits - penalty, new_logits).clip(
        max=_MAX_FLOAT32
    )
    logits[row, token] = np.where(np.isfinite(old_logits), new_logits, old_logits)


def apply_penalties_(
    logits: np.ndarray,
    token_ids: np.ndarray,
    prompt_lens: np.ndarray,
    total_lens: np.ndarray,
    repetition_tensor: np.ndarray | None,
    frequency_tensor: np.ndarray | None,
    presence_tensor: np.ndarray | None,
    repetition: float,
    frequency: float,
    presence: float,
) -> None:
    checks = Checks("apply_penalties_")
    batch_size, _ = read_logits_shape(checks, logits)
    checks.expect_writable_array("logits", logits)
    requests = Requests(checks, None, batch_size)
    tensors = repetition_tensor, frequency_tensor, presence_tensor
    history = token_ids, prompt_lens, total_lens
    batch_rows = _read_rows(requests, history, tensors, (repetition, frequency, presence))
    _apply_penalties(logits, batch_rows, requests.report_faults())


class _Rules(NamedTuple):
    """The bias rules of each row of logits."""

    sequences: np.ndarray
    values: np.ndarray
    until: np.ndarray


def _read_rules(
    requests: Requests,
    sequences: np.ndarray | None,
    values: np.ndarray | None,
    until: np.ndarray | None,
) -> _Rules:
    checks = requests.check
    if sequences is None and values is None and until is None:
        empty_table = np.zeros((len(requests.ids), 0), np.int64)
        return _Rules(empty_table[..., None], empty_table.astype(np.float32), empty_table)
    if sequences is None or values is None:
        missing_name = "bias_sequences" if sequences is None else "bias_values"
        checks.reject_argument(
            f"bias rules need both bias_sequences and bias_values, got None for {missing_name}"
        )
    checks.expect_rank("bias_sequences", sequences, 3, 3, "[R, S, G]")
    if values.shape != sequences.shape[:2]:
        expected = f"the leading sizes of bias_sequences, {list(sequences.shape)}"
        checks.reject_shape("bias_values", values, expected)
    until = np.broadcast_to(2**62, values.shape) if until is None else until
    if until.shape != values.shape:
        checks.reject_shape("bias_until", until, f"the shape of bias_values, {list(values.shape)}")
    # Only the selected rows are converted, so the time does not depend on R.
    return _Rules(
        checks.read_ints("bias_sequences", requests.read_table("bias_sequences", sequences)),
        read_float32(checks, "bias_values", requests.read_table("bias_values", values)),
        checks.read_ints("bias_until", requests.read_table("bias_until", until)),
    )


@np.errstate(all="ignore")
def _add_bias(logit: np.float32, value: np.float32) -> np.float32:
    if value == -np.inf:
        return value
    return min(logit + value, _MAX_FLOAT32) if np.isfinite(logit) else logit


def adjust_logits(
    logits: np.ndarray,
    token_ids: np.ndarray,
    prompt_lens: np.ndarray,
    total_lens: np.ndarray,
    repetition_tensor: np.ndarray | None,
    frequency_tensor: np.ndarray | None,
    presence_tensor: np.ndarray | None,
    repetition: float,
    frequency: float,
    presence: float,
    bias_sequences: np.ndarray | None,
    bias_values: np.ndarray | None,
    bias_until: np.ndarray | None,
    rows: np.ndarray | None,
    sharded: bool,
    *shard: int,
) -> np.ndarray:
    checks = Checks("adjust_logits")
    batch_size, vocab_size = read_logits_shape(checks, logits)
    get_columns = make_column_lookup(checks, logits, shard if sharded else (0, vocab_size, 0, 0, 0))
    vocab_size = MAX_INT32 if sharded else vocab_size
    requests = Requests(checks, rows, batch_size)
    tensors = repetition_tensor, frequency_tensor, presence_tensor
    history = token_ids, prompt_lens, total_lens
    batch_rows = _read_rows(requests, history, tensors, (repetition, frequency, presence))
    rules = _read_rules(requests, bias_sequences, bias_values, bias_until)

    # A rule's length runs to its last token that is not -1. The leading -1 covers G = 0.
    padded_sequences = np.pad(rules.sequences, ((0, 0), (0, 0), (1, 0)), constant_values=-1)
    lengths = ((padded_sequences != -1) * np.arange(padded_sequences.shape[2])).max(axis=2)
    last_ids = np.take_along_axis(padded_sequences, lengths[..., None], axis=2)[..., 0]
    out_of_range = (last_ids < -1) | (last_ids >= vocab_size)
    is_invalid = out_of_range | ((lengths > 0) & ~(rules.values < np.inf))
    first_invalid = is_invalid & (is_invalid.cumsum(axis=1) == 1)
    is_valid = requests.report_faults(
        _find_first_fault_per_row("kToken", first_invalid & out_of_range, last_ids),
        _find_first_fault_per_row("kBias", first_invalid, rules.values),
    )

    out = np.where(requests.is_present[:, None], logits.astype(np.float32), np.float32(0))
    is_active = (
        is_valid[:, None] & (lengths > 0) & ~is_invalid & (batch_rows.totals[:, None] < rules.until)
    )
    for row, rule in zip(*is_active.nonzero(), strict=True):
        sequence = rules.sequences[row, rule]
        context_ids = batch_rows.ids[row, : batch_rows.totals[row]]
        *prefix, last_id = sequence[sequence != -1].tolist()
        context_ids = context_ids[context_ids != -1]
        column = get_columns(np.array([last_id]))[0]
        if column >= 0 and context_ids[max(len(context_ids) - len(prefix), 0) :].tolist() == prefix:
            out[row, column] = _add_bias(out[row, column], rules.values[row, rule])
    _apply_penalties(out, batch_rows._replace(ids=get_columns(batch_rows.ids)), is_valid)
    return out
