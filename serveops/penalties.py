"""Ops that adjust logits before sampling: penalties for tokens in the history, and bias rules."""

from typing import Any

from serveops.arguments.per_row import OptionalReals, split_setting
from serveops.arguments.scalars import to_float, to_optional_tensor
from serveops.backends.dispatch import Backend, get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api
from serveops.vocab import VocabShard, to_shard_bounds


@mark_paddle_api
def adjust_logits(
    logits: Tensor,
    token_ids: Tensor,
    prompt_lens: Tensor,
    total_lens: Tensor,
    *,
    repetition: OptionalReals = 1.0,
    frequency: OptionalReals = 0.0,
    presence: OptionalReals = 0.0,
    bias_sequences: Tensor | None = None,
    bias_values: Tensor | None = None,
    bias_until: Tensor | None = None,
    rows: Tensor | None = None,
    shard: VocabShard | None = None,
) -> Tensor:
    """Returns float32 `[B, V]` logits after the bias rules and then the penalties.

    `logits` is float32, float16 or bfloat16, and is not modified. The history of row `b` is
    `token_ids[b, :total_lens[b]]`. The penalties are those of `apply_penalties_`.

    `bias_sequences` is `[B, S, G]`, padded on the right with -1; `bias_values` and `bias_until` are
    `[B, S]`. A rule adds its value to the logit of its sequence's last token, if the history ends
    with the tokens before that one and `total_len < bias_until`. The comparison skips -1. Rules on
    one token add up, in order. `bias_rules` makes them.

    With `rows`, as for `sample`, all but `logits` and `total_lens` are tables of R requests. The
    result's row for request -1 is unspecified.

    With `shard`, the logits and the result are one rank's columns, and ids are those of the whole
    vocabulary. A rank does not know V, so it validates ids against 2^31 - 1.

    Invalid input values: as for `apply_penalties_`; a rule whose last token is outside `[0, V)` or
    whose value is NaN or `+inf`, which is skipped; a request that a table lacks, which counts as
    -1.

    >>> logits = np.array([[20, 20, 5]], np.float16)
    >>> rules = {"bias_sequences": [[[0, 2]]], "bias_values": [[-np.inf]]}
    >>> adjust_logits(logits, [[0]], [0], [1], frequency=0.25, **rules).tolist()
    [[19.75, 20.0, -inf]]
    """
    op = "adjust_logits"
    backend = get_backend(op, "logits", logits)
    return backend.ops.adjust_logits(
        *_convert_shared_arguments(
            backend, op, logits, token_ids, prompt_lens, total_lens, repetition, frequency, presence
        ),
        to_optional_tensor(backend, op, "bias_sequences", bias_sequences, logits),
        to_optional_tensor(backend, op, "bias_values", bias_values, logits),
        to_optional_tensor(backend, op, "bias_until", bias_until, logits),
        to_optional_tensor(backend, op, "rows", rows, logits),
        shard is not None,
        *((0, 0, 0, 0, 0) if shard is None else to_shard_bounds(op, shard)),
    )


@mark_paddle_api
def apply_penalties_(
    logits: Tensor,
    token_ids: Tensor,
    prompt_lens: Tensor,
    total_lens: Tensor,
    *,
    repetition: OptionalReals = 1.0,
    frequency: OptionalReals = 0.0,
    presence: OptionalReals = 0.0,
) -> Tensor:
    """Lowers the float32 `[B, V]` `logits` of the history's tokens in place, and returns them.

    Row `b` of `token_ids`, `[B, L]`, holds `prompt_lens[b]` prompt tokens, then the output up to
    `total_lens[b]`. A logit of a token in either is divided by `repetition` if positive, else
    multiplied. One in the output then loses `frequency * count + presence`. Each setting is a
    scalar or `[B]`, and `None` disables it. An id outside `[0, V)` is skipped: padding, an image's
    placeholder or an invalid draft. A logit that is not finite is unchanged, and no other becomes
    `+inf`.

    Invalid input values: lengths that do not satisfy `0 <= prompt <= total <= L`, a setting that is
    not finite or a `repetition` that is not positive. Fallback output: the row is unchanged.

    >>> logits = np.array([[2, -2, 1, 0.5]], np.float32)
    >>> apply_penalties_(logits, [[0, 0, 1, -1]], [0], [4], repetition=2, frequency=0.5).tolist()
    [[0.0, -4.5, 1.0, 0.5]]
    """
    op = "apply_penalties_"
    backend = get_backend(op, "logits", logits)
    if "float32" not in str(logits.dtype).lower():
        raise TypeError(
            f"{op}: logits must be float32, got {logits.dtype}. For 16-bit logits, which would "
            "lose small penalties to rounding, call adjust_logits; it returns float32"
        )
    backend.ops.apply_penalties_(
        *_convert_shared_arguments(
            backend, op, logits, token_ids, prompt_lens, total_lens, repetition, frequency, presence
        )
    )
    return logits


def _convert_shared_arguments(
    backend: Backend,
    op: str,
    logits: Tensor,
    token_ids: Tensor,
    prompt_lens: Tensor,
    total_lens: Tensor,
    repetition: OptionalReals,
    frequency: OptionalReals,
    presence: OptionalReals,
) -> tuple[Any, ...]:
    """Returns the leading arguments of both native ops."""
    repetitions = frequencies = presences = None
    if not (type(repetition) is type(frequency) is type(presence) is float):
        repetitions, repetition = split_setting(
            backend, op, "repetition", repetition, logits, to_float
        )
        frequencies, frequency = split_setting(
            backend, op, "frequency", frequency, logits, to_float
        )
        presences, presence = split_setting(backend, op, "presence", presence, logits, to_float)
    return (
        logits,
        backend.to_device(op, "token_ids", token_ids, logits),
        backend.to_device(op, "prompt_lens", prompt_lens, logits),
        backend.to_device(op, "total_lens", total_lens, logits),
        repetitions,
        frequencies,
        presences,
        repetition,
        frequency,
        presence,
    )
