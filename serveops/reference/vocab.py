from collections.abc import Callable

import numpy as np

from serveops.reference.checks import MAX_INT32, MAX_INT64, Checks
from serveops.reference.gather import take_rows


def _check_shard(
    checks: Checks,
    org_start: int,
    org_end: int,
    padding_count: int,
    added_start: int,
    added_end: int,
) -> None:
    checks.expect_in_range("org_vocab_start_index", org_start, 0, MAX_INT64)
    checks.expect_in_range("org_vocab_end_index", org_end, org_start, MAX_INT64)
    checks.expect_in_range("added_vocab_start_index", added_start, 0, MAX_INT64)
    checks.expect_in_range("added_vocab_end_index", added_end, added_start, MAX_INT64)
    if max(org_start, added_start) < min(org_end, added_end):
        checks.reject_argument(
            "the vocabulary ranges must not overlap, "
            f"got [{org_start}, {org_end}) and [{added_start}, {added_end})"
        )
    id_count = org_end - org_start + added_end - added_start
    checks.expect_in_range("num_org_vocab_padding", padding_count, 0, MAX_INT64 - id_count)


def _check_table_size(checks: Checks, name: str, table: np.ndarray, axis: int, *shard: int) -> None:
    """Rejects a `table` whose `axis` is too short for `shard`, or spans the whole vocabulary."""
    org_start, org_end, padding_count, added_start, added_end = shard
    org_size = org_end - org_start
    added_size = added_end - added_start
    table_size = table.shape[axis]
    min_size = org_size + (padding_count + added_size) * (added_size > 0)
    expected = f"the shard's {min_size} {'columns' if axis else 'rows'}"
    if table_size < min_size:
        checks.reject_shape(name, table, f"at least {expected}")
    excess_size = table_size - (org_size + padding_count + added_size)
    min_vocab_size = max(org_end, added_start)
    if org_size < min_vocab_size <= table_size and excess_size > max(
        (org_size + padding_count) // 2, 32
    ):
        checks.reject_shape(
            name, table, f"only {expected} and its padding, not the whole vocabulary"
        )


def _compute_local_indices(
    ids: np.ndarray,
    org_start: int,
    org_end: int,
    padding_count: int,
    added_start: int,
    added_end: int,
) -> np.ndarray:
    """Returns the row of each of `ids` in the shard's table, or -1 for an id outside the shard."""
    indices = np.full(ids.shape, -1, np.int64)
    is_original = (ids >= org_start) & (ids < org_end)
    is_added = (ids >= added_start) & (ids < added_end)
    indices[is_original] = ids[is_original] - org_start
    indices[is_added] = ids[is_added] - added_start + (org_end - org_start + padding_count)
    return indices


def make_column_lookup(
    checks: Checks, logits: np.ndarray, shard: tuple[int, ...]
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that maps ids to columns of one rank's `logits`, or to -1."""
    _check_shard(checks, *shard)
    _check_table_size(checks, "logits", logits, 1, *shard)
    checks.expect_in_range("the end of the shard", max(shard[1], shard[4]), 0, MAX_INT32)
    return lambda ids: _compute_local_indices(ids, *shard)


def get_masked_input_and_mask(input: np.ndarray, *shard: int) -> tuple[np.ndarray, np.ndarray]:
    checks = Checks("get_masked_input_and_mask")
    ids = checks.read_ints("input", input)
    _check_shard(checks, *shard)
    max_index = _compute_local_indices(np.array([min(shard[4] - 1, MAX_INT32)]), *shard)[0]
    if input.itemsize == 4 and max_index > MAX_INT32:
        checks.reject_argument(
            f"input must be int64 for a shard whose local indices reach {max_index}, got int32"
        )

    indices = _compute_local_indices(ids, *shard)
    return np.array(indices.clip(min=0), input.dtype), np.array(indices < 0)


def vocab_parallel_embedding(input_ids: np.ndarray, weight: np.ndarray, *shard: int) -> np.ndarray:
    checks = Checks("vocab_parallel_embedding")
    ids = checks.read_ints("input_ids", input_ids)
    checks.expect_rank("weight", weight, 2, 2, "[rows, hidden]")
    _check_shard(checks, *shard)
    _check_table_size(checks, "weight", weight, 0, *shard)
    checks.expect_result_fits(ids.size, weight.shape[1])

    indices = _compute_local_indices(ids, *shard)
    return take_rows(weight, indices, indices >= 0)
