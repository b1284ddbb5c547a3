"""Converts the filter keywords of the sampling ops to the arguments of their native ops."""

from typing import Any, Literal

import numpy as np

from serveops.arguments.per_row import split_setting
from serveops.arguments.scalars import to_float, to_int
from serveops.backends.dispatch import Backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import make_value_error

type FilterOrder = Literal["min_p_first", "min_p_last", "joint"]

_FILTER_ORDERS = ("min_p_first", "min_p_last", "joint")  # As in the C++ enum FilterOrder.


def encode_filter_order(op: str, filter_order: FilterOrder) -> int:
    if not isinstance(filter_order, str) or filter_order not in _FILTER_ORDERS:
        raise make_value_error(
            f'{op}: filter_order must be "min_p_first", "min_p_last" or "joint", '
            f"got {filter_order!r}"
        )
    return _FILTER_ORDERS.index(filter_order)


def convert_filters(
    backend: Backend,
    op: str,
    logits: Tensor,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    min_p: Any,
    token_bitmask: Tensor | None,
    rows: Tensor | None,
    filter_order: FilterOrder,
    truncate_top_p: bool,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Returns the native arguments up to `token_bitmask`, and those after it.

    The first group starts at `temperature_tensor`.
    """
    # Engines wait for this call at every step, so values of the plain types skip the helpers.
    temperatures = top_ks = top_ps = min_ps = None
    if type(top_k) is not int:
        top_ks, top_k = split_setting(backend, op, "top_k", top_k, logits, to_int)
    elif top_k != 0:
        top_k = to_int(op, "top_k", top_k)
    if not (type(temperature) is type(top_p) is type(min_p) is float):
        temperatures, temperature = split_setting(
            backend, op, "temperature", temperature, logits, to_float
        )
        top_ps, top_p = split_setting(backend, op, "top_p", top_p, logits, to_float)
        min_ps, min_p = split_setting(backend, op, "min_p", min_p, logits, to_float)
    if token_bitmask is not None:
        token_bitmask = backend.to_device(op, "token_bitmask", token_bitmask, logits)
    if rows is not None:
        rows = backend.to_device(op, "rows", rows, logits)
    order_code = 0 if filter_order == "min_p_first" else encode_filter_order(op, filter_order)
    if truncate_top_p is not False:
        if not isinstance(truncate_top_p, (bool, np.bool_)):
            raise TypeError(f"{op}: truncate_top_p must be a bool, got {truncate_top_p!r}")
        truncate_top_p = bool(truncate_top_p)
    return (
        (temperatures, top_ks, top_ps, min_ps, token_bitmask),
        (temperature, top_k, top_p, min_p, rows, order_code, truncate_top_p),
    )
