"""Finds the build tools."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from pathlib import Path

from serveops.core.errors import BackendError


def find_tool(name: str, hint: str) -> str:
    """Finds the program `name` on PATH or in this Python's environment, even if not activated."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if path := shutil.which(name, path=search_path):
        return path
    raise BackendError(f"serveops needs {name} to build its kernels, but it is not on PATH. {hint}")


def find_compiler() -> str:
    """The compiler and any arguments in CXX (such as `ccache g++`), as a CMake list."""
    hint = "Install g++ 11 or newer (`apt install g++`), or set CXX to a C++20 compiler."
    try:
        program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BackendError(f"CXX is not a command: {error}. {hint}") from error
    return ";".join([find_tool(program, hint), *arguments])


def find_python_headers() -> str:
    directory = sysconfig.get_path("include")
    if not Path(directory, "Python.h").is_file():
        raise BackendError(
            f"serveops needs Python.h to build its kernels, but it is not in {directory}. "
            f"Install Python's headers (`apt install python{sysconfig.get_python_version()}-dev`)."
        )
    return directory


def get_job_count() -> int:
    """Returns the number of parallel compiler processes."""
    max_jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not max_jobs.isdecimal() or int(max_jobs) == 0:
        raise BackendError(f'MAX_JOBS must be a positive integer, got "{max_jobs}".')
    return int(max_jobs)


def read_version(command: list[str]) -> str:
    """Returns the output of `command --version`."""
    try:
        return subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise BackendError(f"serveops cannot run {command[0]}: {error.strerror}.") from error


TOOLS: dict[str, Callable[[], str]] = {
    "c++": find_compiler,
    "Python.h": find_python_headers,
    "cmake": lambda: find_tool("cmake", "Run `pip install cmake`."),
    "ninja": lambda: find_tool("ninja", "Run `pip install ninja`."),
}
