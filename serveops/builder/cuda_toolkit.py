"""Finds nvcc, and the GPU architectures to build for."""

import importlib.metadata
import os
import re
import shutil
from collections.abc import Callable, Iterable

from serveops.builder import tools
from serveops.core.errors import BackendError

_SYSTEM_NVCC = "/usr/local/cuda/bin/nvcc"


def select_architectures(query_devices: Callable[[], Iterable[tuple[int, int]]]) -> frozenset[str]:
    """The compute capabilities in SERVEOPS_CUDA_ARCHS, or else those of `query_devices()`."""
    requested_architectures = os.environ.get("SERVEOPS_CUDA_ARCHS", "")
    names = re.findall(r"[^\s,;]+", requested_architectures) or [
        f"{major}.{minor}" for major, minor in query_devices()
    ]
    if not names:
        raise BackendError(
            "serveops sees no GPU to build for. Name the architectures, as in "
            'SERVEOPS_CUDA_ARCHS="8.0 9.0".'
        )
    matches = [re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d)[af]?(?:\+PTX)?", name) for name in names]
    if not all(matches):
        raise BackendError(
            f'SERVEOPS_CUDA_ARCHS must look like "8.0 9.0", got "{requested_architectures}".'
        )
    return frozenset("".join(match.groups()) for match in matches if match)


def find_nvcc(framework_cuda: str | None) -> str:
    """Returns an nvcc whose runtime works wherever a framework built for `framework_cuda` does."""
    major_version = int(framework_cuda.split(".")[0]) if framework_cuda else None
    hint = f"Install the CUDA {framework_cuda or 12} toolkit, and set CUDA_HOME to its directory."
    if major_version in (None, 13):
        hint += " Or install the `nvcc` extra of serveops, and unset CUDA_HOME."
    cuda_home = os.environ.get("CUDA_HOME")
    commands = [f"{cuda_home}/bin/nvcc"] if cuda_home else _list_default_commands()
    rejection_reasons = []
    for nvcc in filter(None, map(shutil.which, commands)):
        release = re.search(r"release (\d+)\.\d+", tools.read_version([nvcc]))
        if release and 12 <= int(release[1]) <= (major_version or 99):
            return nvcc
        rejection_reasons.append(f"{nvcc} is {release[0] if release else 'of an unknown release'}")
    if rejection_reasons:
        raise BackendError(
            f"{rejection_reasons[0]}. serveops needs CUDA 12 or newer, and no newer major "
            f"version than the framework's. {hint}"
        )
    search_locations = (
        f"in CUDA_HOME ({cuda_home})"
        if cuda_home
        else "on the PATH, in /usr/local/cuda or in this Python"
    )
    raise BackendError(
        f"serveops needs nvcc to build its kernels; none is {search_locations}. {hint}"
    )


def _list_default_commands() -> list[str]:
    # NVIDIA's wheel is last: another package may have installed it without matching headers.
    wheels = importlib.metadata.distributions(name="nvidia-cuda-nvcc")
    wheel_commands = [str(wheel.locate_file("nvidia/cu13/bin/nvcc")) for wheel in wheels]
    return ["nvcc", _SYSTEM_NVCC, *wheel_commands]


def get_cmake_variables(framework_cuda: str | None, targets: frozenset[str]) -> dict[str, str]:
    return {
        "CMAKE_CUDA_COMPILER": find_nvcc(framework_cuda),
        "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{target}-real" for target in sorted(targets)),
    }
