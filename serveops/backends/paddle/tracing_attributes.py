"""Sets the private attributes that Paddle's tracers read, without importing Paddle."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

_UNIFIED = SimpleNamespace(need_transform=lambda _: False, need_capture_control_flow=lambda: False)


def mark_paddle_api[Function: Callable[..., Any]](function: Function) -> Function:
    """Makes `to_static` call `function` without transforming it, like `paddle.jit.marker.unified`.

    The attribute must exist before the first call, which is when serveops first imports Paddle.
    """
    vars(function)["___jit_transform_options___"] = _UNIFIED
    return function


def mark_graph_break[Error: Exception](error: Error) -> Error:
    """Makes SOT fall back to an eager call on `error`, instead of raising its `InnerError`."""
    vars(error)["__SOT_EXTRA_INFO__"] = SimpleNamespace(need_breakgraph=True)
    return error


def make_value_error(message: str) -> ValueError:
    """Returns a `ValueError` that reaches the caller as one under SOT too."""
    return mark_graph_break(ValueError(message))
