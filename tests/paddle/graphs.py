"""Modes that call an op inside a graph, for `verify_case`."""

from contextlib import contextmanager

import paddle
from paddle.jit.sot import psdb
from paddle.jit.sot.infer_meta import InferMetaCache
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.jit.sot.utils import envs
from paddle.static import InputSpec


def bind_constants(function, arguments):
    """Returns `function` as a function of its tensor arguments alone, and those tensors."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, paddle.Tensor)}
    constants = {name: value for name, value in arguments.items() if name not in tensors}

    def run_step(tensors):
        return function(**tensors, **constants)

    return run_step, tensors


def make_dynamic_specs(tensors):
    return {
        name: InputSpec([None] * tensor.ndim, tensor.dtype, name)
        for name, tensor in tensors.items()
    }


def trace_with_sot(function, strict=True):
    """Returns `function` traced by SOT.

    With `strict`, a graph break or a fallback to eager mode is an error.
    """
    psdb.NO_BREAKGRAPH_CODES.clear()
    if strict:
        psdb.check_no_breakgraph(function)
    static_function = paddle.jit.to_static(function, full_graph=False)
    OpcodeExecutorCache().clear()
    InferMetaCache().clear()

    def call_traced_function(*arguments):
        # By default SOT runs a function eagerly if it has few ops, or an empty input.
        with (
            envs.min_graph_size_guard(0),
            envs.enable_0_size_fallback_guard(False),
            envs.strict_mode_guard(strict),
        ):
            return static_function(*arguments)

    return call_traced_function


def call_with_sot(function, arguments, strict=True):
    step, tensors = bind_constants(function, arguments)
    return trace_with_sot(step, strict)(tensors)


def call_full_graph(function, arguments):
    step, tensors = bind_constants(function, arguments)
    static_function = paddle.jit.to_static(step, [make_dynamic_specs(tensors)], full_graph=True)
    return static_function(tensors)


def save_graph(step, tensors, prefix):
    static_function = paddle.jit.to_static(step, [make_dynamic_specs(tensors)], full_graph=True)
    paddle.jit.save(static_function, str(prefix))


@contextmanager
def build_static_program():
    """Enters static mode with a new program."""
    paddle.enable_static()
    try:
        with paddle.static.program_guard(paddle.static.Program()):
            yield
    finally:
        paddle.disable_static()
