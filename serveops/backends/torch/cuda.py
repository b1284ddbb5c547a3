"""The backend for torch's CUDA tensors."""

from functools import partial

import torch

from serveops.backends import faults
from serveops.backends.extensions import import_extension
from serveops.backends.torch.compile.graph_capture import make_capture_predicate
from serveops.backends.torch.cpu import ops, to_device
from serveops.builder import cmake, torch_libraries

__all__ = ["ops", "to_device"]

_capture_predicate = make_capture_predicate("torch._inductor.cudagraph_trees")
_extension = cmake.load_library(
    torch_libraries.describe_cuda_library(), partial(import_extension, "serveops_torch_cuda")
)
_extension.set_capture_predicate(_capture_predicate)
faults.register_cuda_reader(_extension, torch.cuda.synchronize)
