"""Compiles and links all the CUDA code, binding included, with no GPU and a CPU build of torch."""

import subprocess

from serveops.builder import cmake, cuda_toolkit, torch_libraries
from serveops.builder.library import Library

TARGETS = cuda_toolkit.select_architectures(lambda: [(9, 0)])


def test_cuda_library_links_with_no_undefined_serveops_symbol():
    variables = {
        **torch_libraries.get_cmake_variables(macros=["C10_CUDA_NO_CMAKE_CONFIGURE_FILE"]),
        **cuda_toolkit.get_cmake_variables(None, TARGETS),
    }
    framework = f"{torch_libraries.get_framework_key()}, to compile only"
    path = cmake.ensure_library(
        Library("torch_cuda", ("csrc_torch", "csrc_cuda"), framework, lambda: variables, TARGETS)
    )

    def list_symbols(option):
        return subprocess.check_output(["nm", "--dynamic", "--demangle", option, path], text=True)

    assert "serveops" not in list_symbols("--undefined-only")
    assert " cudaLaunch" not in list_symbols("--undefined-only") + list_symbols("--defined-only")
    assert "serveops::" not in list_symbols("--defined-only")
    assert "PyInit_serveops_torch_cuda" in list_symbols("--defined-only")
