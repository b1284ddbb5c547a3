"""Compiles the Paddle binding for CUDA and links the kernels. Only its CPU branch runs."""

import subprocess
from pathlib import Path

import paddle

from serveops.builder import cmake, paddle_libraries
from serveops.testing.cases import get_example_cases
from serveops.testing.devices import PaddleDevice
from serveops.testing.verify import verify_case


def test_paddle_binding_compiles_and_links_with_cuda_kernels(monkeypatch):
    # The CPU build of Paddle has the same headers as a GPU one.
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: "13.0")
    monkeypatch.setenv("SERVEOPS_CUDA_ARCHS", "9.0")
    (library,) = paddle_libraries.get_libraries("cuda")
    path = cmake.ensure_library(library)

    symbols = subprocess.check_output(["nm", "--dynamic", "--demangle", path], text=True)
    undefined_symbols = [line.split(" U ")[1] for line in symbols.splitlines() if " U " in line]
    assert "T PyInit_serveops_paddle" in symbols
    assert "paddle::Tensor::stream() const" in undefined_symbols
    # Every launcher is linked in, and so is the CUDA runtime.
    assert not [
        name for name in undefined_symbols if "serveops::" in name or name.startswith("cuda")
    ]
    assert b"sm_90" in path.read_bytes()

    monkeypatch.undo()
    monkeypatch.setattr(paddle_libraries, "get_libraries", lambda device: [library])
    for case in get_example_cases():
        verify_case(case, PaddleDevice("cpu"))
    assert path.name in Path("/proc/self/maps").read_text()
