"""Loads the code that needs Paddle's private API, once a graph writes in place.

Until then nothing in Paddle is replaced. Paddle offers no hook for the loading or the running of
a graph, so `sys.monitoring` observes those functions' returns.

Paddle is imported inside the functions, because importing Paddle imports this module.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, ModuleType
from typing import Any

from serveops.backends.paddle.tracing_attributes import mark_graph_break
from serveops.core.errors import BackendError

# Set on each op that writes for serveops. It holds one label, "<op>: <parameter>", for each
# written operand. Saved graphs contain it.
WRITES_ATTRIBUTE = "serveops_writes"
# The `sys.monitoring` tool ids that Python does not reserve.
_UNRESERVED_TOOL_IDS = (4, 3)

# The cause of each component's failure, by the component's name.
failures: dict[str, str] = {}
_return_callbacks: dict[CodeType, Callable[[Any], None]] = {}


@contextmanager
def record_failure(component: str) -> Iterator[None]:
    """Defers an incompatibility with Paddle to the graphs that depend on `component`."""
    try:
        yield
    except Exception as error:  # A program with no in-place op must not fail.
        failures[component] = f"{type(error).__name__}: {error}"


def raise_recorded_failure() -> None:
    import paddle

    for component, cause in failures.items():
        message = (
            f"serveops cannot write in place in a graph of Paddle {paddle.__version__}: "
            f"{component} failed with {cause}. Use Paddle 3.3, or call the op in eager mode."
        )
        raise mark_graph_break(BackendError(message))


def import_without_sot(module_name: str) -> ModuleType:
    """Stops a running SOT call from translating import hooks and build tools, and failing."""
    import paddle

    set_eval_frame = getattr(paddle.base.core, "set_eval_frame", lambda callback: None)
    # Not a context manager: SOT restores its callback when the frame that cleared it returns.
    callback = set_eval_frame(None)
    try:
        return importlib.import_module(module_name)
    finally:
        set_eval_frame(callback)


def activate_passes() -> None:
    """Installs the passes that preserve in-place writes, or raises `BackendError`."""
    component = "installing the passes"
    failures.pop(component, None)
    with record_failure(component):
        import_without_sot(f"{__package__}.passes").install_passes()
    raise_recorded_failure()


def monitor_returns(function: Callable[..., Any], callback: Callable[[Any], None]) -> None:
    """Calls `callback(result)` whenever `function` returns, without replacing `function`."""
    monitoring = sys.monitoring
    for tool_id in _UNRESERVED_TOOL_IDS:
        with suppress(ValueError):
            monitoring.use_tool_id(tool_id, "serveops")
        if monitoring.get_tool(tool_id) == "serveops":
            break
    else:
        raise LookupError(f"the sys.monitoring tool ids {_UNRESERVED_TOOL_IDS} are both in use")
    code = inspect.unwrap(function).__code__
    _return_callbacks[code] = callback
    monitoring.register_callback(tool_id, monitoring.events.PY_RETURN, _dispatch_return)
    monitoring.set_local_events(tool_id, code, monitoring.events.PY_RETURN)


def _dispatch_return(code: CodeType, offset: int, result: Any) -> None:
    _return_callbacks[code](result)


def monitor_graph_loading() -> None:
    """Activates the passes when Paddle loads a graph that has serveops writes.

    Loading a graph calls no serveops function that could activate them.
    """
    import paddle

    with record_failure("monitoring paddle.jit.load"):
        monitor_returns(paddle.jit.load, _activate_for_layer)
        monitor_returns(
            paddle.static.load_inference_model,
            lambda load_result: _activate_for_program(load_result[0]),
        )


def _activate_for_layer(layer: Any) -> None:
    for method_name in getattr(layer, "_program_holder_dict", ["forward"]):
        _activate_for_program(layer.program(method_name))


def _activate_for_program(program: Any) -> None:
    import paddle

    if isinstance(program, paddle.pir.Program) and has_writes(program.global_block()):
        activate_passes()
        _restore_write_attributes(program.global_block())


def _restore_write_attributes(block: Any) -> None:
    """Restores the write attribute of the built-in ops in `block`, which saving drops.

    An example is the op that copies a written view to its base.
    """
    ops = list(_iterate_ops(block))
    labels = [op.attrs()[WRITES_ATTRIBUTE] for op in ops if op.has_attr(WRITES_ATTRIBUTE)]
    label = [op_label for op_labels in labels for op_label in op_labels][:1]
    for op in ops:
        if op.has_attr(WRITES_ATTRIBUTE):
            label = op.attrs()[WRITES_ATTRIBUTE][:1] or label
        elif label and op.name() == "pd_op.set_value_with_tensor_":
            op.set_str_array_attr(WRITES_ATTRIBUTE, label)


def _iterate_ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for nested_block in op.blocks():
            yield from _iterate_ops(nested_block)


def has_writes(block: Any) -> bool:
    """Whether `block`, or a branch or a loop in it, has a serveops op that writes in place."""
    return any(op.has_attr(WRITES_ATTRIBUTE) for op in _iterate_ops(block))
