"""Runs the conformance cases on this machine's devices, against the NumPy reference."""

import argparse
import json
import sys
import time
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

import serveops
from serveops.cli.device_choice import add_device_argument, select_devices
from serveops.cli.environment import format_versions, get_versions
from serveops.core.op_table import OPS
from serveops.testing.case import Case
from serveops.testing.cases import get_all_cases
from serveops.testing.devices import Device
from serveops.testing.layouts import get_layouts
from serveops.testing.verify import verify_case

_MAX_PRINTED_FAILURES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser, "default: each framework's best device and its CPU")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run_command(options: argparse.Namespace) -> int:
    devices = select_devices(options)
    # NumPy comes last, and is the reference itself.
    reports = [_check_device(device) for device in devices[:-1] or devices]
    has_passed = not any(report["failures"] for report in reports)
    if options.json:
        print(
            json.dumps({"ok": has_passed, "versions": get_versions(), "devices": reports}, indent=1)
        )
    else:
        print(format_versions(get_versions()), *map(_format_report, reports), sep="\n")
    return 0 if has_passed else 1


def has_known_outcome(case: Case) -> bool:
    """Whether `case` states its outcome, which is required to check the NumPy reference."""
    return any(outcome is not None for outcome in (case.expected, case.fault, case.argument_error))


def _check_device(device: Device) -> dict[str, Any]:
    unsupported_ops = [op for op, signature in OPS.items() if device.kind not in signature.devices]
    pass_counts = {op: 0 for op in OPS if op not in unsupported_ops}
    report = {
        "device": device.name,
        "chip": device.get_chip_name(),
        "passed": pass_counts,
        "absent": unsupported_ops,
    }
    try:
        serveops.load(device.to_tensor(np.zeros(1)))
    except serveops.BackendError as error:
        return {**report, "failures": [str(error)], "seconds": 0}

    cases = [case for case in get_all_cases() if device.name != "numpy" or has_known_outcome(case)]
    failures, start_time = [], time.monotonic()
    for op in pass_counts:
        print(f"serveops: checking {op} on {device.name}", file=sys.stderr)
        for case in (case for case in cases if case.op == op):
            failure = _find_failure(case, device)
            pass_counts[op] += failure is None
            failures += [failure] if failure else []
    return {**report, "failures": failures, "seconds": round(time.monotonic() - start_time, 1)}


def _find_failure(case: Case, device: Device) -> str | None:
    for layout in get_layouts(case):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "serveops found an invalid input")
                verify_case(case, device, layout)
        except Exception as error:  # The report lists every kind of failure.
            with suppress(ValueError, RuntimeError):
                serveops.check()
            return f"{case} ({layout}): {type(error).__name__}: {error}"
    return None


def _format_report(report: dict[str, Any]) -> str:
    failures = report["failures"]
    lines = [
        f"{report['device']} ({report['chip']}): {sum(report['passed'].values())} cases passed and "
        f"{len(failures)} failed in {report['seconds']} s",
        *(f"  absent: {op}" for op in report["absent"]),
        *(f"  FAILED {failure}" for failure in failures[:_MAX_PRINTED_FAILURES]),
    ]
    if len(failures) > _MAX_PRINTED_FAILURES:
        lines.append("  --json lists the rest")
    return "\n".join(lines)
