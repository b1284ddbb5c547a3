"""The ops in Paddle's CUDA graphs. Collected only if Paddle has a GPU."""

import numpy as np
import paddle
import pytest
from paddle.device.cuda.graphs import CUDAGraph

from serveops.testing.cases import get_all_cases
from serveops.testing.devices import PaddleDevice
from serveops.testing.verify import verify_case


def call_in_cuda_graph(function, arguments):
    """Captures the call on zeros, then replays the graph with the values of `arguments`."""
    tensors = {
        name: tensor for name, tensor in arguments.items() if isinstance(tensor, paddle.Tensor)
    }
    buffers = {
        name: paddle.to_tensor(np.zeros_like(tensor.numpy())) for name, tensor in tensors.items()
    }
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        results = function(**{**arguments, **buffers})
    finally:
        graph.capture_end()
    for name, buffer in buffers.items():
        buffer.copy_(tensors[name], True)
    graph.replay()
    paddle.device.synchronize()
    copies = [result.clone() for result in paddle.utils.flatten(results)]
    graph.reset()
    return copies


def is_capturable(case):
    """Whether `case` is valid, reads no size from the device and has no list to copy."""
    has_lists = any(isinstance(value, list) for value in case.arguments.values())
    return not (case.argument_error or case.reads_device or has_lists)


@pytest.mark.parametrize("case", list(filter(is_capturable, get_all_cases())), ids=str)
def test_op_matches_reference_in_cuda_graph(case):
    paddle.set_device("gpu")
    verify_case(case, PaddleDevice("gpu"), mode=call_in_cuda_graph)
