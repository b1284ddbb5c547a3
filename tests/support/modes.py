"""Execution modes for `verify_case`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import serveops
from serveops.core.op_table import OPS

POISON, GUARD_BYTES = 0xA5, 512


def call_compiled(function, arguments):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")(**arguments)


class GuardedAllocations(TorchDispatchMode):
    """Fills the allocations of serveops ops, and guard bytes around them, with POISON."""

    def __init__(self, device):
        super().__init__()
        self.key = getattr(torch.DispatchKey, device.device.type.upper())
        self.buffers = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "serveops":
            with self:
                return op._op_dk(self.key, *args, **kwargs)
        if op is not torch.ops.aten.empty.memory_format:
            return op(*args, **kwargs)
        byte_count = torch.Size(args[0]).numel() * kwargs["dtype"].itemsize
        buffer = torch.full(
            (byte_count + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8, device=kwargs["device"]
        )
        self.buffers.append(buffer)
        result = buffer.new_empty(0, dtype=kwargs["dtype"])
        return result.set_(buffer.untyped_storage(), GUARD_BYTES // result.itemsize, args[0])


def make_guarded_mode(device):
    def call_with_guards(function, arguments):
        with GuardedAllocations(device) as allocations:
            results = function(**arguments)
        assert allocations.buffers or not OPS[function.__name__].results
        for buffer in allocations.buffers:
            assert (buffer[:GUARD_BYTES] == POISON).all()
            assert (buffer[-GUARD_BYTES:] == POISON).all()
        if function is serveops.mrope_positions:  # `verify_case` skips this op's fallback output.
            assert not any(
                (result.view(torch.uint8) == POISON).view(-1, result.itemsize).all(1).any()
                for result in results
                if result.numel()
            )
        return results

    return call_with_guards


def call_without_sync(function, arguments):
    torch.cuda.set_sync_debug_mode("error")
    try:
        return function(**arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _make_zeroed_copies(arguments):
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def call_on_side_stream(function, arguments):
    """Calls `function` on a side stream that writes `arguments` after a delay.

    A kernel on another stream would read zeros.
    """
    delayed_inputs, stream = _make_zeroed_copies(arguments), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000)
        for name, tensor in delayed_inputs.items():
            tensor.copy_(arguments[name])
        results = function(**{**arguments, **delayed_inputs})
    stream.synchronize()
    return results


def call_in_cuda_graph(function, arguments):
    """Captures with inputs of zeros, and replays with the values of `arguments`."""
    if type(steps := arguments.get("steps")) is int:  # A capture rejects constant seeds and steps.
        arguments = {**arguments, "steps": torch.tensor(steps, device="cuda")}
    static_inputs, graph = _make_zeroed_copies(arguments), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            torch.ones(1, device="cuda")  # A graph with no work cannot be replayed.
            results = function(**{**arguments, **static_inputs})
        finally:  # An open capture would fail every later test in the process.
            graph.capture_end()
    for name, tensor in static_inputs.items():
        tensor.copy_(arguments[name])
    graph.replay()
    torch.cuda.synchronize()
    return results


def call_flushing_denormals(function, arguments):
    torch.set_flush_denormal(True)
    try:
        return function(**arguments)
    finally:
        torch.set_flush_denormal(False)
