"""Fills the disk caches of inductor and Triton in parallel, since compiling is most of a run."""

import contextlib
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from serveops.bench.measure import create_input
from serveops.bench.workload import Workload
from serveops.bench.workloads import generate_all_workloads
from serveops.testing.devices import TorchDevice

_MAX_WORKER_COUNT = 14  # Each worker holds one workload's tensors on the device.


def precompile_baselines(workloads: list[Workload], device: TorchDevice, scale: float) -> None:
    # Inductor's compile workers would compete with this pool, and later with the timed calls.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    baselines = {str(workload): workload.get_baselines(device.kind) for workload in workloads}
    names = [name for name in baselines if any(baseline.is_factory for baseline in baselines[name])]
    modules = {baseline.module for name in names for baseline in baselines[name] if baseline.module}
    worker_count = min(len(os.sched_getaffinity(0)), _MAX_WORKER_COUNT, len(names) // 2)
    if worker_count > 1:
        with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
            jobs = pool.map(partial(_run_baselines, str(device.device), scale, modules), names)
            _import_modules(modules)
            list(jobs)


def _import_modules(modules: set[str]) -> None:
    # Importing vLLM patches inductor, and processes share its cache only if all are patched.
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def _run_baselines(device_name: str, scale: float, modules: set[str], workload_name: str) -> None:
    _import_modules(modules)
    device = TorchDevice(device_name)
    (workload,) = (
        candidate for candidate in generate_all_workloads(scale) if str(candidate) == workload_name
    )
    for baseline in workload.get_baselines(device.kind):
        # `measure_workload` reports a baseline that fails.
        with contextlib.suppress(Exception), torch.no_grad():
            if baseline.is_factory:
                torch.get_device_module(device.device).set_device(device.device)
                arguments = create_input(workload, device)
                baseline.create_function(arguments)(*arguments)
