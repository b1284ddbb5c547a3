"""Lists frameworks, devices, toolchains and libraries, with a hint for each missing one."""

import argparse
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, dataclass
from functools import partial
from typing import Literal

from serveops.builder import cmake, installed, tools
from serveops.builder.library import Library, get_cache_directory
from serveops.cli.environment import format_versions, get_versions
from serveops.core.errors import BackendError
from serveops.integrations.status import get_statuses


@dataclass(frozen=True)
class Finding:
    topic: str
    name: str
    status: Literal["ok", "absent", "problem"]  # Only "problem" prevents an op from running.
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run_command(options: argparse.Namespace) -> int:
    findings = [result for name in installed.FRAMEWORKS for result in _check_framework(name)]
    findings += [_check_tool(name, find_tool) for name, find_tool in tools.TOOLS.items()]
    findings += [
        Finding("integration", name, "ok" if is_active else "absent", reason)
        for name, is_active, reason in get_statuses()
    ]
    is_healthy = all(finding.status != "problem" for finding in findings)
    if options.json:
        records = [asdict(finding) for finding in findings]
        print(
            json.dumps(
                {"ok": is_healthy, "versions": get_versions(), "findings": records}, indent=1
            )
        )
    else:
        print(format_versions(get_versions()))
        name_width = max(len(finding.name) for finding in findings)
        for topic, name, status, detail in map(astuple, findings):
            print(f"{status:7}  {topic:11}  {name:{name_width}}  {detail}")
    return 0 if is_healthy else 1


def _check_tool(name: str, find_tool: Callable[[], str]) -> Finding:
    try:
        return Finding("toolchain", name, "ok", find_tool())
    except BackendError as error:
        return Finding("toolchain", name, "absent", str(error))


def _check_framework(name: str) -> Iterator[Finding]:
    if name not in installed.list_frameworks():
        hint = f"For its tensors, run `pip install {installed.FRAMEWORKS[name]}`."
        yield Finding("framework", name, "absent", hint)
        return
    try:
        specifications = installed.import_specifications(name)
        device, libraries = specifications.get_best_device(), specifications.get_libraries(None)
    except RuntimeError as error:
        yield Finding("framework", name, "problem", str(error))
        return
    yield Finding("framework", name, "ok", libraries[0].framework_key)
    cpu_only_detail = f"cpu only; a GPU or NPU needs its driver and a build of {name} for it"
    yield Finding("device", name, "ok", cpu_only_detail if device == "cpu" else f"cpu and {device}")
    yield from map(_check_library, libraries)


def _check_library(library: Library) -> Finding:
    make_finding = partial(Finding, "library", library.name)
    reason = ""
    try:
        path = library.find_build()
        reason = library.explain_selection(path)
        if path:
            return make_finding("ok", f"{reason} Uses {path}")
        variables = cmake.resolve_toolchain(library)
    except BackendError as error:
        return make_finding("problem", f"{reason} {error}".lstrip())
    cache_directory = get_cache_directory()
    existing_ancestor = next(
        path for path in (cache_directory, *cache_directory.parents) if os.path.exists(path)
    )
    if not (existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)):
        return make_finding(
            "problem",
            f"{reason} {existing_ancestor} is not a writable directory. Set SERVEOPS_CACHE_DIR.",
        )
    tool_paths = [
        value for name, value in variables.items() if name.endswith(("_COMPILER", "_PATH"))
    ]
    return make_finding(
        "absent",
        f"{reason} First use or `serveops build` builds it, with {' and '.join(tool_paths)}.",
    )
