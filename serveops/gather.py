"""Gathering rows."""

from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api


@mark_paddle_api
def batch_gather(x: Tensor, indices: Tensor) -> Tensor:
    """`out[b, k] = x[b, indices[b, k]]`, for any dtype.

    `x` is `[batch..., G, inner...]` and `indices` is `[batch..., K]`, int32 or int64, giving
    `[batch..., K, inner...]`. 1-D indices select rows. Index -1 gives a zero row.

    Invalid input values: any other index outside `[0, G)`. Fallback output: a zero row.

    >>> batch_gather(np.array([[10, 11, 12], [20, 21, 22]]), [[2, 0], [1, -1]]).tolist()
    [[12, 10], [21, 0]]
    """
    op = "batch_gather"
    backend = get_backend(op, "x", x)
    return backend.ops.batch_gather(x, backend.to_device(op, "indices", indices, x))


@mark_paddle_api
def gather_last_token(values: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Each sequence's last row of packed `values`, as `[B, ...]`; zeros for an empty sequence.

    `values` is `[N, ...]` of any dtype, and `cu_seqlens` is `[B + 1]`, int32 or int64.

    Invalid input values: `cu_seqlens` that do not start at 0, decrease, or exceed N.
    Fallback output: zeros for that sequence.

    >>> gather_last_token(np.array([5, 6, 7, 8, 9]), [0, 2, 2, 5]).tolist()
    [6, 0, 9]
    """
    op = "gather_last_token"
    backend = get_backend(op, "values", values)
    return backend.ops.gather_last_token(
        values, backend.to_device(op, "cu_seqlens", cu_seqlens, values)
    )
