"""Finds the backend for a tensor.

A backend is a module with two names:

- `ops`: each op, with the flat signature of its function in `serveops.reference`;
- `to_device(op, name, value, like, dtype=None)`: a secondary argument (a list, an array or a
  tensor) as a tensor on the device of `like`, and cast to `dtype` (a name or a dtype) if given.

The framework's tracer can trace the import of a backend on the first call. Nothing is
cached here, so loading one never invalidates a compiled graph.
"""

from typing import Any

import numpy as np

from serveops.backends import numpy_cpu, paddle, torch
from serveops.backends.frameworks import Tensor

type Backend = Any


def get_backend(op: str, name: str, tensor: Tensor) -> Backend:
    if hasattr(tensor, "__torch_dispatch__"):
        if tensor.is_cpu:
            return torch.cpu
        # torch-npu can patch `is_cuda` to be true of NPU tensors.
        device = "cuda" if tensor.is_cuda and not hasattr(tensor, "is_npu") else tensor.device.type
        if device == "cuda":
            return torch.cuda
        if device == "npu":
            return torch.npu
        if device == "meta":
            return torch.cpu
        raise NotImplementedError(f"{op}: there is no kernel for torch's {device} device")
    if isinstance(tensor, np.ndarray):
        return numpy_cpu
    if hasattr(type(tensor), "stop_gradient"):
        return paddle.backend
    raise TypeError(
        f"{op}: {name} must be a NumPy array, a torch tensor or a Paddle tensor, "
        f"got {type(tensor).__name__}"
    )


def load(like: Tensor) -> None:
    """Loads the kernels for the framework and device of `like`, building them if necessary.

    Every op does this on first use. Call it to pay that cost at start-up, or before calling
    `torch.ops.serveops` directly or opening a saved Paddle graph.
    """
    get_backend("load", "like", like)
