"""Library selection for a Paddle build, the errors before a build, and the commands."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import paddle
import pytest

from serveops import BackendError
from serveops.builder import paddle_libraries
from serveops.cli import main
from serveops.core.op_table import OPS
from tests.support.processes import run_interpreter, run_script
from tests.support.snippets import ROOT


@pytest.fixture
def gpu_build(monkeypatch):
    monkeypatch.delenv("SERVEOPS_CUDA_ARCHS", raising=False)
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: "12.6")
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        paddle.device.cuda, "get_device_capability", lambda gpu_index: (8 + gpu_index, 0)
    )


def test_get_libraries_targets_present_gpus(gpu_build):
    (library,) = paddle_libraries.get_libraries(None)
    assert (library.name, library.targets) == ("paddle_cuda", {"80", "90"})


def test_get_libraries_targets_named_architectures_without_gpu(gpu_build, monkeypatch):
    monkeypatch.setattr(paddle.device.cuda, "device_count", lambda: 0)
    assert paddle_libraries.get_libraries(None)[0].name == "paddle_cpu"
    monkeypatch.setenv("SERVEOPS_CUDA_ARCHS", "8.9")
    assert paddle_libraries.get_libraries(None)[0].targets == {"89"}


@pytest.mark.parametrize(
    ("paddle_cuda", "nvcc_version"), [("12.6", "13.0"), ("11.8", "11.8"), ("11.8", "12.4")]
)
def test_cuda_library_raises_backend_error_for_incompatible_toolkit(
    gpu_build, monkeypatch, tmp_path, paddle_cuda, nvcc_version
):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").write_text(f"#!/bin/sh\necho release {nvcc_version}\n")
    (tmp_path / "bin" / "nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(paddle.version, "cuda", lambda: paddle_cuda)
    with pytest.raises(
        BackendError, match=r"Install (the CUDA 12\.6|a build of Paddle for CUDA 12)"
    ):
        paddle_libraries.describe_cuda_library().get_cmake_variables()


@pytest.mark.parametrize("version", ["2.6.2", "3.2.2", "3.0.0-rc1"])
def test_get_libraries_raises_backend_error_for_old_paddle(monkeypatch, version):
    monkeypatch.setattr(paddle.version, "full_version", version)
    with pytest.raises(BackendError, match=f"needs Paddle 3.3 or newer; upgrade {version}"):
        paddle_libraries.get_libraries(None)


@pytest.mark.parametrize(("name", "value"), [("full_version", "3.10.0"), ("commit", "abc")])
def test_cache_key_changes_with_paddle_version_or_commit(monkeypatch, name, value):
    original_stem = paddle_libraries.describe_cpu_library().stem
    monkeypatch.setattr(paddle.version, name, value)
    assert paddle_libraries.describe_cpu_library().stem != original_stem


@pytest.mark.parametrize(
    ("device", "message"), [("cuda", "not built for CUDA"), ("npu", "no kernels")]
)
def test_get_libraries_raises_backend_error_for_unsupported_device(monkeypatch, device, message):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: False)
    with pytest.raises(BackendError, match=message):
        paddle_libraries.get_libraries(device)


def test_setup_paddle_builds_wheel_that_runs_without_compiler(tmp_path):
    source_directory, install_directory = tmp_path / "a tree", tmp_path / "installed"
    shutil.copytree(
        ROOT,
        source_directory,
        ignore=shutil.ignore_patterns(".*", "tests", "build", "dist", "_prebuilt"),
    )
    subprocess.run(
        [sys.executable, "setup_paddle.py", "bdist_wheel"], cwd=source_directory, check=True
    )
    (wheel,) = source_directory.glob("dist/serveops-*linux*.whl")
    zipfile.ZipFile(wheel).extractall(install_directory)
    output = run_script(
        """
        import sys
        sys.path.insert(0, sys.argv[1])
        import paddle, paddle_ops
        print(paddle_ops.__file__, paddle_ops.batch_gather(paddle.to_tensor([4, 5]), [1]).tolist())
        """,
        install_directory,
        CXX="no-compiler",
        SERVEOPS_CACHE_DIR=tmp_path / "empty",
    )
    assert output == f"{install_directory}/paddle_ops/__init__.py [5]\n"


def test_bench_times_every_paddle_op(tmp_path):
    table = run_interpreter(
        "-m", "serveops", "bench", "--paddle", "--json", tmp_path / "calls.json"
    )
    results = json.loads((tmp_path / "calls.json").read_text())["results"]
    assert {result["op"] for result in results} == set(OPS)
    assert all(f"`{op}`" in table for op in OPS)


MISSING_GPU = "gpu:99" if paddle.is_compiled_with_cuda() else "gpu"


@pytest.mark.parametrize("device", [MISSING_GPU, "xpu", "npu:0", "nonsense"])
def test_commands_print_one_line_for_missing_device(device, capsys):
    device_option = ["--device", f"paddle:{device}"]
    bench_commands = ["bench", "--paddle", *device_option], ["bench", "--device", device]
    for command in (["selfcheck", *device_option], ["demo", *device_option], *bench_commands):
        assert main(command) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert device in line
        assert "Use --device" in line
        assert "NoneType" not in line


def test_build_and_doctor_report_missing_python_header(monkeypatch, tmp_path, capsys):
    get_path = sysconfig.get_path
    monkeypatch.setattr(
        sysconfig, "get_path", lambda name: str(tmp_path) if name == "include" else get_path(name)
    )
    monkeypatch.setenv("SERVEOPS_CACHE_DIR", str(tmp_path))
    assert main(["build", "paddle", "--device", "cpu"]) == 1
    assert re.fullmatch(
        r".*needs Python\.h.*apt install python3.*-dev.*\n", capsys.readouterr().err
    )
    assert main(["doctor"]) == 1
    assert re.search(r"problem +library +paddle_\w+ .*needs Python\.h", capsys.readouterr().out)
