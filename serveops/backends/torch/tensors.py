"""Moves secondary arguments to the device of a torch input."""

from typing import Any

import torch

from serveops.backends.frameworks import is_paddle, to_host_array
from serveops.backends.torch.compile.host_values import trace_host_tensor


def to_device(op: str, name: str, value: Any, like: torch.Tensor, dtype: Any = None) -> Any:
    if not isinstance(value, torch.Tensor):
        value = _to_host_tensor(op, name, value)
        if not like.is_cpu:
            value = _copy_to_device(op, name, value, like.device)
    elif value.is_cpu != like.is_cpu:
        if like.is_cpu:
            raise ValueError(f"{op}: {name} must be on cpu like the input, got {value.device}")
        # A pinned tensor is copied asynchronously, and the caller may reuse it before then.
        value = _copy_to_device(op, name, value.clone(), like.device)
    if dtype is None:
        return value
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    return value if value.dtype == dtype else value.to(dtype)


def _to_host_tensor(op: str, name: str, value: Any) -> torch.Tensor:
    # torch 2.11 cannot trace `is_paddle` on a symbolic number.
    if not isinstance(value, (int, float)) and is_paddle(value):
        raise TypeError(
            f"{op}: {name} must not be a Paddle tensor when the input is a torch tensor"
        )
    if torch.compiler.is_compiling():
        return trace_host_tensor(value)
    return torch.from_numpy(to_host_array(op, name, value))


def _copy_to_device(op: str, name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # torch.compile keeps such copies out of its graph captures.
    is_eager_cuda = not torch.compiler.is_compiling() and device.type == "cuda"
    if is_eager_cuda and torch.cuda.is_current_stream_capturing() and tensor.numel():
        raise ValueError(
            f"{op}: {name} must be a device tensor while a CUDA graph is captured, got a value on "
            "the host; make the tensor before the capture"
        )
    return tensor.to(device, non_blocking=True)
