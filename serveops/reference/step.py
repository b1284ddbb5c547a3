"""The decode step, one slot at a time."""

import numpy as np

from serveops.reference import faults
from serveops.reference.checks import MAX_INT32, MAX_INT64, Checks

_MAX_NGRAM = 1024
_STOP, _LENGTH, _ERROR = 1, 2, 3


def pack_step(
    token_ids: np.ndarray,
    computed_lens: np.ndarray,
    total_lens: np.ndarray,
    quotas_tensor: np.ndarray | None,
    block_table: np.ndarray,
    draft_lens: np.ndarray | None,
    quota: int,
    block_size: int,
    capacity: int,
    width: int,
    vocab_size: int,
) -> tuple[np.ndarray, ...]:
    checks = Checks("pack_step")
    computed_lengths, total_lengths = _read_lengths(checks, token_ids, computed_lens, total_lens)
    slot_count, max_length = token_ids.shape
    quotas = np.array(quota) if quotas_tensor is None else checks.read_ints("quotas", quotas_tensor)
    if quotas.size == 1 and quotas.ndim <= 2:
        quotas = np.full(slot_count, quotas.item())
    quotas = checks.read_per_row_ints("quotas", quotas, slot_count)
    table = checks.read_ints("block_table", block_table)
    checks.expect_rank("block_table", table, 2, 2, "[R, M]")
    if len(table) != slot_count:
        checks.reject_shape("block_table", table, f"{slot_count} rows")
    draft_lengths = np.zeros(slot_count, np.int64) if draft_lens is None else draft_lens
    draft_lengths = checks.read_per_row_ints("draft_lens", draft_lengths, slot_count)
    if quotas_tensor is None and quota < 0:
        raise ValueError(f"{checks.op}: quotas must be 0 or more, got {quota}")
    checks.expect_in_range("block_size", block_size, 1, MAX_INT32)
    checks.expect_in_range("capacity", capacity, 0, MAX_INT32)
    checks.expect_in_range("width", width, 1, MAX_INT32 // max(slot_count, 1))
    checks.expect_in_range("vocab_size", vocab_size, 1, MAX_INT32)

    ids, positions = np.zeros(capacity, token_ids.dtype), np.zeros(capacity, np.int64)
    slots, sources = np.full(capacity, -1, np.int64), np.full(capacity, -1, np.int64)
    batch_ids, cu_seqlens = np.full(capacity, -1, np.int32), np.zeros(slot_count + 1, np.int32)
    kv_lens, logit_lens = np.zeros(slot_count, np.int32), np.zeros(slot_count * width, np.int32)
    logit_indices, logit_rows = (np.full(slot_count * width, -1, np.int32) for _ in range(2))
    requested_count = 0
    for row, (first_column, total_length, slot_quota, draft_length) in enumerate(
        zip(computed_lengths, total_lengths, quotas.tolist(), draft_lengths.tolist(), strict=True)
    ):
        start = cu_seqlens[row + 1] = cu_seqlens[row]
        end = (
            first_column
            if first_column == total_length
            else min(total_length + draft_length, first_column + slot_quota)
        )
        error = (
            _find_length_error(first_column, total_length, max_length)
            or _format_error(slot_quota < 0, "kQuota", slot_quota)
            or _format_error(
                not 0 <= draft_length < width
                or (first_column < total_length > max_length - draft_length),
                "kDraftLength",
                draft_length,
            )
            or _find_block_error(table[row], first_column, end, block_size)
        )
        if not error:
            error = _format_error(
                requested_count <= capacity < requested_count + end - first_column,
                "kCapacity",
                requested_count + end - first_column,
            )
            requested_count += end - first_column
        if error:
            faults.report_fault(checks.op, row, error)
        if error or requested_count > capacity or end == first_column:
            continue

        columns, packed_slice = np.arange(first_column, end), slice(start, requested_count)
        chunk = token_ids[row, first_column:end]
        ids[packed_slice] = np.where(
            (columns < total_length) | ((chunk >= 0) & (chunk < vocab_size)), chunk, 0
        )
        positions[packed_slice], batch_ids[packed_slice] = columns, row
        slots[packed_slice] = table[row, columns // block_size] * block_size + columns % block_size
        sources[packed_slice] = row * max_length + columns
        cu_seqlens[row + 1], kv_lens[row] = requested_count, end
        for logit_row, column in enumerate(range(total_length - 1, end), row * width):
            logit_indices[logit_row] = start + (column - first_column)
            logit_rows[logit_row], logit_lens[logit_row] = row, column + 1
    per_token = ids, positions, slots, sources, batch_ids
    return *per_token, cu_seqlens, kv_lens, logit_indices, logit_rows, logit_lens


def append_tokens_(
    token_ids: np.ndarray,
    computed_lens: np.ndarray,
    total_lens: np.ndarray,
    sampled: np.ndarray,
    kv_lens: np.ndarray,
    max_lens: np.ndarray,
    stop_ids: np.ndarray | None,
    stop_sequences: np.ndarray | None,
    prompt_lens: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    checks = Checks("append_tokens_")
    computed_lengths, total_lengths = _read_lengths(checks, token_ids, computed_lens, total_lens)
    slot_count, max_length = token_ids.shape
    samples = _read_samples(checks, sampled, slot_count)
    ends = checks.read_per_row_ints("kv_lens", kv_lens, slot_count).tolist()
    length_limits = (
        checks.read_per_row_ints("max_lens", max_lens, slot_count).clip(None, max_length).tolist()
    )
    if stop_sequences is not None and prompt_lens is None:
        checks.reject_argument(
            "stop_sequences requires prompt_lens, since a sequence must lie in the output, got None"
        )
    stop_ids = np.empty(0, np.int64) if stop_ids is None else np.atleast_1d(stop_ids)
    stop_sequences = np.empty((0, 0), np.int64) if stop_sequences is None else stop_sequences
    prompt_lens = np.zeros(slot_count, np.int64) if prompt_lens is None else prompt_lens
    slot_stop_ids = _read_stop_table(checks, "stop_ids", stop_ids, slot_count, 1, "[S] or [R, S]")
    slot_sequences = _read_stop_table(
        checks, "stop_sequences", stop_sequences, slot_count, 2, "[S, N] or [R, S, N]"
    )
    prompt_lengths = checks.read_per_row_ints("prompt_lens", prompt_lens, slot_count)
    # The prompt lengths count as 0 if there are no stop sequences.
    prompt_lengths = (prompt_lengths * (slot_sequences.shape[1] > 0)).tolist()
    _expect_exclusive_memory(
        checks,
        {"token_ids": token_ids, "computed_lens": computed_lens, "total_lens": total_lens},
        {
            "sampled": sampled,
            "kv_lens": kv_lens,
            "max_lens": max_lens,
            "stop_ids": stop_ids,
            "stop_sequences": stop_sequences,
            "prompt_lens": prompt_lens,
        },
    )

    tokens, finish = np.full(samples.shape, -1, np.int64), np.zeros(slot_count, np.int32)
    accepted_by_slot = {}
    for row in np.flatnonzero(ends).tolist():
        total_length, end = total_lengths[row], ends[row]
        sample_count = max(end - total_length + 1, 0)
        is_kv_len_valid = total_length > computed_lengths[row] <= end <= max_length
        error = (
            _find_length_error(computed_lengths[row], total_length, max_length)
            or _format_error(not is_kv_len_valid, "kKvLength", end)
            or _format_error(sample_count > samples.shape[1], "kSampleCount", sample_count)
            or _format_error(
                not 0 <= prompt_lengths[row] <= total_length, "kPromptLength", prompt_lengths[row]
            )
        )
        if not error:
            sequences = [*slot_stop_ids[row, :, None], *slot_sequences[row]]
            accepted_tokens, reason = _verify_samples(
                samples[row, :sample_count],
                token_ids[row, total_length:end],
                length_limits[row] - total_length,
                _remove_padding(token_ids[row, prompt_lengths[row] : total_length]),
                [_remove_padding(sequence) for sequence in sequences],
            )
            invalid_tokens = [
                token
                for token in accepted_tokens
                if not 0 <= token <= np.iinfo(token_ids.dtype).max
            ]
            error = (invalid_tokens and faults.format_error("kToken", invalid_tokens[0])) or None
        if error:
            faults.report_fault(checks.op, row, error)
        else:
            accepted_by_slot[row], finish[row] = accepted_tokens, reason

    for row, accepted_tokens in accepted_by_slot.items():
        total_length = total_lengths[row] + len(accepted_tokens)
        tokens[row, : len(accepted_tokens)] = token_ids[row, total_lengths[row] : total_length] = (
            accepted_tokens
        )
        total_lens[row] = total_length
        computed_lens[row] = total_length if finish[row] else min(ends[row], total_length - 1)
    return tokens, finish


def _remove_padding(ids: np.ndarray) -> list[int]:
    return list(ids[ids != -1].tolist())


def _verify_samples(
    samples: np.ndarray,
    drafts: np.ndarray,
    free_column_count: int,
    output: list[int],
    stop_sequences: list[list[int]],
) -> tuple[list[int], int]:
    """Returns the samples that one slot appends, and its `Finish` value."""
    accepted_tokens: list[int] = []
    for token, draft in zip(samples.tolist(), [*drafts.tolist(), None], strict=False):
        if free_column_count <= 0:
            return accepted_tokens, _LENGTH
        if token == -1:
            return accepted_tokens, _ERROR
        accepted_tokens.append(token)
        output.append(token)
        if any(
            stop_sequence and output[-len(stop_sequence) :] == stop_sequence
            for stop_sequence in stop_sequences
        ):
            return accepted_tokens, _STOP
        if len(accepted_tokens) == free_column_count:
            return accepted_tokens, _LENGTH
        if token != draft:
            break
    return accepted_tokens, 0


def ngram_draft_(
    token_ids: np.ndarray,
    computed_lens: np.ndarray,
    total_lens: np.ndarray,
    max_lens: np.ndarray,
    k: int,
    min_n: int,
    max_n: int,
) -> np.ndarray:
    checks = Checks("ngram_draft_")
    computed_lengths, total_lengths = _read_lengths(checks, token_ids, computed_lens, total_lens)
    slot_count, max_length = token_ids.shape
    length_limits = (
        checks.read_per_row_ints("max_lens", max_lens, slot_count).clip(None, max_length).tolist()
    )
    checks.expect_in_range("k", k, 0, MAX_INT32)
    checks.expect_in_range("min_n", min_n, 1, _MAX_NGRAM)
    if not min_n <= max_n <= _MAX_NGRAM:
        checks.reject_argument(
            f"max_n must be between min_n ({min_n}) and {_MAX_NGRAM}, got {max_n}"
        )
    read_arguments = {
        "computed_lens": computed_lens,
        "total_lens": total_lens,
        "max_lens": max_lens,
    }
    _expect_exclusive_memory(checks, {"token_ids": token_ids}, read_arguments)

    decoding_rows = []
    for row, total_length in enumerate(total_lengths):
        if not 0 <= total_length <= max_length:
            faults.report_fault(checks.op, row, faults.format_error("kTotalLength", total_length))
        elif not 0 <= computed_lengths[row] <= max_length:
            faults.report_fault(
                checks.op, row, faults.format_error("kComputedLength", computed_lengths[row])
            )
        elif computed_lengths[row] == total_length - 1:
            decoding_rows.append(row)

    draft_lens = np.zeros(slot_count, np.int32)
    for row in decoding_rows:
        total_length = total_lengths[row]
        history = token_ids[row, :total_length]
        for ngram_length in range(min(max_n, total_length - 1), min_n - 1, -1):
            ngrams = np.lib.stride_tricks.sliding_window_view(history[:-1], ngram_length)
            starts = np.flatnonzero((ngrams == history[-ngram_length:]).all(axis=1))
            if len(starts):
                max_count = max(min(k, length_limits[row] - total_length - 1), 0)
                # The continuation repeats cyclically up to `max_count` tokens.
                drafts = np.resize(history[starts[-1] + ngram_length :], max_count)
                drafts = drafts[np.logical_and.accumulate(drafts >= 0)]
                token_ids[row, total_length : total_length + len(drafts)], draft_lens[row] = (
                    drafts,
                    len(drafts),
                )
                break
    return draft_lens


def _read_lengths(
    checks: Checks, token_ids: np.ndarray, computed_lens: np.ndarray, total_lens: np.ndarray
) -> tuple[list[int], list[int]]:
    """Returns the computed and the total lengths as Python ints, which cannot overflow."""
    checks.read_ints("token_ids", np.empty(0, token_ids.dtype))
    checks.expect_rank("token_ids", token_ids, 2, 2, "[R, L]")
    if max(token_ids.shape) > MAX_INT32:
        checks.reject_shape("token_ids", token_ids, "fewer than 2^31 rows and columns")
    return (
        checks.read_per_row_ints("computed_lens", computed_lens, len(token_ids)).tolist(),
        checks.read_per_row_ints("total_lens", total_lens, len(token_ids)).tolist(),
    )


def _read_stop_table(
    checks: Checks, name: str, table: np.ndarray, slot_count: int, rank: int, shape: str
) -> np.ndarray:
    """Returns `table` with a leading axis of `slot_count`. A table of `rank` axes is broadcast."""
    values = checks.read_ints(name, table)
    checks.expect_rank(name, table, rank, rank + 1, shape)
    if table.ndim > rank and len(table) != slot_count:
        checks.reject_shape(name, table, f"{slot_count} rows")
    return np.broadcast_to(values, (slot_count, *table.shape[-rank:]))


def _read_samples(checks: Checks, sampled: np.ndarray, slot_count: int) -> np.ndarray:
    values = checks.read_ints("sampled", sampled)
    checks.expect_rank("sampled", sampled, 1, 2, "[R * W] or [R, W]")
    if len(values) == slot_count:
        return values if values.ndim == 2 else values[:, None]
    if slot_count == 0 or len(values) % slot_count or values.shape[1:] not in ((), (1,)):
        checks.reject_shape("sampled", sampled, f"shape [R * W] or [R, W] with R = {slot_count}")
    return values.reshape(slot_count, len(values) // slot_count)


def _expect_exclusive_memory(
    checks: Checks, written_arrays: dict[str, np.ndarray], read_arrays: dict[str, np.ndarray]
) -> None:
    unchecked_arrays = {**written_arrays, **read_arrays}
    for name, array in written_arrays.items():
        checks.expect_writable_array(name, array)
        del unchecked_arrays[name]
        for other_name, other_array in unchecked_arrays.items():
            # A slot reads all lengths before writing any, so two length arguments may alias.
            may_be_same = name != "token_ids" and other_name in (
                "kv_lens",
                "max_lens",
                "prompt_lens",
            )
            if np.shares_memory(array, other_array) and not (
                may_be_same and _is_same_column(array, other_array)
            ):
                checks.reject_argument(
                    f"{name} is written, so it must not share memory with {other_name}"
                )


def _is_same_column(first_array: np.ndarray, second_array: np.ndarray) -> bool:
    same_start = (
        first_array.ctypes.data == second_array.ctypes.data
        and first_array.dtype == second_array.dtype
    )
    return same_start and (
        len(first_array) == 1 or first_array.strides[0] == second_array.strides[0]
    )


def _format_error(is_invalid: bool, code: str, value: int) -> str | None:
    return faults.format_error(code, value) if is_invalid else None


def _find_length_error(computed_length: int, total_length: int, max_length: int) -> str | None:
    if not 0 <= total_length <= max_length:
        return faults.format_error("kTotalLength", total_length)
    return _format_error(
        not 0 <= computed_length <= total_length, "kComputedLength", computed_length
    )


def _find_block_error(
    blocks: np.ndarray, start_column: int, end: int, block_size: int
) -> str | None:
    entries = (
        range(start_column // block_size, (end - 1) // block_size + 1) if end > start_column else ()
    )
    for entry in entries:
        block = int(blocks[entry]) if entry < len(blocks) else -1
        if block < 0 or (block + 1) * block_size - 1 > MAX_INT64:
            return faults.format_error("kBlock", entry)
    return None
