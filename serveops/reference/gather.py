import math

import numpy as np

from serveops.reference import faults
from serveops.reference.checks import Checks


def take_rows(
    source: np.ndarray, rows: np.ndarray, is_valid: np.ndarray, fill: object = None
) -> np.ndarray:
    """`source[rows]` where `is_valid`, and elsewhere `fill` or zero bits."""
    out = np.zeros(rows.shape + source.shape[1:], source.dtype)
    if fill is not None:
        out[...] = fill
    out[is_valid] = source[rows[is_valid]]
    return out


def batch_gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    checks = Checks("batch_gather")
    checks.expect_rank("x", x, 1, None, "[batch..., G, inner...]")
    indices = checks.read_ints("indices", indices)
    checks.expect_rank("indices", indices, 1, x.ndim, "[batch..., K], of no higher rank than x")
    axis = indices.ndim - 1
    if indices.shape[:axis] != x.shape[:axis]:
        checks.reject_shape("indices", indices, f"the leading sizes of x, {list(x.shape)}")
    checks.expect_result_fits(indices.size, math.prod(x.shape[axis + 1 :]))

    is_in_range = (indices >= 0) & (indices < x.shape[axis])
    index_fault = ("kIndex", (~is_in_range & (indices != -1)).ravel(), indices.ravel())
    faults.report_rows(checks.op, index_fault, per_row=indices.shape[-1] if axis else 1)
    out = np.zeros(indices.shape + x.shape[axis + 1 :], x.dtype)
    out[is_in_range] = x[(*is_in_range.nonzero()[:axis], indices[is_in_range])]
    return out


def gather_last_token(values: np.ndarray, cu_seqlens: np.ndarray) -> np.ndarray:
    checks = Checks("gather_last_token")
    checks.expect_rank("values", values, 1, None, "[N, ...]")
    boundaries = checks.read_cu_seqlens("cu_seqlens", cu_seqlens)
    checks.expect_result_fits(len(boundaries) - 1, *values.shape[1:])

    starts, ends, invalid_span = faults.clamp_spans(boundaries, len(values))
    faults.report_rows(checks.op, invalid_span)
    return take_rows(values, ends - 1, (ends > starts) & ~invalid_span[1])


def rebuild_padding(
    tmp_out: np.ndarray,
    cu_seqlens_q: np.ndarray,
    seq_len_this_time: np.ndarray,
    seq_lens_decoder: np.ndarray,
    seq_lens_encoder: np.ndarray,
    batch_id_per_token_output: np.ndarray | None,
    cu_seqlens_q_output: np.ndarray | None,
) -> np.ndarray:
    checks = Checks("rebuild_padding")
    checks.expect_rank("tmp_out", tmp_out, 2, 2, "[N, D]")
    starts = checks.read_cu_seqlens("cu_seqlens_q", cu_seqlens_q)[:-1]
    step_lengths, decoder_lengths, encoder_lengths = (
        checks.read_first_rows(name, checks.read_per_row_ints(name, lengths), len(starts))
        for name, lengths in (
            ("seq_len_this_time", seq_len_this_time),
            ("seq_lens_decoder", seq_lens_decoder),
            ("seq_lens_encoder", seq_lens_encoder),
        )
    )
    slots = first_rows = np.arange(len(starts))
    if cu_seqlens_q_output is not None:
        name = "cu_seqlens_q_output"
        output_starts = checks.read_first_rows(
            name, checks.read_per_row_ints(name, cu_seqlens_q_output), len(starts)
        )
    if batch_id_per_token_output is not None:
        if cu_seqlens_q_output is None:
            checks.reject_argument(
                "cu_seqlens_q_output must be given with batch_id_per_token_output, got None"
            )
        slots = checks.read_per_row_ints("batch_id_per_token_output", batch_id_per_token_output)
        first_rows = output_starts

    is_valid_slot = (slots >= 0) & (slots < len(starts))
    start, first_row, step_lengths, decoder_lengths, encoder_lengths = (
        take_rows(slot_values, slots, is_valid_slot)
        for slot_values in (starts, first_rows, step_lengths, decoder_lengths, encoder_lengths)
    )
    rows = start + np.where(
        encoder_lengths > 0, encoder_lengths - 1, np.arange(len(slots)) - first_row
    )
    is_active = (step_lengths > 0) & ((decoder_lengths != 0) | (encoder_lengths != 0))
    is_in_range = (rows >= 0) & (rows < len(tmp_out))
    faults.report_rows(
        checks.op,
        ("kSourceRow", slots >= len(starts), slots),
        ("kTokenRow", is_active & ~is_in_range, rows),
    )
    return take_rows(tmp_out, rows, is_active & is_in_range)
