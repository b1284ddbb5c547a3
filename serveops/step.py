"""A decode step over an engine's request slots: drafting, packing and appending.

`token_ids` is `[R, L]`: each slot's prompt, then its output, then this step's drafts. `total_lens`
counts prompt and output, and `computed_lens` the tokens whose keys and values are in the cache.
A slot with `computed == total` is idle.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from serveops.arguments.per_row import Ints, split_setting
from serveops.arguments.scalars import to_int, to_ints, to_optional_tensor
from serveops.arguments.token_ids import pad_token_ids, pad_token_sequences
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api

_MAX_VOCAB_SIZE = 2**31 - 1


class PackedStep(NamedTuple):
    """The results of `pack_step`, for column `j` of slot `r`. Padding has the value in brackets.

    Attributes:
        ids: `[capacity]`, `token_ids[r, j]` in its own dtype, or 0 for an invalid draft (0).
        positions: int64 `[capacity]`, `j` (0).
        slots: int64 `[capacity]`, the token's cache index:
            `block_table[r, j // block_size] * block_size + j % block_size` (-1).
        sources: int64 `[capacity]`, `r * L + j`, to gather M-RoPE positions or vision rows (-1).
        batch_ids: int32 `[capacity]`, `r` (-1).
        cu_seqlens: int32 `[R + 1]`, the bounds of each slot's packed tokens.
        kv_lens: int32 `[R]`, the column after the slot's last packed one (0).
        logit_indices: int32 `[R * width]`; at `r * width + w`, the packed index of column
            `total - 1 + w` (-1 if that is not packed).
        logit_rows: int32 `[R * width]`, `r` (-1).
        logit_lens: int32 `[R * width]`, `total + w` (0).
    """

    ids: Tensor
    positions: Tensor
    slots: Tensor
    sources: Tensor
    batch_ids: Tensor
    cu_seqlens: Tensor
    kv_lens: Tensor
    logit_indices: Tensor
    logit_rows: Tensor
    logit_lens: Tensor


class Appended(NamedTuple):
    """The results of `append_tokens_`.

    Attributes:
        tokens: int64 `[R, W]`, the tokens that each slot appended, then -1.
        finish: int32 `[R]`, a `Finish`, which is `NONE` except in the step that ends a request.
    """

    tokens: Tensor
    finish: Tensor


class Finish(IntEnum):
    """Why a request ended in this step, as `append_tokens_` reports it.

    `NONE` (0) if it did not, `STOP` (1) for a stop id or sequence, `LENGTH` (2), or `ERROR` (3) for
    a sample of -1. `STOP` takes precedence over `LENGTH`.
    """

    NONE = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3


@mark_paddle_api
def pack_step(
    token_ids: Tensor,
    computed_lens: Tensor,
    total_lens: Tensor,
    quotas: Ints,
    block_table: Tensor,
    *,
    block_size: int,
    capacity: int,
    draft_lens: Tensor | None = None,
    width: int = 1,
    vocab_size: int = _MAX_VOCAB_SIZE,
) -> PackedStep:
    """Packs the tokens that each slot computes in this step, with their paged-cache indices.

    `token_ids` is `[R, L]`, and `block_table` is `[R, M]` with -1 for no block. A slot `r` with
    `computed < total` packs its columns `j` from `computed` up to
    `end = min(total + draft_len, computed + quota)`. `quotas` is a scalar or one value per slot,
    and `width` is the maximum draft count plus one. The lengths and `draft_lens` are `[R]`.

    A draft outside `[0, vocab_size)` is packed as id 0, and `append_tokens_` then rejects it. Pass
    the number of rows of the model's embedding if the drafter can propose a larger id.

    Invalid input values: lengths that do not satisfy `0 <= computed <= total <= L`, drafts past
    `L`, a negative quota, a draft length outside `[0, width)`, a packed column with no block, or
    more tokens than the capacity. Fallback output: that slot packs nothing; past the capacity, nor
    do those after it.

    >>> token_ids = np.array([[5, 6, 7, 0], [8, 9, 0, 0]])
    >>> step = pack_step(token_ids, [0, 1], [3, 2], 2, [[4, 1], [3, -1]], block_size=2, capacity=4)
    >>> step.ids.tolist(), step.slots.tolist(), step.logit_indices.tolist()
    ([5, 6, 9, 0], [8, 9, 7, -1], [-1, 2])
    """
    op = "pack_step"
    backend = get_backend(op, "token_ids", token_ids)
    quotas_tensor, quota = split_setting(backend, op, "quotas", quotas, token_ids, to_int)
    return PackedStep(
        *backend.ops.pack_step(
            token_ids,
            backend.to_device(op, "computed_lens", computed_lens, token_ids),
            backend.to_device(op, "total_lens", total_lens, token_ids),
            quotas_tensor,
            backend.to_device(op, "block_table", block_table, token_ids),
            to_optional_tensor(backend, op, "draft_lens", draft_lens, token_ids),
            quota,
            *to_ints(
                op,
                ("block_size", "capacity", "width", "vocab_size"),
                (block_size, capacity, width, vocab_size),
            ),
        )
    )


def _make_written_device_error(op: str, name: str, tensor: Tensor) -> TypeError:
    return TypeError(
        f"{op}: {name} is written, so it must be in the framework and on the device of "
        f"token_ids, got {type(tensor).__name__} on {getattr(tensor, 'device', 'the host')}"
    )


@mark_paddle_api
def append_tokens_(
    token_ids: Tensor,
    computed_lens: Tensor,
    total_lens: Tensor,
    sampled: Tensor,
    kv_lens: Tensor,
    max_lens: Tensor,
    *,
    stop_ids: Tensor | Iterable[Any] | int | None = None,
    stop_sequences: Tensor | Iterable[Any] | None = None,
    prompt_lens: Tensor | None = None,
) -> Appended:
    """Verifies drafts, appends the sampled tokens and ends requests. Writes its first three inputs.

    `sampled` is `[R * W]` or `[R, W]`, and `kv_lens` is `pack_step`'s. `stop_ids` is one id, `[S]`
    or `[R, S]`, padded with -1. `stop_sequences` is `[S, N]` or `[R, S, N]`, padded on the right
    with -1, and requires `prompt_lens`. On the host, both may be sets, be ragged or hold `None`.

    A slot with `kv_len == 0` is unchanged. Any other appends its first `kv_len - total + 1` samples
    in order, which is none in the middle of a prefill. It stops after a sample that differs from
    the draft in that column, is a stop id, completes a stop sequence, or brings `total` to
    `min(max_len, L)`. It stops before a sample if it has that length already, or if the sample is
    -1. `computed` becomes `min(kv_len, total - 1)`, or `total` if the request finished.

    A stop sequence must lie wholly in the output, where it may span steps and accepted drafts. A
    sequence of only -1 never matches.

    A written argument must not share memory with another, except that `kv_lens` may be
    `total_lens`.

    Invalid input values: lengths that do not satisfy `0 <= computed < total <= L`,
    `computed <= kv_len <= L` and, with stop sequences, `0 <= prompt_len <= total`; more than W
    samples needed; a sample that is below -1 or does not fit `token_ids`. Fallback output: the slot
    is unchanged. On the CPU, all slots are.

    >>> token_ids, computed, total = np.array([[5, 6, 7, 8, 0]]), np.array([1]), np.array([2])
    >>> append_tokens_(token_ids, computed, total, [7, 3, 4], [4], [5]).tokens.tolist()
    [[7, 3, -1]]
    >>> token_ids.tolist(), computed.tolist(), total.tolist()
    ([[5, 6, 7, 3, 0]], [3], [4])
    """
    op = "append_tokens_"
    backend = get_backend(op, "token_ids", token_ids)
    # `to_device` would copy such an argument, and the write to the copy would be lost.
    if get_backend(op, "computed_lens", computed_lens) is not backend:
        raise _make_written_device_error(op, "computed_lens", computed_lens)
    if get_backend(op, "total_lens", total_lens) is not backend:
        raise _make_written_device_error(op, "total_lens", total_lens)
    if stop_sequences is not None:
        stop_sequences = pad_token_sequences(stop_sequences)
        stop_sequences = to_optional_tensor(
            backend, op, "stop_sequences", stop_sequences, token_ids
        )
    if stop_ids is not None:
        if type(stop_ids) is not type(token_ids):
            stop_ids = pad_token_ids(stop_ids)
        stop_ids = backend.to_device(op, "stop_ids", stop_ids, token_ids)
    if prompt_lens is not None:
        prompt_lens = backend.to_device(op, "prompt_lens", prompt_lens, token_ids)
    return Appended(
        *backend.ops.append_tokens_(
            token_ids,
            computed_lens,
            total_lens,
            backend.to_device(op, "sampled", sampled, token_ids),
            backend.to_device(op, "kv_lens", kv_lens, token_ids),
            backend.to_device(op, "max_lens", max_lens, token_ids),
            stop_ids,
            stop_sequences,
            prompt_lens,
        )
    )


@mark_paddle_api
def ngram_draft_(
    token_ids: Tensor,
    computed_lens: Tensor,
    total_lens: Tensor,
    max_lens: Tensor,
    *,
    k: int,
    min_n: int = 2,
    max_n: int = 4,
) -> Tensor:
    """Writes drafts from each slot's history to `token_ids`, and returns int32 `[R]` counts.

    For a slot with `computed == total - 1`, it finds the longest suffix of `min_n` to `max_n`
    tokens that also ends earlier in the history; ties go to the latest. The tokens that followed it
    are copied to `token_ids[r, total:]`, and repeat if they reach `total`. There are
    `min(k, min(max_len, L) - total - 1)` drafts, or fewer if they reach a negative id. Other slots
    get 0. `1 <= min_n <= max_n <= 1024`.

    Invalid input values: a computed or total length outside `[0, L]`. Fallback output: 0.

    >>> token_ids = np.array([[1, 2, 3, 4, 1, 2, 0, 0, 0]])
    >>> ngram_draft_(token_ids, [5], [6], [9], k=2).tolist(), token_ids.tolist()
    ([2], [[1, 2, 3, 4, 1, 2, 3, 4, 0]])
    """
    op = "ngram_draft_"
    backend = get_backend(op, "token_ids", token_ids)
    return backend.ops.ngram_draft_(
        token_ids,
        backend.to_device(op, "computed_lens", computed_lens, token_ids),
        backend.to_device(op, "total_lens", total_lens, token_ids),
        backend.to_device(op, "max_lens", max_lens, token_ids),
        *to_ints(op, ("k", "min_n", "max_n"), (k, min_n, max_n)),
    )
