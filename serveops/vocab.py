"""One rank's shard of a vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from serveops.arguments.scalars import to_int, to_ints
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api


class VocabShard(NamedTuple):
    """Two half-open ranges of ids. The table holds the first, then padding, then the second."""

    org_vocab_start_index: int
    org_vocab_end_index: int
    num_org_vocab_padding: int = 0
    added_vocab_start_index: int = 0
    added_vocab_end_index: int = 0

    @classmethod
    def of_rank(
        cls,
        vocab_size: int,
        rank: int,
        world_size: int,
        *,
        added_vocab_size: int = 0,
        pad_to: int = 64,
    ) -> VocabShard:
        """vLLM's split: each vocabulary is padded to a multiple of `pad_to`, then split evenly.

        >>> tuple(VocabShard.of_rank(1010, 1, 2, added_vocab_size=16))
        (512, 1010, 14, 1026, 1026)
        """
        op = "VocabShard.of_rank"

        def to_int_at_least(name: str, value: int, min_value: int) -> int:
            if (value := to_int(op, name, value)) < min_value:
                raise ValueError(f"{op}: {name} must be at least {min_value}, got {value}")
            return value

        world_size = to_int_at_least("world_size", world_size, 1)
        pad_to = to_int_at_least("pad_to", pad_to, 1)
        if (rank := to_int_at_least("rank", rank, 0)) >= world_size:
            raise ValueError(f"{op}: rank must be below world_size {world_size}, got {rank}")

        def split_range(name: str, size: int) -> tuple[int, int, int]:
            size = to_int_at_least(name, size, 0)
            padded_size = -(-size // pad_to) * pad_to
            shard_size, remainder = divmod(padded_size, world_size)
            if remainder:
                raise ValueError(
                    f"{op}: {name} padded to {padded_size} does not divide among "
                    f"{world_size} ranks; pass a pad_to that is a multiple of world_size"
                )
            start, end = min(rank * shard_size, size), min((rank + 1) * shard_size, size)
            return start, end, shard_size - (end - start)

        start, end, padding = split_range("vocab_size", vocab_size)
        added_start, added_end, _ = split_range("added_vocab_size", added_vocab_size)
        return cls(start, end, padding, int(vocab_size) + added_start, int(vocab_size) + added_end)


_BOUNDS = VocabShard._fields


def to_shard_bounds(op: str, shard: VocabShard) -> Sequence[int]:
    if not isinstance(shard, (tuple, list)) or len(shard) != 5:
        raise TypeError(f"{op}: shard must be a VocabShard or its five ints, got {shard!r:.80}")
    return to_ints(op, _BOUNDS, shard)


class MaskedInput(NamedTuple):
    """Both have the ids' shape. `masked_input` has their dtype, and `mask` is bool."""

    masked_input: Tensor
    mask: Tensor


@mark_paddle_api
def get_masked_input_and_mask(
    input: Tensor,
    org_vocab_start_index: int,
    org_vocab_end_index: int,
    num_org_vocab_padding: int,
    added_vocab_start_index: int,
    added_vocab_end_index: int,
) -> MaskedInput:
    """Each id's row in a shard's table; an id outside the shard becomes 0, with `mask` true.

    The ranges are half-open, and may be empty but not reversed, negative or overlapping. An id in
    the first becomes `id - org_start`; in the second,
    `id - added_start + (org_end - org_start) + padding`. `input` is int32 or int64, of any shape.

    >>> ids = np.array([99, 100, 200, 300])
    >>> masked, mask = get_masked_input_and_mask(ids, 100, 200, 8, 300, 400)
    >>> masked.tolist(), mask.tolist()
    ([0, 0, 0, 108], [True, False, True, False])
    """
    op = "get_masked_input_and_mask"
    backend = get_backend(op, "input", input)
    shard = (
        org_vocab_start_index,
        org_vocab_end_index,
        num_org_vocab_padding,
        added_vocab_start_index,
        added_vocab_end_index,
    )
    results = backend.ops.get_masked_input_and_mask(input, *to_ints(op, _BOUNDS, shard))
    return MaskedInput(*results)


@mark_paddle_api
def vocab_parallel_embedding(input_ids: Tensor, weight: Tensor, shard: VocabShard) -> Tensor:
    """Masks, looks up and zeroes in one kernel, giving `[..., hidden]`.

    `input_ids` is int32 or int64, of any shape. `weight` is this rank's table, `[rows, hidden]`, of
    any dtype, which the result has too. The sum over ranks is the full embedding.

    >>> vocab_parallel_embedding([3, 5, 9], np.array([[1, 2], [3, 4]]), VocabShard(4, 6)).tolist()
    [[0, 0], [3, 4], [0, 0]]
    """
    op = "vocab_parallel_embedding"
    backend = get_backend(op, "weight", weight)
    ids = backend.to_device(op, "input_ids", input_ids, weight)
    return backend.ops.vocab_parallel_embedding(ids, weight, *to_shard_bounds(op, shard))
