"""The backend for torch's CPU and meta tensors. Importing it defines `torch.ops.serveops`."""

from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from serveops.backends.extensions import import_extension
from serveops.backends.torch.compile.inplace_writes import define_traced_inplace_op
from serveops.backends.torch.tensors import to_device
from serveops.builder import cmake, torch_libraries
from serveops.core.op_table import SIGNATURES, Signature

__all__ = ["ops", "to_device"]

_extension = cmake.load_library(
    torch_libraries.describe_cpu_library(), partial(import_extension, "serveops_torch_cpu")
)


class _Operator:
    """A descriptor: the registered operator under torch.compile, and otherwise its eager call.

    A wrapper function would make torch.compile share one code cache among all ops.
    """

    def __init__(self, signature: Signature) -> None:
        op, overload = signature.op, signature.overload
        registered_op = getattr(getattr(torch.ops.serveops, op), overload or "default")
        self.eager = _extension.create_eager_call(
            f"serveops::{op}", overload, registered_op, torch.Tensor, torch.nn.Parameter
        )
        self.traced = (
            define_traced_inplace_op(registered_op, signature)
            if signature.written
            else registered_op
        )

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self.traced if is_dynamo_compiling() else self.eager


def _register_fake_kernel(signature: Signature) -> None:
    """Registers Python shape inference for the overload `signature`.

    C++ Meta kernels cannot express a size that comes from a tensor's contents.
    """

    def infer_results(*arguments: Any) -> Any:
        # torch omits trailing arguments that equal their default, which is None here.
        values = dict(zip(signature.names, arguments, strict=False))
        size = torch.library.get_ctx().new_dynamic_size()
        parameters = SIGNATURES[signature.op].parameters
        return getattr(ops, signature.op)(
            *(
                size if parameter.type == "Size" else values.get(parameter.name)
                for parameter in parameters
            )
        )

    torch.library.register_fake(f"serveops::{signature.op}.{signature.overload}", infer_results)


ops = type("Ops", (), {name: _Operator(signature) for name, signature in SIGNATURES.items()})()
for _signature in SIGNATURES.values():
    if _signature.overload:
        _register_fake_kernel(_signature)
