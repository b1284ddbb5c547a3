"""Converts token ids from the containers of configs and requests to rectangular lists."""

from collections.abc import Iterable
from typing import Any

from serveops.arguments.scalars import is_framework_tensor


def is_collection(value: Any) -> bool:
    """Whether `value` holds items on the host, as a list, a set or an array does."""
    if isinstance(value, (int, str, bytes)) or is_framework_tensor(value):
        return False
    return isinstance(value, Iterable) and getattr(value, "ndim", 1) > 0


def pad_token_ids(ids: Any) -> Any:
    """Returns nested collections of ids as rectangular lists. -1 replaces `None`, and pads.

    A scalar id in a list of collections becomes a one-element row. Tensors and arrays are returned
    unchanged.
    """
    # torch 2.11 cannot trace `hasattr` on a symbolic int.
    if ids is None or isinstance(ids, int) or hasattr(ids, "ndim") or not is_collection(ids):
        return ids
    nested_ids = _convert_to_lists(ids)
    return _pad_to_shape(nested_ids, _get_shape(nested_ids))


def pad_token_sequences(sequences: Any) -> Any:
    """Like `pad_token_ids`, but returns `None` for a list that is empty or holds only `None`."""
    if isinstance(sequences, (list, tuple, set)) and all(item is None for item in sequences):
        return None
    return pad_token_ids(sequences)


def _convert_to_lists(ids: Any) -> Any:
    if is_collection(ids):
        return [_convert_to_lists(item) for item in ids]
    return -1 if ids is None else ids


def _get_shape(ids: Any) -> list[int]:
    """Returns the maximum length of the nested lists of `ids` at each depth."""
    shape, lists = [], [ids]
    while lists:
        shape.append(max([len(items) for items in lists]))
        lists = [item for items in lists for item in items if isinstance(item, list)]
    return shape


def _pad_to_shape(ids: Any, shape: list[int]) -> Any:
    if not shape:
        return ids
    items = ids if isinstance(ids, list) else [ids]
    return [_pad_to_shape(item, shape[1:]) for item in items + [-1] * (shape[0] - len(items))]
