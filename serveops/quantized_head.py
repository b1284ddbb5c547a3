"""An LM head that reads an int8 copy of its weight, and whose largest logits are exact."""

from typing import NamedTuple

from serveops.arguments.scalars import to_int
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api
from serveops.backends.updates import copy_in_place, get_version


class QuantizedHead(NamedTuple):
    """The result of `quantize_lm_head`.

    Attributes:
        weight: `[V, D]`, the caller's tensor itself.
        codes: `[V, D]` int8, with D rounded up to a multiple of 64.
        token_stats: `[V, 2]` float32, each token's scale and the norm of its quantization error.
        column_stats: `[D, 2]` float32, each column's mean and scale.
        weight_version: The framework's record of `weight` when it was last quantized.
    """

    weight: Tensor
    codes: Tensor
    token_stats: Tensor
    column_stats: Tensor
    weight_version: list[int]

    @property
    def is_stale(self) -> bool:
        """Whether the framework has recorded a write to `weight` since it was quantized."""
        return _is_stale(self)

    def refresh(self) -> None:
        """Quantizes `weight` again, into the same memory, so that captured graphs stay valid."""
        updated_head = quantize_lm_head(self.weight)
        copy_in_place(self.codes, updated_head.codes)
        copy_in_place(self.token_stats, updated_head.token_stats)
        copy_in_place(self.column_stats, updated_head.column_stats)
        self.weight_version[:] = updated_head.weight_version


@mark_paddle_api
def quantize_lm_head(weight: Tensor) -> QuantizedHead:
    """Makes the int8 copy of an LM head's weight that `lm_head` reads. Call it once, at start-up.

    `weight` is `[V, D]`, float32, float16 or bfloat16, and may be a vocabulary shard. The result
    keeps a reference to it. After any change to `weight`, call the result's `refresh`.

    Invalid input values: a NaN or an infinity. Fallback output: a head whose logits are all NaN.

    >>> quantize_lm_head(np.array([[1, 3], [-1, 3]], np.float32)).codes[:, :2].tolist()
    [[127, 0], [-127, 0]]
    """
    backend = get_backend("quantize_lm_head", "weight", weight)
    codes, token_stats, column_stats = backend.ops.quantize_lm_head(weight)
    return QuantizedHead(weight, codes, token_stats, column_stats, get_version(weight))


@mark_paddle_api
def lm_head(hidden: Tensor, head: QuantizedHead, k: int = 64) -> Tensor:
    """`hidden @ head.weight.T` as `[B, V]` float32, exact for each row's `k` largest logits.

    `hidden` is `[B, D]`, float32, float16 or bfloat16, and `1 <= k <= min(V, 1024)`. For any finite
    input, the `k` largest logits have the right ids, and the values of a dot product accumulated in
    float32. Every other logit may be an estimate, and is not above the `k`-th largest. So greedy
    decoding, and sampling with `top_k <= k`, are exact. NumPy computes every logit exactly.

    A row's result does not depend on the other rows. A row with a NaN or an infinity gives NaNs.
    An eager call raises `ValueError` if `head.is_stale`. CUDA needs compute capability 8.0.

    Invalid input values: a `weight` that has changed enough to move a recomputed logit outside its
    error bound. Fallback output: logits with no guarantee.

    >>> head = quantize_lm_head(np.array([[1, 0], [0, 2], [1, 1]], np.float32))
    >>> lm_head(np.array([[3, 4]], np.float32), head, k=2).tolist()
    [[3.0, 8.0, 7.0]]
    """
    op = "lm_head"
    backend = get_backend(op, "hidden", hidden)
    if type(head) is tuple and len(head) == len(QuantizedHead._fields):
        head = QuantizedHead(*head)  # Paddle's SOT converts a NamedTuple argument to a tuple.
    if not isinstance(head, QuantizedHead):
        raise TypeError(f"{op}: head must come from quantize_lm_head, got {type(head).__name__}")
    if get_backend(op, "head.weight", head.weight) is not backend:
        raise ValueError(
            f"{op}: hidden must have the framework and the device of head.weight, got "
            f"{type(hidden).__name__} on {getattr(hidden, 'device', 'the host')}"
        )
    if _is_stale(head):
        raise ValueError(
            f"{op}: head.weight was updated in place after it was quantized; call head.refresh()"
        )
    return backend.ops.lm_head(
        hidden, head.weight, head.codes, head.token_stats, head.column_stats, to_int(op, "k", k)
    )


# torch 2.10 cannot trace a property of a named tuple.
def _is_stale(head: QuantizedHead) -> bool:
    version = get_version(head.weight)
    return bool(version and head.weight_version and version != head.weight_version)
