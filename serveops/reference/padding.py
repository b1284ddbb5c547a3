import numpy as np

from serveops.reference import faults
from serveops.reference.checks import MAX_ELEMENTS, MAX_INT32, Checks
from serveops.reference.gather import take_rows

type Arrays = tuple[np.ndarray, ...]


class Layout:
    """The packed index of each token, from `raw_lengths`. Reports invalid input values."""

    def __init__(
        self,
        op: str,
        padded_values: np.ndarray,
        raw_lengths: np.ndarray,
        capacity: int,
        *,
        limit: int | np.ndarray | None = None,
        row_map: np.ndarray | None = None,
        cum_offsets: np.ndarray | None = None,
        pad_left: bool = False,
    ) -> None:
        row_indices, width = np.arange(len(raw_lengths)), padded_values.shape[1]
        self.capacity = capacity
        self.lengths = raw_lengths.clip(0, width if limit is None else limit)
        self.source_rows = row_indices if row_map is None else row_map
        ends = self.lengths.cumsum()
        starts = ends - self.lengths

        is_valid_row = (self.source_rows >= 0) & (self.source_rows < len(padded_values))
        conditions = [
            ("kLength", self.lengths != raw_lengths, raw_lengths),
            (
                "kSourceRow",
                (raw_lengths > 0) & ~is_valid_row & (row_map is not None),
                self.source_rows,
            ),
            ("kCapacity", (starts <= capacity) & (ends > capacity), ends),
        ]
        if cum_offsets is not None:
            is_mismatch = np.diff(cum_offsets, prepend=0) != width - raw_lengths
            conditions.append(("kRunningSum", is_mismatch, cum_offsets))
        faults.report_rows(op, *conditions)

        boundaries = np.concatenate([[0], ends]).clip(max=capacity)
        first_columns = (width - self.lengths) * pad_left
        self.cu_seqlens = boundaries.astype(np.int32)
        self.row_offsets = (row_indices * width + first_columns - boundaries[:-1]).astype(np.int32)
        self.token_rows = row_indices.repeat(np.diff(boundaries))
        self.columns = np.arange(boundaries[-1]) + (first_columns - starts)[self.token_rows]

    def _append_tail(self, per_token: np.ndarray, tail_value: int) -> np.ndarray:
        tail_length = self.capacity - len(per_token)
        return np.pad(per_token.astype(np.int32), (0, tail_length), constant_values=tail_value)

    def get_batch_ids(self) -> np.ndarray:
        return self._append_tail(self.token_rows, -1)

    def get_padding_offsets(self) -> np.ndarray:
        return self._append_tail(self.row_offsets[self.token_rows], 0)

    def pack_values(self, padded_values: np.ndarray, fill: object) -> np.ndarray:
        out = np.full((self.capacity, *padded_values.shape[2:]), fill, padded_values.dtype)
        self.copy_rows(padded_values, out, np.ones(len(self.lengths), bool))
        return out

    def copy_rows(self, padded_values: np.ndarray, out: np.ndarray, row_mask: np.ndarray) -> None:
        row_mask = row_mask & (self.source_rows >= 0) & (self.source_rows < len(padded_values))
        token_indices = np.flatnonzero(row_mask[self.token_rows])
        out[token_indices] = padded_values[
            self.source_rows[self.token_rows[token_indices]], self.columns[token_indices]
        ]


def check_sizes(
    checks: Checks,
    name: str,
    padded_values: np.ndarray,
    batch_size: int,
    capacity_name: str,
    capacity: int,
) -> None:
    if max(batch_size, 1) * padded_values.shape[1] > MAX_INT32:
        checks.reject_argument(
            f"rows times columns of {name} must stay below 2^31, since offsets are int32, "
            f"got {batch_size} x {padded_values.shape[1]}"
        )
    checks.expect_in_range(capacity_name, capacity, 0, MAX_INT32)
    checks.expect_result_fits(capacity, *padded_values.shape[2:])


def check_ids(checks: Checks, input_ids: np.ndarray) -> None:
    checks.read_ints("input_ids", input_ids[(slice(0),) * input_ids.ndim])
    checks.expect_rank("input_ids", input_ids, 2, 2, "[R, M]")


def remove_padding(
    x: np.ndarray,
    seq_lens: np.ndarray,
    row_map: np.ndarray | None,
    capacity: int,
    pad_left: bool,
    fill: complex,
) -> Arrays:
    checks = Checks("remove_padding")
    checks.expect_rank("x", x, 2, None, "[R, M, ...]")
    lengths = checks.read_per_row_ints("seq_lens", seq_lens, len(x) if row_map is None else None)
    source_rows = (
        None if row_map is None else checks.read_per_row_ints("row_map", row_map, len(lengths))
    )
    check_sizes(checks, "x", x, len(lengths), "capacity", capacity)
    element = checks.encode_fill(fill, x.dtype)

    layout = Layout(checks.op, x, lengths, capacity, row_map=source_rows, pad_left=pad_left)
    return (
        layout.pack_values(x, element),
        layout.cu_seqlens,
        layout.get_batch_ids(),
        layout.get_padding_offsets(),
    )


def remove_padding_tight(
    x: np.ndarray, seq_lens: np.ndarray, row_map: np.ndarray | None, pad_left: bool, fill: complex
) -> Arrays:
    checks = Checks("remove_padding")
    checks.expect_rank("x", x, 2, None, "[R, M, ...]")
    token_count = checks.read_per_row_ints("seq_lens", seq_lens).clip(0, x.shape[1]).sum()
    return remove_padding(x, seq_lens, row_map, int(token_count), pad_left, fill)


def restore_padding(
    values: np.ndarray, cu_seqlens: np.ndarray, max_len: int, pad_left: bool, fill: complex
) -> np.ndarray:
    checks = Checks("restore_padding")
    checks.expect_rank("values", values, 1, None, "[N, ...]")
    boundaries = checks.read_cu_seqlens("cu_seqlens", cu_seqlens)
    checks.expect_in_range("max_len", max_len, 0, MAX_ELEMENTS)
    checks.expect_result_fits(len(boundaries) - 1, max_len)
    checks.expect_result_fits((len(boundaries) - 1) * max_len, *values.shape[1:])
    element = checks.encode_fill(fill, values.dtype)

    starts, ends, invalid_span = faults.clamp_spans(boundaries, len(values))
    faults.report_rows(checks.op, invalid_span, ("kLength", ends - starts > max_len, ends - starts))
    if len(starts) == 0:
        return np.empty((0, max_len, *values.shape[1:]), values.dtype)
    lengths = np.minimum(ends - starts, max_len)[:, None]
    token_indices = np.arange(max_len) - (max_len - lengths) * pad_left
    return take_rows(
        values,
        starts[:, None] + token_indices,
        (token_indices >= 0) & (token_indices < lengths),
        element,
    )


def get_padding_offset_system(
    input_ids: np.ndarray,
    cum_offsets: np.ndarray,
    cum_offsets_merged: np.ndarray,
    token_num: int,
    seq_len: np.ndarray,
    seq_len_merged: np.ndarray,
    seq_mapping: np.ndarray,
) -> Arrays:
    checks = Checks("get_padding_offset_system")
    check_ids(checks, input_ids)
    lengths = checks.read_per_row_ints("seq_len", seq_len)
    cumulative_offsets = checks.read_per_row_ints("cum_offsets", cum_offsets, len(lengths))
    merged_cumulative_offsets = checks.read_per_row_ints(
        "cum_offsets_merged", cum_offsets_merged, len(lengths)
    )
    merged_lengths = checks.read_per_row_ints("seq_len_merged", seq_len_merged, len(lengths))
    source_rows = checks.read_per_row_ints("seq_mapping", seq_mapping, len(lengths))
    check_sizes(checks, "input_ids", input_ids, len(lengths), "token_num", token_num)

    unmerged_layout = Layout(
        checks.op,
        input_ids,
        lengths,
        token_num,
        row_map=source_rows,
        cum_offsets=cumulative_offsets,
    )
    merged_layout = Layout(
        checks.op,
        input_ids,
        merged_lengths,
        token_num,
        limit=MAX_INT32,
        cum_offsets=merged_cumulative_offsets,
    )
    return (
        unmerged_layout.pack_values(input_ids, 0),
        unmerged_layout.row_offsets,
        merged_layout.row_offsets,
        unmerged_layout.get_padding_offsets(),
        merged_layout.get_padding_offsets(),
    )
