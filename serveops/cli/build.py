"""Builds the native libraries now, rather than on first use."""

import argparse
import shutil
import sys
from pathlib import Path

from serveops.builder import cmake, installed
from serveops.builder.library import PREBUILT_DIR, Library
from serveops.core.errors import BackendError

_CPU_ONLY_HINT = (
    "gets CPU kernels only, since it sees no GPU or NPU here. With a build of it for one, "
    "name the chips in SERVEOPS_CUDA_ARCHS or SOC_VERSION."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "framework", nargs="?", choices=installed.FRAMEWORKS, help="default: each one installed"
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda", "npu"], help="default: the best one present or named"
    )
    parser.add_argument(
        "--into-package",
        action="store_true",
        help="store the libraries inside the package, not in the cache",
    )


def run_command(options: argparse.Namespace) -> int:
    frameworks = [options.framework] if options.framework else installed.list_frameworks()
    if not frameworks:
        raise BackendError("there is nothing to build for; install torch or paddlepaddle first.")
    for framework in frameworks:
        libraries = installed.import_specifications(framework).get_libraries(options.device)
        if not options.device and libraries[-1].name.endswith("_cpu"):
            print(f"serveops: {framework} {_CPU_ONLY_HINT}", file=sys.stderr)
        for library in libraries:
            # A prebuilt library with other compiler flags is accepted only without a toolchain.
            path = cmake.ensure_library(library, any_prebuilt=not _can_build_library(library))
            print(_copy_into_package(library.name, path) if options.into_package else path)
    return 0


def _can_build_library(library: Library) -> bool:
    try:
        cmake.resolve_toolchain(library)
    except BackendError:
        return False
    return True


def _copy_into_package(name: str, built_path: Path) -> Path:
    PREBUILT_DIR.mkdir(exist_ok=True)
    for stale_path in PREBUILT_DIR.glob(f"{name}-*.so"):
        if stale_path != built_path:
            stale_path.unlink()
    return (
        built_path
        if built_path.parent == PREBUILT_DIR
        else Path(shutil.copy(built_path, PREBUILT_DIR))
    )
