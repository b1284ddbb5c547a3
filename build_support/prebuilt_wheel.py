"""Builds the wheel that needs no compiler. `make wheel` runs this with the toolchain that it needs.

The wheel has the CPU kernels and the CUDA kernels once each, and a binding for each framework
release. A binding has the file name of a source build, so the builder finds it like any other.
"""

import dataclasses
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_support.wheel_contents import PADDLE_RELEASES, PLATFORM, TORCH_RELEASES
from serveops.builder import cmake, cuda_toolkit, tools
from serveops.builder.library import Library
from serveops.builder.paddle_build import PaddleBuild
from serveops.builder.torch_build import TorchBuild

_ROOT = Path(__file__).resolve().parents[1]
_FRAMEWORK_DIRECTORY = _ROOT / ".nox" / "wheel" / "frameworks"
# The kernels have no code path for an architecture after 9.0, so those architectures compile from
# the 9.0 PTX, and nvcc's front end runs twice instead of four times.
_CUDA_CODE = {
    "80": "arch=compute_80,code=sm_80",
    "90": "arch=compute_90,code=sm_90",
    "100": "arch=compute_90,code=sm_100",
    "120": "arch=compute_90,code=sm_120",
    "ptx90": "arch=compute_90,code=compute_90",
}
# The libraries that the bindings link. The framework loads them before any binding.
_FRAMEWORK_LIBRARIES = ("libc10*.so", "libtorch*.so", "libcommon.so", "libphi*.so", "libpaddle.so")


def _run_tool(name: str, *arguments: str | Path) -> None:
    subprocess.run([tools.find_tool(name, "Use `make wheel`."), *arguments], check=True)


def _unpack_framework(distribution: str, release: str, package: str) -> Path:
    """Returns the directory of `package`, which lacks its dependencies and cannot be imported."""
    directory = _FRAMEWORK_DIRECTORY / f"{distribution}-{release}"
    options = ("--quiet", "--no-deps", f"--python={sys.executable}", f"--target={directory}")
    _run_tool("uv", "pip", "install", *options, f"{distribution}=={release}")
    return directory / package


def _get_cuda_variables() -> dict[str, str]:
    return {
        "CMAKE_CUDA_COMPILER": cuda_toolkit.find_nvcc(None),
        "CMAKE_CUDA_ARCHITECTURES": "OFF",
        "CMAKE_CUDA_FLAGS": " ".join(f"-gencode={code}" for code in _CUDA_CODE.values()),
    }


def _describe_bindings(device: str) -> Iterator[Library]:
    for release in TORCH_RELEASES:
        root = _unpack_framework("torch", release, "torch")
        fields = runpy.run_path(str(root / "version.py"))
        torch_build = TorchBuild(
            root, fields["__version__"], fields["git_version"], fields["cuda"], has_cxx11_abi=True
        )
        if device == "cpu":
            yield torch_build.describe_cpu_library()
        else:
            yield torch_build.describe_cuda_library(frozenset(_CUDA_CODE))
    for release in PADDLE_RELEASES if device == "cpu" else ():
        root = _unpack_framework("paddlepaddle", release, "paddle")
        fields = runpy.run_path(str(root / "version" / "__init__.py"))
        paddle_build = PaddleBuild(root, fields["full_version"], fields["commit"], fields["cuda"]())
        yield paddle_build.describe_cpu_library()


def _build_binding(library: Library, kernel_library_path: Path) -> Path:
    def get_variables() -> dict[str, str]:
        variables = library.get_cmake_variables()
        if library.targets:
            headers = Path(variables["CMAKE_CUDA_COMPILER"]).parents[1] / "include"
            variables["SERVEOPS_INCLUDE_DIRS"] += f";{headers}"
        return {**variables, "SERVEOPS_KERNEL_LIBRARY": str(kernel_library_path)}

    binding = dataclasses.replace(library, get_cmake_variables=get_variables)
    return cmake.ensure_library(binding, any_prebuilt=False)


def _copy_relocatable_library(source: Path, destination: Path) -> Path:
    """Replaces the search path that conda's compiler writes with the library's own directory."""
    shutil.copy(source, destination)
    _run_tool("patchelf", "--set-rpath", "$ORIGIN", destination)
    return destination


def _add_libraries(directory: Path) -> None:
    directory.mkdir()
    for device, kernel_library in {
        "cpu": Library("kernels_cpu", ("csrc_cpu",), "", dict),
        "cuda": Library("kernels_cuda", ("csrc_cuda",), str(_CUDA_CODE), _get_cuda_variables),
    }.items():
        kernel_library_path = cmake.ensure_library(kernel_library, any_prebuilt=False)
        _copy_relocatable_library(
            kernel_library_path, directory / f"libserveops_{kernel_library.name}.so"
        )
        bindings = list(_describe_bindings(device))
        # Most of a binding is one source file, so its own build uses one core.
        with ThreadPoolExecutor(tools.get_job_count()) as pool:
            futures = [
                pool.submit(_build_binding, binding, kernel_library_path) for binding in bindings
            ]
        for binding, future in zip(bindings, futures, strict=True):
            binding.store_build(
                _copy_relocatable_library(future.result(), directory / "binding"), directory
            )


def main() -> None:
    # UV_TORCH_BACKEND would select other builds of torch than PyPI's, which are for CUDA 13.
    os.environ.pop("UV_TORCH_BACKEND", None)
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        build_command = (
            "uv",
            "build",
            "--quiet",
            f"--python={sys.executable}",
            f"--out-dir={directory}",
        )
        # Builds from the sdist, so that no built library is written to or read from the checkout.
        _run_tool(*build_command, "--sdist", _ROOT)
        with tarfile.open(next(directory.glob("*.tar.gz"))) as sdist:
            sdist.extractall(directory / "source", filter="data")
        (source,) = (directory / "source").iterdir()
        _add_libraries(source / "serveops" / "_prebuilt")
        _run_tool(*build_command, "--wheel", source)
        # Fails if a library needs a newer glibc or libstdc++ than PLATFORM allows.
        _run_tool(
            "auditwheel",
            "repair",
            f"--plat={PLATFORM}",
            "--only-plat",
            *(f"--exclude={pattern}" for pattern in _FRAMEWORK_LIBRARIES),
            f"--wheel-dir={_ROOT / 'dist'}",
            next(directory.glob("*.whl")),
        )


if __name__ == "__main__":
    main()
