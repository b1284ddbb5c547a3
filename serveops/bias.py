"""Builds one request's bias rules for `adjust_logits`, on the host."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from serveops.arguments.scalars import is_framework_tensor, to_float, to_int
from serveops.arguments.token_ids import is_collection

_OP = "bias_rules"
# This bound fits both an int32 and an int64 `until` table.
_NO_EXPIRY = 2**31 - 1
# Finite, so that a stop id is still sampled when a bitmask forbids every other token.
_MIN_TOKENS_BIAS = -1e30


class BiasRules(NamedTuple):
    """One request's row of each bias table of `adjust_logits`, as NumPy arrays.

    Attributes:
        sequences: int64 `[S, G]`, padded with -1.
        values: float32 `[S]`.
        until: int64 `[S]`.
    """

    sequences: np.ndarray
    values: np.ndarray
    until: np.ndarray


class _Rule(NamedTuple):
    sequence: list[int]
    value: float
    until: int = _NO_EXPIRY


def bias_rules(
    *,
    logit_bias: Mapping[Any, float] | Iterable[Sequence[Any]] | None = None,
    bad_words: Iterable[Sequence[int] | None] | None = (),
    min_tokens: int | None = 0,
    stop_ids: Iterable[int | None] | int | None = (),
    prompt_len: int | None = None,
    count: int | None = None,
    length: int | None = None,
) -> BiasRules:
    """One request's rules for `adjust_logits`, made on the host. `None` disables a feature.

    `logit_bias` is a mapping or a list of pairs. A key is an id, an id as a JSON string, or a
    sequence of ids whose last is biased after the others. Each of `bad_words` is a sequence of ids
    whose last is forbidden after the others.

    `stop_ids` get a bias of -1e30 until the output has `min_tokens` tokens, so they are sampled
    only if nothing else is allowed, as at the end of a grammar. This requires `prompt_len`, the
    request's entry of `prompt_lens`.

    With `count` and `length`, the rules are padded to that S and G, to fill a row of an engine's
    tables.

    >>> rules = bias_rules(logit_bias={"5": 1.5}, bad_words=[[3, 4]], count=3)
    >>> rules.sequences.tolist(), rules.values.tolist()
    ([[5, -1], [3, 4], [-1, -1]], [1.5, -inf, 0.0])
    """
    pairs = logit_bias.items() if isinstance(logit_bias, Mapping) else logit_bias
    rules = [
        *(_make_logit_bias_rule(pair) for pair in _list_items(pairs)),
        *(_Rule(_parse_sequence("bad_words", word), -math.inf) for word in _list_items(bad_words)),
        *_make_min_tokens_rules(min_tokens, stop_ids, prompt_len),
    ]
    max_length = max((len(rule.sequence) for rule in rules), default=1)
    count = len(rules) if count is None else count
    length = max_length if length is None else length
    if len(rules) > count or max_length > length:
        raise ValueError(
            f"{_OP}: {len(rules)} rules of up to {max_length} tokens do not fit "
            f"count={count} and length={length}"
        )
    tables = BiasRules(
        np.full((count, length), -1), np.zeros(count, np.float32), np.full(count, _NO_EXPIRY)
    )
    for index, rule in enumerate(rules):
        tables.sequences[index, : len(rule.sequence)] = rule.sequence
        tables.values[index], tables.until[index] = rule.value, rule.until
    return tables


def _list_items(value: Any) -> list[Any]:
    """Returns the items of a collection or tensor `value`, or else `[value]`, without `None`."""
    value = value.tolist() if is_framework_tensor(value) else value
    return [item for item in (value if is_collection(value) else [value]) if item is not None]


def _parse_sequence(name: str, ids: Any) -> list[int]:
    ids = ids.tolist() if is_framework_tensor(ids) else ids
    if not is_collection(ids):
        raise TypeError(f"{_OP}: each of {name} must be a sequence of token ids, got {ids!r}")
    sequence = [to_int(_OP, f"each id of {name}", token) for token in ids]
    if min(sequence, default=-1) < 0:
        raise ValueError(
            f"{_OP}: each of {name} must have one or more ids, none negative, got {sequence}"
        )
    return sequence


def _make_logit_bias_rule(pair: Any) -> _Rule:
    if not is_collection(pair) or isinstance(pair, Mapping) or len(pair) != 2:
        raise TypeError(
            f"{_OP}: logit_bias must be a mapping or a list of (id, value) pairs, got {pair!r}"
        )
    key, value = pair
    if isinstance(key, str):
        try:
            key = int(key)
        except ValueError:
            raise ValueError(
                f"{_OP}: each key of logit_bias must be a token id, got {key!r}; encode text "
                "with the tokenizer first"
            ) from None
    sequence = _parse_sequence("logit_bias", _list_items(key))
    value = 0.0 if value is None else to_float(_OP, "each value of logit_bias", value)
    if not value <= np.finfo(np.float32).max.item():
        raise ValueError(f"{_OP}: logit_bias must be finite or -inf, got {value} for id {key}")
    return _Rule(sequence, value)


def _make_min_tokens_rules(min_tokens: Any, stop_ids: Any, prompt_len: Any) -> list[_Rule]:
    min_tokens = 0 if min_tokens is None else to_int(_OP, "min_tokens", min_tokens)
    ids = [token for token in _list_items(stop_ids) if token != -1] if min_tokens > 0 else []
    if not ids:
        return []
    if prompt_len is None or (prompt_len := to_int(_OP, "prompt_len", prompt_len)) < 0:
        raise ValueError(
            f"{_OP}: min_tokens={min_tokens} counts from the end of the prompt, so prompt_len "
            f"must be the prompt's length, got {prompt_len}"
        )
    expiry_length = min(prompt_len + min_tokens, _NO_EXPIRY)
    unique_ids = dict.fromkeys(_parse_sequence("stop_ids", ids))
    return [_Rule([token], _MIN_TOKENS_BIAS, expiry_length) for token in unique_ids]
