"""Device time, launch count and temporary memory of a call on CUDA."""

import ctypes
import statistics
import time
from typing import Any

import torch

from serveops.bench.timing import Call


def _capture_graph(call: Call, call_count: int) -> Any:
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    # torch.cuda.graph would also collect garbage and empty the allocator's cache each time.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(call_count):
            call()
        graph.capture_end()
    return graph


def check_call_is_capturable(call: Call) -> None:
    """Raises if `call` synchronizes. A failed capture would invalidate the rest of the run."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def time_graph(call: Call, call_count: int) -> tuple[float, int]:
    """Returns microseconds and launches per call, in a replayed graph of `call_count` calls."""
    graph, node_count = _capture_graph(call, call_count), ctypes.c_size_t()
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(node_count))
    # Warm-up: memory that was just mapped or freed slows the first milliseconds.
    deadline = time.perf_counter() + 0.02
    while time.perf_counter() < deadline:
        graph.replay()
        torch.cuda.synchronize()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return milliseconds * 1e3 / call_count, round(node_count.value / call_count)


def measure_temporary_bytes(call: Call) -> int:
    """Returns the peak bytes that `call` allocates, minus the size of its results."""
    torch.cuda.reset_peak_memory_stats()
    results = call()
    temporary_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return temporary_bytes
