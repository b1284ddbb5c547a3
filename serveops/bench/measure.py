"""Measures one workload."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from serveops.bench import cuda_graphs
from serveops.bench.timing import Call, time_eager_calls
from serveops.bench.workload import Arguments, Baseline, Function, Workload, flatten_results
from serveops.testing.devices import TorchDevice

# A workload that moves more than _LARGE_BYTES rotates among inputs that total _ROTATED_BYTES, so
# that it misses the cache. In serving, a smaller input is still cached from the op that wrote it.
_LARGE_BYTES, _ROTATED_BYTES = 16 << 20, 400 << 20
# Four calls of this duration take much longer than the launch of their graph.
_SLOW_CALL_US = 500


def measure_workload(
    workload: Workload, device: TorchDevice, baselines: list[Baseline]
) -> dict[str, Any]:
    """Times serveops and its baselines on `workload`.

    A baseline that raises or disagrees with serveops is listed under "failures", not timed.
    """
    inputs = [create_input(workload, device)]
    results = flatten_results(workload.function(*inputs[0]))
    written_bytes = workload.written_bytes or sum(result.nbytes for result in results)
    moved_bytes = workload.read_bytes + int(written_bytes * (workload.reads_per_write + 1))
    is_large = moved_bytes > _LARGE_BYTES
    input_count = max(
        math.ceil(_ROTATED_BYTES / moved_bytes) if is_large else 1, workload.min_input_count
    )
    # Only a random op's inputs differ: other seeds would change the sizes that baselines compile.
    inputs += [
        create_input(workload, device, seed=index if workload.compared_call_count else 0)
        for index in range(1, input_count)
    ]

    functions, failures = {Baseline("serveops", workload.function): workload.function}, []
    for baseline in baselines:
        try:
            functions[baseline] = verify_baseline(workload, baseline, device, inputs[0])
        except Exception as error:
            failures.append(f"{workload}: {baseline.name}: {error!r:.200}")

    if device.kind == "cpu" and is_large:
        # If the allocator keeps freed memory, this allocation takes the first page faults.
        torch.zeros(2 * len(functions) * input_count * written_bytes, dtype=torch.uint8)
    calls = [_create_rotating_call(function, inputs) for function in functions.values()]
    timings: list[dict[str, Any]] = []
    for (baseline, function), call, eager_us in zip(
        functions.items(), calls, time_eager_calls(calls, device.synchronize), strict=True
    ):
        timings.append(timing := {"name": baseline.name, "eager_us": round(eager_us, 2)})
        if device.kind != "cuda":
            continue
        timing["extra_bytes"] = cuda_graphs.measure_temporary_bytes(partial(function, *inputs[0]))
        if baseline.is_capturable:
            min_call_count = 4 if eager_us > _SLOW_CALL_US else 16 if is_large else 100
            call_count = math.ceil(min_call_count / input_count) * input_count
            graph_us, launch_count = cuda_graphs.time_graph(call, call_count)
            timing.update(graph_us=round(graph_us, 2), launches=launch_count)
    return {
        "op": workload.op,
        "workload": workload.name,
        "batch": workload.batch_size,
        "neighbour": workload.is_edge_case,
        "uncached_bytes": moved_bytes if is_large else 0,
        "ours": timings[0],
        "peers": timings[1:],
        "failures": failures,
    }


def verify_baseline(
    workload: Workload, baseline: Baseline, device: TorchDevice, arguments: Arguments
) -> Function:
    """Returns the baseline's function. Raises if its result disagrees with serveops'."""

    def compute_result(function: Function) -> Any:
        if workload.compared_call_count:
            return torch.stack([function(*arguments) for _ in range(workload.compared_call_count)])
        # An in-place op needs a new input, or both results would be the same tensor.
        is_in_place = workload.op.endswith("_")
        return function(*(create_input(workload, device) if is_in_place else arguments))

    function = baseline.create_function(arguments)
    comparator = baseline.comparator or workload.comparator
    if not comparator(compute_result(workload.function), compute_result(function), arguments):
        raise AssertionError(f"serveops and the baseline {baseline.name!r} disagree on {workload}")
    if device.kind == "cuda" and baseline.is_capturable:
        cuda_graphs.check_call_is_capturable(partial(function, *arguments))
    return function


def create_input(workload: Workload, device: TorchDevice, seed: int = 0) -> Arguments:
    torch.manual_seed(seed)
    with device.device:
        return workload.create_arguments()


def _create_rotating_call(function: Function, inputs: Sequence[Arguments]) -> Call:
    if len(inputs) == 1:
        return partial(function, *inputs[0])
    # Recent results stay allocated, or each call would write to the cached buffer of the last.
    input_cycle, recent_results = itertools.cycle(inputs), deque[Any](maxlen=len(inputs))
    return lambda: recent_results.append(function(*next(input_cycle)))
