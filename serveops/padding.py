"""Removing and restoring padding."""

from typing import Literal, NamedTuple

from serveops.arguments.scalars import (
    is_left_padding,
    select_token_num_overload,
    to_fill_value,
    to_int,
    to_optional_tensor,
)
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api


class Packed(NamedTuple):
    """`values` is `[N, ...]` in the input's dtype. `cu_seqlens` is int32 `[B + 1]`, the boundaries
    of each row's tokens. `batch_ids` and `padding_offsets` are int32 `[N]`.
    """

    values: Tensor
    cu_seqlens: Tensor
    batch_ids: Tensor
    padding_offsets: Tensor


class SystemOffsets(NamedTuple):
    """`x_remove_padding` is `[token_num]` in the ids' dtype. The rest are int32: `[B]` for the two
    prefix sums, and `[token_num]` for the two offsets.
    """

    x_remove_padding: Tensor
    cum_offsets_out: Tensor
    cum_offsets_merged_out: Tensor
    padding_offset: Tensor
    padding_offset_merged: Tensor


@mark_paddle_api
def remove_padding(
    x: Tensor,
    seq_lens: Tensor,
    *,
    row_map: Tensor | None = None,
    capacity: int | None = None,
    padding_side: Literal["right", "left"] = "right",
    fill: complex = 0,
) -> Packed:
    """Packs `x`, `[R, M, ...]` of any dtype, into `[N, ...]`.

    `seq_lens` and `row_map` are `[B]`, int32 or int64.
    Output row `b` takes `seq_lens[b]` tokens from row `row_map[b]` (by default `b`; unchecked
    for length 0). For packed token `p`, from column `j` of output row `b`, `batch_ids[p] = b`
    and `padding_offsets[p] = b*M + j - p`. `B*M` must be below 2^31.

    With `capacity=None`, N is the sum of the lengths, and the call synchronizes to read them.
    With an int, N is `capacity`, and the tail holds `fill`, batch id -1 and offset 0.

    Invalid input values: a length outside `[0, M]`; a `row_map` entry outside `[0, R)`; more tokens
    than `capacity`. Fallback output: lengths are clamped, an invalid row is read as `fill`, tokens
    past `capacity` are dropped, and `cu_seqlens` is clamped to it.

    >>> packed = remove_padding(np.array([[5, 6, 0, 0], [0, 0, 0, 0], [7, 8, 9, 0]]), [2, 0, 3])
    >>> [result.tolist() for result in packed]
    [[5, 6, 7, 8, 9], [0, 2, 2, 5], [0, 0, 2, 2, 2], [0, 0, 6, 6, 6]]
    """
    op = "remove_padding"
    backend = get_backend(op, "x", x)
    lengths = backend.to_device(op, "seq_lens", seq_lens, x)
    source_rows = to_optional_tensor(backend, op, "row_map", row_map, x)
    is_left_padded, fill = is_left_padding(op, padding_side), to_fill_value(op, fill)
    if capacity is None:
        return Packed(
            *backend.ops.remove_padding_tight(x, lengths, source_rows, is_left_padded, fill)
        )
    capacity = to_int(op, "capacity", capacity)
    return Packed(
        *backend.ops.remove_padding(x, lengths, source_rows, capacity, is_left_padded, fill)
    )


@mark_paddle_api
def restore_padding(
    values: Tensor,
    cu_seqlens: Tensor,
    max_len: int,
    *,
    padding_side: Literal["right", "left"] = "right",
    fill: complex = 0,
) -> Tensor:
    """The inverse of `remove_padding`: `[N, ...]` of any dtype becomes `[B, max_len, ...]`.

    `cu_seqlens` is `[B + 1]`, int32 or int64.

    Invalid input values: `cu_seqlens` that do not start at 0, decrease, or exceed N; a length over
    `max_len`. Fallback output: boundaries and lengths are clamped.

    >>> restore_padding(np.array([5, 6, 7]), [0, 2, 3], 3, padding_side="left", fill=-1).tolist()
    [[-1, 5, 6], [-1, -1, 7]]
    """
    op = "restore_padding"
    backend = get_backend(op, "values", values)
    return backend.ops.restore_padding(
        values,
        backend.to_device(op, "cu_seqlens", cu_seqlens, values),
        to_int(op, "max_len", max_len),
        is_left_padding(op, padding_side),
        to_fill_value(op, fill),
    )


@mark_paddle_api
def get_padding_offset_system(
    input_ids: Tensor,
    cum_offsets: Tensor,
    cum_offsets_merged: Tensor,
    token_num: int | Tensor,
    seq_len: Tensor,
    seq_len_merged: Tensor,
    seq_mapping: Tensor,
) -> SystemOffsets:
    """FastDeploy's packing for requests that are regrouped by a shared system prompt.

    `input_ids` is `[R, M]`, and the other tensors are `[B]`, int32 or int64. `cum_offsets[b]` is
    the sum of `M - seq_len[i]` for `i <= b`. With `off[b] = cum_offsets[b-1]` (0 for the first row)
    and `p = b*M - off[b] + j` for `j < seq_len[b]`:

    - `x_remove_padding[p] = input_ids[seq_mapping[b], j]`;
    - `padding_offset[p] = cum_offsets_out[b] = off[b]`;
    - the merged results follow the same rule from the merged lengths, which may exceed M and may
      sum to less than `token_num`.

    The per-token results are 0 in the unused tail. `token_num` is an int, or a one-element
    tensor, which the call synchronizes to read.

    Invalid input values: as for `remove_padding`; merged lengths that are negative or sum to more
    than `token_num`; prefix sums that disagree with the lengths. Fallback output: tokens are packed
    by the clamped lengths.

    >>> ids = np.array([[10, 0, 0, 0], [20, 0, 0, 0], [30, 0, 0, 0], [40, 41, 0, 0]])
    >>> results = get_padding_offset_system(
    ...     ids, [3, 6, 9, 11], [2, 5, 9, 13], 5, [1, 1, 1, 2], [2, 1, 0, 0], [0, 2, 1, 3]
    ... )
    >>> [result.tolist() for result in results]
    [[10, 30, 20, 40, 41], [0, 3, 6, 9], [0, 2, 5, 9], [0, 3, 6, 9, 9], [0, 0, 2, 0, 0]]
    """
    op = "get_padding_offset_system"
    backend = get_backend(op, "input_ids", input_ids)
    native_op, token_count = select_token_num_overload(backend, op, token_num, input_ids)
    results = native_op(
        input_ids,
        backend.to_device(op, "cum_offsets", cum_offsets, input_ids),
        backend.to_device(op, "cum_offsets_merged", cum_offsets_merged, input_ids),
        token_count,
        backend.to_device(op, "seq_len", seq_len, input_ids),
        backend.to_device(op, "seq_len_merged", seq_len_merged, input_ids),
        backend.to_device(op, "seq_mapping", seq_mapping, input_ids),
    )
    return SystemOffsets(*results)
