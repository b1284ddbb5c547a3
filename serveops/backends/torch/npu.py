"""The backend for torch-npu's tensors."""

from functools import partial

import torch

from serveops.backends import faults
from serveops.backends.extensions import import_extension
from serveops.backends.torch.compile.graph_capture import make_capture_predicate
from serveops.backends.torch.cpu import ops, to_device
from serveops.builder import cann_toolkit, cmake, torch_libraries
from serveops.core.errors import BackendError

__all__ = ["ops", "to_device"]


def _load_kernels() -> None:
    try:
        _extension.load_kernels(torch.npu.current_device())
    except RuntimeError as error:
        raise BackendError(
            f"{error}, on {torch.npu.get_device_name()}. CANN's log, under ~/ascend/log, has the "
            f"cause. If {_extension.__file__} was built with another CANN, delete it."
        ) from None


def _read_faults(wait: bool) -> str:
    messages = []
    for device in faults.list_used_devices(_extension):
        with torch.npu.device(device):
            if wait:
                torch.npu.synchronize()
            messages.append(_extension.take_fault_message(device))
    return "\n".join(filter(None, messages))


# SOC_VERSION selects the build target, but need not match the installed chip.
cann_toolkit.get_chip_family(torch.npu.get_device_name(), "this NPU")
_capture_predicate = make_capture_predicate("torch_npu.npu._graph_tree")
_extension = cmake.load_library(
    torch_libraries.describe_npu_library(), partial(import_extension, "serveops_torch_npu")
)
_extension.set_capture_predicate(_capture_predicate)
_load_kernels()
faults.register_reader(_read_faults)
