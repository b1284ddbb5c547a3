"""Detects and makes in-place updates of a tensor of any framework."""

import sys

from serveops.backends.frameworks import Tensor, is_paddle, is_torch


def get_version(tensor: Tensor) -> list[int]:
    """Returns the in-place write count and the address of `tensor`, or [] if they are unknown.

    torch does not count writes to an inference tensor, or writes through `.data`.
    """
    if is_torch(tensor):
        if sys.modules["torch"].compiler.is_compiling():
            return []
        return [0 if tensor.is_inference() else tensor._version, tensor.data_ptr()]
    if is_paddle(tensor) and sys.modules["paddle"].in_dynamic_mode():
        return [tensor.inplace_version, tensor.data_ptr()]
    return []


def copy_in_place(destination: Tensor, source: Tensor) -> None:
    """Overwrites `destination` with `source`, outside autograd, and keeps its address."""
    if is_torch(destination):
        with sys.modules["torch"].inference_mode():  # `destination` may be an inference tensor.
            destination.copy_(source)
    elif is_paddle(destination):
        destination.detach().copy_(source.detach(), False)
    else:
        destination[...] = source
