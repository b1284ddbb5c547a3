"""Sampling the next token, its log-probabilities, and the set of tokens that it was taken from."""

from typing import NamedTuple

from serveops.arguments.filters import FilterOrder, convert_filters
from serveops.arguments.per_row import Ints, OptionalInts, OptionalReals, split_setting
from serveops.arguments.scalars import to_int, to_seed
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api

MAX_LOGPROBS = 128  # The largest `k` of `top_logprobs`.


class Logprobs(NamedTuple):
    """The result of `top_logprobs`.

    Attributes:
        token_logprobs: float32 `[B]`, the log-probability of each row's token.
        ranks: int64 `[B]`, the number of logits at or above that token's.
        top_ids: int64 `[B, k]`, the best ids in descending order, with ties to the lower id.
        top_logprobs: float32 `[B, k]`, their log-probabilities.
    """

    token_logprobs: Tensor
    ranks: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class SamplingMask(NamedTuple):
    """The result of `sampling_mask`.

    Attributes:
        bitmask: int32 `[B, ceil(V / 32)]`, the kept tokens in the format of `token_bitmask`.
        counts: int32 `[B]`, the number of kept tokens, which may exceed `max_ids`.
        ids: int32 `[B, max_ids]`, the first `max_ids` kept ids in ascending order, then -1.
    """

    bitmask: Tensor
    counts: Tensor
    ids: Tensor


@mark_paddle_api
def sample(
    logits: Tensor,
    seeds: Ints,
    steps: Ints,
    *,
    temperature: OptionalReals = 1.0,
    top_k: OptionalInts = 0,
    top_p: OptionalReals = 1.0,
    min_p: OptionalReals = 0.0,
    filter_order: FilterOrder = "min_p_first",
    truncate_top_p: bool = False,
    token_bitmask: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """Samples int64 `[B]` tokens from `[B, V]` float32, float16 or bfloat16 logits.

    `seeds`, `steps` and each setting are a scalar or `[B]`. `None` disables a setting. A scalar
    seed is that of row 0, and each other row's is derived from it and the row's index. A token
    depends only on its own row's logits, settings, seed and step, so advance `steps` for each new
    token. These apply in order, with ties to the lower id:

    - `token_bitmask`: int32 `[B, ceil(V / 32)]`; a set bit allows a token, and ids past a
      narrower mask are forbidden;
    - `temperature`: 0 is greedy;
    - `min_p`: keeps `p >= min_p * p_max`;
    - `top_k`: keeps exactly k, and is off for `k <= 0` or `k >= V`;
    - `top_p`: keeps the fewest best tokens, at least one, that hold this fraction of a mass.

    `filter_order` selects that mass: the one that `min_p` and `top_k` keep (`"min_p_first"`, as in
    vLLM), the one that `top_k` keeps (`"min_p_last"`, as in transformers and FastDeploy), or the
    whole row's (`"joint"`, as in SGLang). With `truncate_top_p`, top-p's last token has only the
    part of its mass that lies below `top_p`, as in Paddle's `top_p_sampling`.

    `rows`, `[B]`, names the request of each row. The seeds and settings are then tables, `[R]`,
    read at `rows[b]`, which is also the index for a scalar seed. Request -1 (padding) gives -1.

    A row with an allowed NaN or `+inf`, or with nothing allowed above `-inf`, gives -1 too.

    Invalid input values: a negative or NaN temperature, `top_p` or `min_p` outside `[0, 1]`, a
    request that a table lacks. Fallback output: -1.

    >>> logits = np.array([[1, 3, 3, 0], [9, 0, 0, 1]], np.float32)
    >>> sample(logits, seeds=7, steps=0, temperature=[0, 0.8], top_p=0.9).tolist()
    [1, 0]
    """
    op = "sample"
    backend = get_backend(op, "logits", logits)
    seed_table, seed = split_setting(backend, op, "seeds", seeds, logits, to_seed)
    step_table, step = split_setting(backend, op, "steps", steps, logits, to_seed)
    tensors, scalars = convert_filters(
        backend, op, logits, temperature, top_k, top_p, min_p,
        token_bitmask, rows, filter_order, truncate_top_p,
    )  # fmt: skip
    return backend.ops.sample(logits, seed_table, step_table, *tensors, seed, step, *scalars)


@mark_paddle_api
def top_logprobs(
    logits: Tensor,
    tokens: Tensor,
    k: int,
    *,
    temperature: OptionalReals = 1.0,
    top_k: OptionalInts = 0,
    top_p: OptionalReals = 1.0,
    min_p: OptionalReals = 0.0,
    filter_order: FilterOrder = "min_p_first",
    truncate_top_p: bool = False,
    token_bitmask: Tensor | None = None,
    rows: Tensor | None = None,
) -> Logprobs:
    """Returns the log-probability and rank of `[B]` tokens, and each row's `k` best ids.

    The logits and keywords are those of `sample`, and so is the distribution: a filtered token has
    `-inf`, and at temperature 0 the best has 0. Ranks and ids are those of the logits after the
    bitmask, whatever the other filters keep. `0 <= k <= min(V, 128)`.

    A row for which `sample` gives -1 gives NaN, rank 0 and ids -1. Token -1 gives `-inf` and rank
    0 in any row.

    Invalid input values: as for `sample`, and any other token outside `[0, V)`.
    Fallback output: as for -1.

    >>> result = top_logprobs(np.log([[0.2, 0.5, 0.3]], dtype=np.float32), [0], k=2)
    >>> result.ranks.tolist(), result.top_ids.tolist(), round(result.token_logprobs.item(), 3)
    ([3], [[1, 2]], -1.609)
    """
    op = "top_logprobs"
    backend = get_backend(op, "logits", logits)
    tensors, scalars = convert_filters(
        backend, op, logits, temperature, top_k, top_p, min_p,
        token_bitmask, rows, filter_order, truncate_top_p,
    )  # fmt: skip
    tokens = backend.to_device(op, "tokens", tokens, logits)
    results = backend.ops.top_logprobs(logits, tokens, to_int(op, "k", k), *tensors, *scalars)
    return Logprobs(*results)


@mark_paddle_api
def sampling_mask(
    logits: Tensor,
    max_ids: int = 0,
    *,
    temperature: OptionalReals = 1.0,
    top_k: OptionalInts = 0,
    top_p: OptionalReals = 1.0,
    min_p: OptionalReals = 0.0,
    filter_order: FilterOrder = "min_p_first",
    truncate_top_p: bool = False,
    token_bitmask: Tensor | None = None,
    rows: Tensor | None = None,
) -> SamplingMask:
    """Returns the tokens that `sample` keeps under the same logits and keywords.

    They are exactly those to which `top_logprobs` gives a finite value. `truncate_top_p` does not
    change them. A trainer that passes `bitmask` as its `token_bitmask`, with no other filter, gives
    every sampled token a finite log-probability, however its own logits differ.

    A row for which `sample` gives -1 has no kept token.

    Invalid input values: as for `sample`. Fallback output: no kept token.

    >>> mask = sampling_mask(np.array([[1, 3, 0, 2]], np.float32), max_ids=3, top_k=2)
    >>> bin(mask.bitmask.item()), mask.counts.tolist(), mask.ids.tolist()
    ('0b1010', [2], [[1, 3, -1]])
    """
    op = "sampling_mask"
    backend = get_backend(op, "logits", logits)
    tensors, scalars = convert_filters(
        backend, op, logits, temperature, top_k, top_p, min_p,
        token_bitmask, rows, filter_order, truncate_top_p,
    )  # fmt: skip
    max_ids = to_int(op, "max_ids", max_ids)
    # The last scalar is truncate_top_p, which the native op does not take.
    return SamplingMask(*backend.ops.sampling_mask(logits, max_ids, *tensors, *scalars[:-1]))
