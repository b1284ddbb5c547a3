"""Test data for samplers, generated on the device."""

from typing import NamedTuple

from serveops.arguments.scalars import is_framework_tensor, to_float, to_int, to_seed
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api


class Shuffled(NamedTuple):
    """The result of `shuffle_rows`: `values` in the input's dtype and int32 `indices`, `[B, V]`."""

    values: Tensor
    indices: Tensor


@mark_paddle_api
def geometric_decay_logits(
    batch_size: int, vocab_size: int, num_large: int, large_value: float, *, like: Tensor
) -> Tensor:
    """Fills float32 rows: logit `i` is `large_value + i / 10` below `num_large`, else `10 / 2^i`.

    The result is `[batch_size, vocab_size]`, and the decay term is 0 from `i = 128` on. `like` is
    any tensor; it selects the framework and the device.

    >>> geometric_decay_logits(1, 4, 1, 20.0, like=np.empty(0)).tolist()
    [[20.0, 5.0, 2.5, 1.25]]
    """
    op = "geometric_decay_logits"
    return get_backend(op, "like", like).ops.geometric_decay_logits(
        like,
        to_int(op, "batch_size", batch_size),
        to_int(op, "vocab_size", vocab_size),
        to_int(op, "num_large", num_large),
        to_float(op, "large_value", large_value),
    )


@mark_paddle_api
def populate_indices(batch_size: int, size: int, *, like: Tensor) -> Tensor:
    """Returns an int32 `[batch_size, size]` whose rows are all `0 .. size-1`.

    `like` is any tensor; it selects the framework and the device.

    >>> populate_indices(2, 3, like=np.empty(0)).tolist()
    [[0, 1, 2], [0, 1, 2]]
    """
    op = "populate_indices"
    return get_backend(op, "like", like).ops.populate_indices(
        like, to_int(op, "batch_size", batch_size), to_int(op, "size", size)
    )


@mark_paddle_api
def shuffle_rows(values: Tensor, seed: int | Tensor) -> Shuffled:
    """Permutes each row of `[B, V]` independently: `out[b, i] = values[b, indices[b, i]]`.

    `values` has any dtype. `seed` is any 64-bit int, or a one-element tensor, so that graph replays
    can differ. The permutation depends only on the seed, `b` and V, on every backend and in every
    release.

    >>> shuffled = shuffle_rows(np.array([[10, 11, 12, 13]]), seed=0)
    >>> (shuffled.values - shuffled.indices).tolist()
    [[10, 10, 10, 10]]
    """
    op = "shuffle_rows"
    backend = get_backend(op, "values", values)
    if is_framework_tensor(seed):
        results = backend.ops.shuffle_rows(values, backend.to_device(op, "seed", seed, values), 0)
    else:
        results = backend.ops.shuffle_rows(values, None, to_seed(op, "seed", seed))
    return Shuffled(*results)
