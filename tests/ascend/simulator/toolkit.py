"""Builds a directory with the layout of a CANN toolkit, and the environment that selects it."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCE_DIRECTORY = Path(__file__).parent
BUILD_DIRECTORY = SOURCE_DIRECTORY.parents[2] / "build" / "ascend-simulator"

# torch-npu links these libraries, and resolves their symbols in libascendcl.
EMPTY_LIBRARIES = ["hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"]

# With idle streams and no operator compiler, these functions only return success.
NO_OP_FUNCTIONS = """
    aclInit aclFinalize aclAppLog aclSetCompileopt aclmdlInitDump aclmdlFinalizeDump
    aclrtResetDevice aclrtDestroyStream aclrtDestroyStreamForce aclrtSetStreamFailureMode
    aclrtSynchronizeDevice aclrtSynchronizeDeviceWithTimeout aclrtRecordEvent aclrtResetEvent
    aclrtDestroyEvent aclrtStreamWaitEvent aclrtSynchronizeEvent aclrtSetSysParamOpt
    aclrtCtxSetSysParamOpt aclrtSetDeviceSatMode aclrtSetOpWaitTimeout aclrtSetOpExecuteTimeOut
    aclrtSetStreamOverflowSwitch MsprofRegisterCallback
""".split()  # noqa: SIM905


def find_torch_npu_directory():
    """Returns the package directory without importing torch-npu, which needs the toolkit."""
    return Path(importlib.util.find_spec("torch_npu").origin).parent


def _generate_stubs():
    """Returns C stubs for torch-npu's imports. A function that is not simulated aborts."""
    libraries = [
        find_torch_npu_directory() / "lib" / f"lib{name}.so" for name in ("torch_npu", "tensorpipe")
    ]
    symbols = subprocess.check_output(["nm", "-Du", *libraries], text=True)
    imported_symbols = set(re.findall(r" U ((?:acl|rt|Msprof|Hccl)\w+)", symbols))
    lines = ["#include <stdio.h>", "#include <stdlib.h>"]
    lines += [f"int {name}(void) {{ return 0; }}" for name in NO_OP_FUNCTIONS]
    lines += [
        f'__attribute__((weak)) void {name}(void) {{ fputs("{name} is not simulated\\n", stderr);'
        " abort(); }"
        for name in sorted(imported_symbols - set(NO_OP_FUNCTIONS))
    ]
    return "\n".join(lines)


def _assemble_toolkit(toolkit_directory):
    cmake_directory = toolkit_directory / "tools" / "tikcpp" / "ascendc_kernel_cmake"
    library_directory = toolkit_directory / "lib64"
    for directory in (
        cmake_directory,
        library_directory,
        *(toolkit_directory / name for name in ("opp", "runtime", "compiler")),
    ):
        directory.mkdir(parents=True)
    for name in ("ascendc.cmake", "entry_points.py"):
        shutil.copy(SOURCE_DIRECTORY / name, cmake_directory)
    shutil.copytree(SOURCE_DIRECTORY / "model", toolkit_directory / "model")
    acl_headers = find_torch_npu_directory() / "include/third_party/acl/inc/acl"
    shutil.copytree(acl_headers, toolkit_directory / "include" / "acl")
    # Built libraries are keyed by this version, which separates simulated from real CANN builds.
    (toolkit_directory / "ascend_toolkit_install.info").write_text(
        f"version=simulated-{toolkit_directory.name}\n"
    )
    (toolkit_directory / "stubs.c").write_text(_generate_stubs())

    def link_library(name, *inputs):
        flags = [
            "-std=c++17",
            "-O2",
            "-shared",
            "-fPIC",
            f"-I{toolkit_directory / 'include'}",
            f"-L{library_directory}",
        ]
        output_flags = [
            f"-Wl,-soname,lib{name}.so,-rpath,$ORIGIN",
            "-o",
            library_directory / f"lib{name}.so",
        ]
        subprocess.run(["c++", *flags, *inputs, *output_flags], check=True)

    subprocess.run(["cc", "-c", "-fPIC", "stubs.c"], cwd=toolkit_directory, check=True)
    link_library("ascendc_model", *sorted((SOURCE_DIRECTORY / "model").glob("*.cpp")))
    runtime_inputs = [
        SOURCE_DIRECTORY / "acl_runtime.cpp",
        SOURCE_DIRECTORY / "allocator_config.cpp",
        toolkit_directory / "stubs.o",
    ]
    link_library("ascendcl", *runtime_inputs, "-lascendc_model")
    link_library("opapi", SOURCE_DIRECTORY / "strided_copy.cpp")
    for name in EMPTY_LIBRARIES:
        link_library(name, "-Wl,--no-as-needed", "-lascendcl")


def build_toolkit():
    """Returns the toolkit directory, which is built once for each version of its sources."""
    sources = sorted(
        path for path in SOURCE_DIRECTORY.rglob("*.*") if "__pycache__" not in path.parts
    )
    # The key has torch-npu's version and not its path, so that environments share the toolkit.
    torch_npu_version = importlib.metadata.version("torch-npu").encode()
    contents = [torch_npu_version, *(path.read_bytes() for path in sources)]
    toolkit_directory = BUILD_DIRECTORY / hashlib.sha256(b"".join(contents)).hexdigest()[:12]
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD_DIRECTORY / "lock"):
        if not (toolkit_directory / "complete").exists():
            shutil.rmtree(toolkit_directory, ignore_errors=True)
            _assemble_toolkit(toolkit_directory)
            (toolkit_directory / "complete").touch()
    return toolkit_directory


def make_environment(toolkit_directory):
    """Returns the variables that CANN's set_env.sh would export."""
    search_path = [
        str(toolkit_directory / "lib64"),
        *filter(None, [os.environ.get("LD_LIBRARY_PATH")]),
    ]
    return {
        "ASCEND_HOME_PATH": str(toolkit_directory),
        "ASCEND_OPP_PATH": str(toolkit_directory / "opp"),
        "LD_LIBRARY_PATH": os.pathsep.join(search_path),
    }
