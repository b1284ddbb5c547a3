"""The builder, on a library small enough to compile at once."""

import ctypes
import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from serveops import BackendError
from serveops.builder import cmake, cuda_toolkit, installed, library, tools
from serveops.builder.torch_build import TorchBuild
from serveops.cli import build, doctor, main

CMAKE = """cmake_minimum_required(VERSION 3.25)
project(tiny CXX)
execute_process(COMMAND sh -c "echo >> \\"$TINY_LOG\\"; sleep ${PAUSE}")
add_library(serveops MODULE csrc_common/answer.cpp)
"""
PROGRAM = """
import ctypes, pathlib, sys
from serveops.builder import cmake, library
cmake.SOURCE_DIR = library.SOURCE_DIR = pathlib.Path(sys.argv[1])
specification = library.Library("tiny", (), "1.0", lambda: {"PAUSE": sys.argv[2]})
print(cmake.load_library(specification, ctypes.CDLL).get_answer())
"""


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    source_directory = tmp_path / "my sources (é)"
    (source_directory / "csrc_common").mkdir(parents=True)
    (source_directory / "CMakeLists.txt").write_text(CMAKE)
    write_answer(source_directory, 42)
    for module in (cmake, library):
        monkeypatch.setattr(module, "SOURCE_DIR", source_directory)
    monkeypatch.setattr(library, "PREBUILT_DIR", tmp_path / "prebuilt")
    monkeypatch.setenv("SERVEOPS_CACHE_DIR", str(tmp_path / "my cache & 'more' [1]"))
    monkeypatch.setenv("TINY_LOG", str(tmp_path / "log"))
    (tmp_path / "log").touch()
    return source_directory


def write_answer(source_directory, value):
    (source_directory / "csrc_common/answer.cpp").write_text(
        f'extern "C" int get_answer() {{ return {value}; }}'
    )


def make_library(framework="1.0", targets=()):
    return library.Library("tiny", (), framework, lambda: {"PAUSE": "0"}, frozenset(targets))


def count_builds(source_directory):
    return (source_directory.parent / "log").stat().st_size


def start_builder(source_directory, delay_seconds):
    command = [sys.executable, "-c", PROGRAM, source_directory, str(delay_seconds)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)


def test_load_library_rebuilds_only_for_new_sources_or_framework(source_directory, capsys):
    assert [cmake.load_library(make_library(), ctypes.CDLL).get_answer() for _ in range(2)] == [
        42,
        42,
    ]
    assert count_builds(source_directory) == 1
    assert "[1/2] answer.cpp" in capsys.readouterr().err
    assert make_library("1.1").find_build() is None
    write_answer(source_directory, 43)
    assert cmake.load_library(make_library(), ctypes.CDLL).get_answer() == 43


def test_load_library_rebuilds_for_other_compiler_or_flags(source_directory, monkeypatch):
    write_answer(source_directory, "1 + EXTRA")
    for compiler, flags, expected_value in [
        ("c++", "-DEXTRA=1", 2),
        ("c++", "-DEXTRA=2", 3),
        ("c++ -DEXTRA=3", "", 4),
        ("c++", " -DEXTRA=1 ", 2),
    ]:
        monkeypatch.setenv("CXX", compiler)
        monkeypatch.setenv("CXXFLAGS", flags)
        assert cmake.load_library(make_library(), ctypes.CDLL).get_answer() == expected_value
    assert count_builds(source_directory) == 3


def write_program(path, version, command):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}" || exec {command} "$@"')
    path.chmod(0o755)


@pytest.mark.parametrize("upgraded_compiler", ["c++", "nvcc"])
def test_find_build_ignores_build_by_other_compiler_version(
    source_directory, monkeypatch, upgraded_compiler
):
    toolkit_directory = source_directory.parent / "toolkit"
    toolkit_directory.mkdir()
    write_program(toolkit_directory / "bin/c++", "release 12.0", "c++")
    write_program(toolkit_directory / "bin/nvcc", "release 12.0", "false")
    monkeypatch.setenv("CXX", str(toolkit_directory / "bin/c++"))
    monkeypatch.setenv("CUDA_HOME", str(toolkit_directory))
    specification = dataclasses.replace(make_library(), source_directories=("csrc_cuda",))
    built_path = cmake.ensure_library(specification)
    assert specification.find_build() == built_path
    write_program(toolkit_directory / "bin" / upgraded_compiler, "release 12.1", "c++")
    assert specification.find_build() is None
    # An image may keep the cache and drop the compiler.
    (toolkit_directory / "bin" / upgraded_compiler).unlink()
    assert specification.find_build() == built_path


def test_build_command_replaces_packaged_library_with_other_flags(
    source_directory, monkeypatch, capsys
):
    write_answer(source_directory, "EXTRA")
    monkeypatch.setattr(build, "PREBUILT_DIR", library.PREBUILT_DIR)
    monkeypatch.setattr(
        installed, "import_specifications", lambda _: Mock(get_libraries=lambda _: [make_library()])
    )
    for expected_value in (1, 2):
        monkeypatch.setenv("CXXFLAGS", f"-DEXTRA={expected_value}")
        assert main(["build", "torch", "--into-package"]) == 0
    monkeypatch.delenv("CXXFLAGS")
    assert cmake.load_library(make_library(), ctypes.CDLL).get_answer() == 2
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["build", "torch"]) == 0
    assert count_builds(source_directory) == 2


def test_unreadable_library_raises_backend_error_with_hint(source_directory):
    path = cmake.ensure_library(make_library())
    path.unlink()
    path.mkdir()  # Even root cannot read this as a file.
    with pytest.raises(BackendError, match=r"cannot read .*tiny.*or set SERVEOPS_CACHE_DIR"):
        cmake.ensure_library(make_library())
    assert doctor._check_library(make_library()).status == "problem"


def test_find_build_accepts_superset_of_targets(source_directory):
    built_path = cmake.ensure_library(make_library(targets=["80", "90"]))
    assert make_library(targets=["90"]).find_build() == built_path
    assert make_library(targets=["89"]).find_build() == built_path
    assert make_library(targets=["75"]).find_build() is None
    assert make_library(targets=["90", "100"]).find_build() is None


def test_find_build_accepts_ptx_for_later_architectures(source_directory):
    built_path = cmake.ensure_library(make_library(targets=["80", "ptx90"]))
    assert make_library(targets=["86", "110", "130"]).find_build() == built_path
    assert make_library(targets=["75"]).find_build() is None


def test_doctor_reports_reason_for_library_selection(source_directory):
    def get_detail(**arguments):
        return doctor._check_library(make_library(**arguments)).detail

    built_path = cmake.ensure_library(make_library(targets=["90"]))
    assert get_detail() == f"The package has no prebuilt tiny. Uses {built_path}"
    library.PREBUILT_DIR.mkdir()
    # Simulates a library built by another compiler.
    packaged_path = library.PREBUILT_DIR / built_path.name.replace(".", ".0", 1)
    packaged_path.write_bytes(built_path.read_bytes())
    assert "current compiler takes precedence" in get_detail()
    built_path.unlink()
    assert get_detail() == f"Prebuilt in the package. Uses {packaged_path}"
    assert "no tiny for 2.0 and these sources. First use" in get_detail(framework="2.0")
    assert "no intact tiny for 75. First use" in get_detail(targets=["75"])


def test_torch_builds_of_one_commit_share_only_cpu_library():
    cpu_build, cuda_12_build, cuda_13_build, vendor_build = (
        TorchBuild(Path(), f"2.11.0+{variant}", "commit", cuda_version, has_cxx11_abi=True)
        for variant, cuda_version in (
            ("cpu", None),
            ("cu128", "12.8"),
            ("cu130", "13.0"),
            ("nv", "13.0"),
        )
    )
    assert (
        len(
            {
                build.describe_cpu_library().stem
                for build in (cpu_build, cuda_12_build, cuda_13_build)
            }
        )
        == 1
    )
    assert vendor_build.describe_cpu_library().stem != cpu_build.describe_cpu_library().stem
    stems = {
        build.describe_cuda_library(frozenset()).stem for build in (cuda_12_build, cuda_13_build)
    }
    assert len(stems) == 2


def test_ensure_library_builds_once_for_eight_processes(source_directory):
    processes = [start_builder(source_directory, 1) for _ in range(8)]
    assert [process.communicate()[0] for process in processes] == ["42\n"] * 8
    assert count_builds(source_directory) == 1


def test_killed_build_releases_lock_and_is_deleted(source_directory):
    killed_process, deadline = start_builder(source_directory, 60), time.monotonic() + 60
    while count_builds(source_directory) == 0:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    killed_process.kill()  # The builder's CMake process keeps running.
    try:
        assert start_builder(source_directory, 0).communicate(timeout=50)[0] == "42\n"
    finally:
        os.killpg(killed_process.pid, signal.SIGKILL)
        killed_process.communicate()
    assert not list(library.get_cache_directory().glob("*.building.*"))


def test_load_library_rebuilds_truncated_file(source_directory):
    path = cmake.ensure_library(make_library())
    os.truncate(path, 1000)
    assert cmake.load_library(make_library(), ctypes.CDLL).get_answer() == 42
    assert count_builds(source_directory) == 2


def test_read_only_cache_raises_unless_library_is_prebuilt(source_directory, monkeypatch):
    built_path = cmake.ensure_library(make_library())
    monkeypatch.delenv("SERVEOPS_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/proc")  # Read-only even for root.
    with pytest.raises(BackendError, match="Set SERVEOPS_CACHE_DIR"):
        cmake.ensure_library(make_library())
    library.PREBUILT_DIR.mkdir()
    built_path.rename(library.PREBUILT_DIR / built_path.name)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cmake.load_library(make_library(), ctypes.CDLL).get_answer() == 42


def test_ensure_library_leaves_source_directory_unchanged(source_directory):
    initial_paths = sorted(source_directory.rglob("*"))
    cmake.ensure_library(make_library())
    assert sorted(source_directory.rglob("*")) == initial_paths


def test_failed_build_raises_backend_error_with_cause(source_directory, monkeypatch):
    write_answer(source_directory, "undeclared_name")
    with pytest.raises(BackendError, match=r"(?s)undeclared_name.*The whole log is"):
        cmake.ensure_library(make_library())
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(BackendError, match=r"needs no-such-compiler.*Install g\+\+"):
        cmake.ensure_library(make_library())


def test_invalid_cxx_raises_backend_error_with_hint(monkeypatch):
    monkeypatch.setenv("CXX", "'g++")
    with pytest.raises(BackendError, match="CXX is not a command: No closing quotation"):
        tools.find_compiler()


def test_find_nvcc_rejects_missing_or_too_new_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(BackendError, match=r"needs nvcc.*Install the CUDA 12\.8 toolkit"):
        cuda_toolkit.find_nvcc("12.8")
    (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'")
    nvcc.chmod(0o755)
    assert cuda_toolkit.find_nvcc("13.0") == str(nvcc)
    with pytest.raises(BackendError, match=r"is release 13\.0.*Install the CUDA 12\.8 toolkit"):
        cuda_toolkit.find_nvcc("12.8")


def test_find_nvcc_uses_nvidia_wheel_unless_system_toolkit_is_usable(tmp_path, monkeypatch):
    metadata = tmp_path / "nvidia_cuda_nvcc-13.0.88.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: nvidia-cuda-nvcc\nVersion: 13.0.88\n")
    packaged_path, system_path = tmp_path / "nvidia/cu13/bin/nvcc", tmp_path / "bin/nvcc"
    packaged_path.parent.mkdir(parents=True)
    write_program(packaged_path, "release 13.0", "false")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    monkeypatch.setattr(cuda_toolkit, "_SYSTEM_NVCC", str(system_path))
    assert cuda_toolkit.find_nvcc("13.0") == str(packaged_path)
    for release, expected in (("11.8", packaged_path), ("12.8", system_path)):
        write_program(system_path, f"release {release}", "false")
        assert cuda_toolkit.find_nvcc("13.0") == str(expected)


def test_select_architectures_parses_variable_or_queries_devices(monkeypatch):
    monkeypatch.delenv("SERVEOPS_CUDA_ARCHS", raising=False)
    assert cuda_toolkit.select_architectures(lambda: [(9, 0), (12, 0), (9, 0)]) == {"90", "120"}
    with pytest.raises(BackendError, match="sees no GPU"):
        cuda_toolkit.select_architectures(list)
    monkeypatch.setenv("SERVEOPS_CUDA_ARCHS", "8.0;sm_86, 9.0a+PTX 100")
    assert cuda_toolkit.select_architectures(list) == {"80", "86", "90", "100"}
    monkeypatch.setenv("SERVEOPS_CUDA_ARCHS", "Hopper")
    with pytest.raises(BackendError, match="must look like"):
        cuda_toolkit.select_architectures(list)
