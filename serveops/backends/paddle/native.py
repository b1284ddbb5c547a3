"""Loads the Paddle library, an extension module whose functions csrc_paddle/module.cpp lists."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from serveops.backends import faults
from serveops.backends.extensions import import_extension
from serveops.backends.paddle.tracing_attributes import make_value_error
from serveops.builder import cmake, paddle_libraries
from serveops.core.errors import BackendError


def _load_extension(path: str) -> ModuleType:
    # Paddle aborts the process if a second library registers the same names.
    is_registered = "static_op_serveops_batch_gather" in paddle.base.core.get_all_op_names()
    if is_registered and os.path.realpath(path) not in Path("/proc/self/maps").read_text():
        raise BackendError(
            f"Paddle already has the ops of another serveops library than {path}, and can "
            "hold only one. Use one installation, and let serveops.load() load it."
        )
    module = import_extension("serveops_paddle", path)
    module.register_ops()
    # Otherwise Paddle would attribute these ops to the next library that it loads.
    paddle.base.framework.OpProtoHolder.instance().update_op_proto([])
    if hasattr(module, "take_fault_message"):
        faults.register_cuda_reader(module, lambda index: paddle.device.synchronize(f"gpu:{index}"))
    return module


extension: Any = cmake.load_library(
    paddle_libraries.get_libraries(paddle_libraries.get_best_device())[0], _load_extension
)


@functools.cache
def load_gradient_guard() -> Callable[..., Any]:
    """Returns an eager op of (source, result, op name) whose backward raises."""
    extension.declare_gradient_guard()
    load_op_meta_info_and_register_op(extension.__file__)
    return functools.partial(paddle._C_ops._run_custom_op, "serveops_reject_backward")


def take_inference_error() -> Exception | None:
    """Returns and clears the error of shape or dtype inference, which cannot raise it itself."""
    if (error := extension.take_inference_error()) is None:
        return None
    is_type_error, message = error
    return TypeError(message) if is_type_error else make_value_error(message)
