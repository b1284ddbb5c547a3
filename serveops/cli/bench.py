"""Times every op beside its baselines, on the best available device."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from serveops.bench.report.chart import draw_chart
from serveops.bench.report.runs import Result, Run, read_runs, write_run
from serveops.bench.report.tables import format_results
from serveops.builder import installed
from serveops.cli.environment import format_versions, get_versions
from serveops.core.errors import BackendError
from serveops.core.op_table import OPS
from serveops.testing.devices import Device, PaddleDevice, TorchDevice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "filter", nargs="*", help="only workloads whose op or name contains one of these strings"
    )
    add_argument("--device", help="cpu, cuda, cuda:N, npu or npu:N")
    add_argument("--suite", choices=["top-p", "lm-head"], help="only the workloads of this suite")
    add_argument(
        "--neighbours", action="store_true", help="add edge cases, to find performance outliers"
    )
    add_argument(
        "--paddle", action="store_true", help="time eager Paddle calls; the default with no torch"
    )
    add_argument("--no-peers", action="store_true", help="time serveops without the baselines")
    add_argument("--scale", type=float, default=1.0, help="multiply each batch size")
    add_argument("--json", type=Path, help="write the results to this file")
    add_argument("--chart", type=Path, help="draw the headline results to this .png or .svg")
    add_argument("--show", type=Path, nargs="+", help="report earlier JSON instead of measuring")


def run_command(options: argparse.Namespace) -> int:
    for path in filter(None, (options.json, options.chart)):
        if not path.parent.is_dir():
            raise BackendError(f"cannot write {path}: its directory does not exist. Create it.")
    if options.show:
        try:
            run = read_runs(options.show)
            table = format_results(run["results"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "not a benchmark run"
            raise BackendError(
                f"cannot show {', '.join(map(str, options.show))}: {cause}. "
                "Pass a file that `serveops bench --json FILE` wrote."
            ) from error
        if options.json:
            write_run(run, options.json)
    else:
        is_paddle = options.paddle or installed.list_frameworks() == ["paddle"]
        run = _measure_paddle(options) if is_paddle else _measure_torch(options)
        table = format_results(run["results"])
    has_baselines = any(result.get("peers") for result in run["results"])
    # The chart is written first, because printing to a closed pipe ends the process.
    if options.chart and has_baselines:
        draw_chart(run, options.chart)
    print(format_versions(run["machine"]), table, sep="\n\n")
    if options.chart and not has_baselines:
        raise BackendError("the chart needs a torch run with baselines; omit --chart.")
    failures = [failure for result in run["results"] for failure in result.get("failures", [])]
    failures += run.get("failures", [])
    for failure in failures:
        print(f"serveops: not timed: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _create_device(framework: str, device_class: Callable[[str], Device], name: str | None) -> Any:
    best_kind = installed.import_specifications(framework).get_best_device()
    try:
        if (device := device_class(name or best_kind)).kind not in ("cpu", best_kind):
            raise ValueError(f"serveops has no kernels for the {device.kind} device")
    except Exception as error:  # Frameworks raise several exception types for a missing device.
        available_devices = " or ".join(dict.fromkeys((best_kind, "cpu")))
        raise BackendError(
            f"{framework} has no device {name!r} to time here. Use --device {available_devices}."
        ) from error
    return device


def _filter_names(names: list[str], substrings: list[str]) -> list[str]:
    if matches := [
        name for name in names if any(substring in name for substring in substrings or [""])
    ]:
        return matches
    raise BackendError(
        f"no workload matches {substrings}. Pass part of an op's name, such as sample."
    )


def _measure_paddle(options: argparse.Namespace) -> Run:
    if options.suite:
        raise BackendError(f"--suite {options.suite} needs a torch run; omit it for Paddle.")
    device = _create_device("paddle", PaddleDevice, options.device)
    from serveops.bench.paddle_calls import measure_ops

    results = measure_ops(device, _filter_names(list(OPS), options.filter))
    run = {"machine": {"device": device.get_chip_name(), **get_versions()}, "results": results}
    if options.json:
        write_run(run, options.json)
    return run


def _select_workloads(options: argparse.Namespace, device_kind: str) -> list[Any]:
    from serveops.bench.workloads import generate_all_workloads

    workloads = {
        str(workload): workload
        for workload in generate_all_workloads(options.scale)
        if workload.is_supported(device_kind)
        and (options.neighbours or not workload.is_edge_case)
        and options.suite in (None, workload.suite)
    }
    selected_workloads = [
        workloads[name] for name in _filter_names(list(workloads), options.filter)
    ]
    return sorted(selected_workloads, key=lambda workload: workload.is_edge_case)


def _measure_torch(options: argparse.Namespace) -> Run:
    device = _create_device("torch", TorchDevice, options.device)
    import torch

    from serveops.bench.measure import measure_workload
    from serveops.bench.model_logits import ModelUnavailableError
    from serveops.bench.precompile import precompile_baselines

    device_module = torch.get_device_module(device.device)
    device_module.set_device(device.device)
    workloads = _select_workloads(options, device.kind)
    if not options.no_peers and device.kind != "npu":  # An NPU has no torch.compile baseline.
        precompile_baselines(workloads, device, options.scale)
    results: list[Result] = []
    failures: list[str] = []
    machine = {
        "device": device.get_chip_name(),
        "threads": torch.get_num_threads(),
        "scale": options.scale,
    }
    run = {"machine": {**machine, **get_versions()}, "failures": failures, "results": results}
    for workload_number, workload in enumerate(workloads, 1):
        print(f"[{workload_number}/{len(workloads)}] {workload}", file=sys.stderr, flush=True)
        baselines = [] if options.no_peers else workload.get_baselines(device.kind)
        try:
            with torch.no_grad():
                results.append(measure_workload(workload, device, baselines))
        except ModelUnavailableError as error:
            print(f"serveops: skipped: {error}", file=sys.stderr)
        except BackendError:
            raise
        except Exception as error:  # The report of a new device must cover the other workloads too.
            failures.append(f"{workload}: serveops: {error!r:.200}")
        if device.kind != "cpu":
            device_module.empty_cache()
        if options.json:  # Saves after each workload, so that an interrupted run keeps its results.
            write_run(run, options.json)
    if not results:
        raise BackendError(" ".join(["no selected workload could be timed.", *failures[:1]]))
    return run
