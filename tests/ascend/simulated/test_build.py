import functools
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cmake import CMAKE_BIN_DIR
from serveops import BackendError
from serveops.builder import cmake, torch_libraries
from tests.support.processes import run_python
from tests.support.snippets import ROOT


@pytest.fixture
def build_library(monkeypatch, tmp_path):
    monkeypatch.setenv("SERVEOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SOC_VERSION", raising=False)
    return lambda: cmake.ensure_library(torch_libraries.describe_npu_library())


def test_import_ascend_ops_needs_no_cann_or_torch():
    output = run_python(
        "import ascend_ops, sys; print([name for name in sys.modules if name.startswith('torch')])",
        ASCEND_HOME_PATH=None,
        LD_LIBRARY_PATH=None,
    )
    assert output == "[]\n"


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ASCEND_HOME_PATH", "", "ASCEND_HOME_PATH is not set.*set_env.sh"),
        ("ASCEND_HOME_PATH", "{}/missing", "missing, which is not a directory.*set_env.sh"),
        ("ASCEND_HOME_PATH", "{}", r"(?s)ascendc\.cmake.*Install\s+the\s+CANN\s+toolkit"),
        ("SOC_VERSION", "ascend310p3", "SOC_VERSION is ascend310p3.*Atlas A2 or A3"),
        ("SOC_VERSION", "ascend910b", "named in full"),
        ("SERVEOPS_CACHE_DIR", "{}/my cache", "path with spaces.*SERVEOPS_CACHE_DIR"),
    ],
)
def test_invalid_variable_raises_backend_error_with_hint(
    build_library, monkeypatch, tmp_path, variable, value, message
):
    monkeypatch.setenv(variable, value.format(tmp_path))
    with pytest.raises(BackendError, match=message):
        build_library()


def test_build_without_make_raises_backend_error(build_library, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("c++"))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BackendError, match="needs make"):
        build_library()


def test_build_without_npu_requires_soc_version(build_library, monkeypatch):
    monkeypatch.setattr(torch.npu, "is_available", lambda: False)
    with pytest.raises(BackendError, match="SOC_VERSION=ascend910b1"):
        build_library()
    monkeypatch.setenv("SOC_VERSION", "ascend910b1")
    assert [library.name for library in torch_libraries.get_libraries(None)] == [
        "torch_cpu",
        "torch_npu",
    ]


@pytest.mark.parametrize(
    ("soc", "family"),
    [
        ("Ascend910B3", "a2"),
        ("ascend910b2c", "a2"),
        ("Ascend910B4-1", "a2"),
        ("ascend910_9391", "a3"),
        ("Ascend910_9363", "a3"),
    ],
)
def test_library_targets_chip_family(monkeypatch, soc, family):
    monkeypatch.setenv("SOC_VERSION", soc)
    library = torch_libraries.describe_npu_library()
    assert library.targets == {family}
    assert (
        library.get_cmake_variables()["SOC_VERSION"]
        == {"a2": "ascend910b1", "a3": "ascend910_9391"}[family]
    )


def test_build_rejects_mismatched_torch_npu(build_library, monkeypatch):
    monkeypatch.setattr(
        importlib.metadata, "distribution", lambda _: SimpleNamespace(version="2.1.0")
    )
    with pytest.raises(
        BackendError, match=r'torch-npu 2\.1\.0 does not match.*pip install "torch-npu=='
    ):
        build_library()


def test_load_rejects_unsupported_chip_despite_soc_version():
    output = run_python(
        """
        import pytest, serveops, torch

        with pytest.raises(serveops.BackendError) as error:
            serveops.populate_indices(1, 1, like=torch.empty(0, device="npu"))
        print(error.value)
        """,
        SIMULATED_SOC="Ascend310P3",
        SOC_VERSION="ascend910b1",
    )
    assert "this NPU is Ascend310P3" in output


@pytest.mark.parametrize("has_printf", [False, True])
def test_build_fails_only_for_wrapper_with_dump_pointer(has_printf, tmp_path):
    """Builds a project of one empty kernel with cmake/ascend.cmake."""
    kernel = 'extern "C" __global__ __aicore__ void serveops_empty(int args) { (void)args; }'
    sources = {
        "CMakeLists.txt": "cmake_minimum_required(VERSION 3.20)\nproject(test CXX)\n"
        f'add_library(serveops MODULE empty.cpp)\ninclude("{ROOT}/cmake/ascend.cmake")',
        "empty.cpp": "",
        "csrc_ascendc/runtime/empty.cpp": "",
        "csrc_ascendc/kernels/empty.cpp": f'#include "kernel_operator.h"\n{kernel}'
        + "  // AscendC::printf" * has_printf,
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    removed_variables = ("CXX", "CXXFLAGS")  # The builder removes these variables too.
    run_command = functools.partial(
        subprocess.run,
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if name not in removed_variables},
        capture_output=True,
        text=True,
    )
    variables = (
        "SOC_VERSION=ascend910b1",
        "CMAKE_BUILD_TYPE=Release",
        f"ASCEND_PYTHON_EXECUTABLE={sys.executable}",
    )
    cmake_path = Path(CMAKE_BIN_DIR, "cmake")
    run_command([cmake_path, "-Bbuild", *(f"-D{variable}" for variable in variables)], check=True)
    build_result = run_command([cmake_path, "--build", "build", "--target", "ascend_launchers"])
    assert (build_result.returncode != 0) == ("dumpAddr" in build_result.stderr) == has_printf, (
        build_result.stderr
    )


def test_setup_torch_builds_library_into_package(tmp_path, monkeypatch):
    checkout = tmp_path / "checkout"
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns(".*", "build", "dist", "_prebuilt")
    )
    monkeypatch.setenv("PYTHONPATH", str(checkout))
    subprocess.run([sys.executable, checkout / "setup_torch.py", "build"], check=True)
    output = run_python(
        """
        import ascend_ops, torch
        print(ascend_ops.populate_indices(1, 3, like=torch.empty(0, device="npu")).tolist())
        """,
        cwd=checkout,
        SERVEOPS_CACHE_DIR=tmp_path / "empty",
        CXX="no-compiler",
    )
    assert "[[0, 1, 2]]" in output
