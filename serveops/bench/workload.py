"""A workload: one op on one input, and the baselines that compute the same result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch

from serveops.core.op_table import OPS

type Function = Callable[..., Any]
type Arguments = tuple[Any, ...]
# Takes serveops' result, a baseline's result and their arguments. True if the results agree.
type Comparator = Callable[[Any, Any, Arguments], bool]


@dataclass(frozen=True)
class Baseline:
    name: str
    function: Function
    is_capturable: bool = True  # False if `function` synchronizes, which a CUDA graph forbids.
    devices: tuple[str, ...] = ("cpu", "cuda", "npu")
    module: str = ""  # An optional dependency. The baseline is skipped if it is not installed.
    is_factory: bool = False  # If set, `function(*arguments)` returns the function to time.
    comparator: Comparator | None = None  # Replaces `Workload.comparator`.

    def create_function(self, arguments: Arguments) -> Function:
        return self.function(*arguments) if self.is_factory else self.function


def flatten_results(results: Any) -> list[Any]:
    return list(results) if isinstance(results, (tuple, list)) else [results]


def has_equal_values(actual: Any, expected: Any, arguments: Arguments, atol: float = 0) -> bool:
    """Whether each result in `actual` equals that in `expected`.

    `atol` applies only to floating-point tensors, so ids and ranks must be equal.
    """
    for actual_result, expected_result in zip(
        flatten_results(actual), flatten_results(expected), strict=True
    ):
        expected_result = torch.as_tensor(expected_result).to(actual_result)
        is_inexact = (
            atol
            and actual_result.is_floating_point()
            and actual_result.shape == expected_result.shape
        )
        if not (
            torch.allclose(actual_result, expected_result, atol=atol)
            if is_inexact
            else torch.equal(actual_result, expected_result)
        ):
            return False
    return True


@dataclass(frozen=True)
class Workload:
    op: str
    name: str
    create_arguments: Callable[[], Arguments]  # Called with the device as torch's default device.
    function: Function
    baselines: list[Baseline] = field(default_factory=list)
    # The op must read `read_bytes`, plus `reads_per_write` bytes for each byte that it writes.
    reads_per_write: float = 0.0
    read_bytes: int = 0
    written_bytes: int = 0  # Defaults to the size of the results.
    comparator: Comparator = has_equal_values
    # For a random op: `comparator` gets the stacked results of this many calls.
    compared_call_count: int = 0
    min_input_count: int = 1  # Calls rotate among at least this many inputs.
    batch_size: int = 0  # Workloads that differ only in `batch_size` share a table row.
    runs_on_cpu: bool = True  # False if the workload is too slow for a CPU, or does not apply.
    runs_on_npu: bool = True  # If True, the op must also have an NPU kernel.
    is_edge_case: bool = False  # Timed only with --neighbours, to find performance outliers.
    suite: str = ""  # The value of --suite that selects this workload.

    def __str__(self) -> str:
        return f"{self.op} {self.name}" + f", batch {self.batch_size}" * bool(self.batch_size)

    def is_supported(self, device_kind: str) -> bool:
        if device_kind == "npu":
            return self.runs_on_npu and "npu" in OPS[self.op].devices
        return self.runs_on_cpu or device_kind != "cpu"

    def get_baselines(self, device_kind: str) -> list[Baseline]:
        """Returns the installed baselines that run on `device_kind`.

        An edge case has only other libraries' kernels as baselines, to keep a run short.
        """
        return [
            baseline
            for baseline in self.baselines
            if device_kind in baseline.devices
            and (
                find_spec(baseline.module.partition(".")[0])
                if baseline.module
                else not self.is_edge_case
            )
        ]


def create_torch_baselines(function: Function) -> list[Baseline]:
    """Returns two baselines: `function` in eager mode, and compiled for static shapes."""

    def compile_function(*arguments: Any) -> Function:
        torch.compiler.reset()
        # Autotuning results from `precompile_baselines` are noisy: its processes share the device.
        options = {"autotune_local_cache": False}
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    return [
        Baseline("torch", function),
        Baseline("torch.compile", compile_function, devices=("cpu", "cuda"), is_factory=True),
    ]


def scale_size(size: int, scale: float) -> int:
    return max(round(size * scale), 1)


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
