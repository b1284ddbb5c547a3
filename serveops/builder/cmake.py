"""Builds and loads libraries. No other module runs CMake."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout

from serveops.builder import tools
from serveops.builder.library import LIMITED_API, Library, get_cache_directory
from serveops.core.errors import BackendError
from serveops.core.op_table import SOURCE_DIR

_PROGRESS_LINE = re.compile(r"\[ *\d+(/\d+|%)\] ")


def load_library[Handle](library: Library, open_library: Callable[[str], Handle]) -> Handle:
    """Builds `library` if no current build exists, and opens it with `open_library`."""
    path = ensure_library(library)
    try:
        return open_library(str(path))
    except OSError as error:
        raise BackendError(
            f"{path} does not load: {error.__cause__ or error}. If it was built on another system, "
            "delete it; the next call builds it again."
        ) from error


def ensure_library(library: Library, any_prebuilt: bool = True) -> Path:
    """Returns the path of a current build of `library`, which it builds if necessary.

    A file lock lets only one process build it.
    """
    if path := library.find_build(any_prebuilt):
        return path
    variables = resolve_toolchain(library)
    cache_directory = get_cache_directory()
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(cache_directory / f"{library.stem}.lock")
        try:
            acquired_lock = lock.acquire(blocking=False)
        except Timeout:
            _log_progress(f"waiting for another process to build {library.name}")
            acquired_lock = lock.acquire()
        with acquired_lock:
            return library.find_build(any_prebuilt) or _build_library(
                library, variables, cache_directory
            )
    except OSError as error:
        raise BackendError(
            f"serveops cannot build in {cache_directory}: {error}. "
            "Set SERVEOPS_CACHE_DIR to a directory that it can write."
        ) from error


def resolve_toolchain(library: Library) -> dict[str, str]:
    """Returns the CMake variables for `library`. Raises `BackendError` for a missing tool."""
    variables = {
        "SERVEOPS_LIBRARY": library.name,
        "SERVEOPS_LIMITED_API": LIMITED_API,
        "CMAKE_CXX_COMPILER": tools.find_compiler(),
    }
    tools.TOOLS["cmake"]()
    if library.generator == "Ninja":
        variables["CMAKE_MAKE_PROGRAM"] = tools.TOOLS["ninja"]()
    else:
        tools.find_tool("make", "Install it (`apt install make`); CANN does not build with Ninja.")
    return {**variables, **library.get_cmake_variables()}


def _build_library(library: Library, variables: dict[str, str], cache_directory: Path) -> Path:
    cmake = tools.TOOLS["cmake"]()
    job_count = str(tools.get_job_count())
    _log_progress(f"building {library.name} into {cache_directory}; this happens once")
    start_time = time.monotonic()
    prefix = f"{library.stem}.building."
    for stale_directory in cache_directory.glob(f"{prefix}*"):
        shutil.rmtree(stale_directory, ignore_errors=True)
    # A new directory each time, since a killed process may have left a compiler writing to the
    # previous one.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=cache_directory) as directory:
        definitions = [f"-D{name}={value}" for name, value in variables.items()]
        configure_options = ["-S", str(SOURCE_DIR), "-B", directory, "-G", library.generator]
        _run_cmake(library, [cmake, *configure_options, *definitions])
        # CMake has read these variables. CANN's nested projects would pass them to bisheng.
        unset_options = [
            f"--unset={name}" for name in ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
        ]
        _run_cmake(
            library,
            [
                cmake,
                "-E",
                "env",
                *unset_options,
                cmake,
                "--build",
                directory,
                "--parallel",
                job_count,
            ],
        )
        path = library.store_build(Path(directory, "libserveops.so"), cache_directory)
    _log_progress(f"built {library.name} in {time.monotonic() - start_time:.0f} s")
    return path


def _run_cmake(library: Library, command: list[str]) -> None:
    output = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or ():
            output.append(line)
            if progress_match := _PROGRESS_LINE.match(line):
                _log_progress(
                    f"{progress_match.group()}{Path(line.split()[-1]).name.removesuffix('.o')}"
                )
    if process.returncode != 0:
        log_path = get_cache_directory() / f"{library.stem}.log"
        log_path.write_text("".join(output))
        error_indices = [index for index, line in enumerate(output) if "error" in line.lower()]
        start = error_indices[0] if error_indices else max(len(output) - 20, 0)
        raise BackendError(
            f"building {library.name} failed:\n{''.join(output[start : start + 20])}\n"
            f"The whole log is {log_path}. `serveops doctor` checks the toolchain."
        )


def _log_progress(message: str) -> None:
    print(f"serveops: {message}", file=sys.stderr, flush=True)
