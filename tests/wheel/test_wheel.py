"""Installs the wheel of `make wheel` beside each framework release, and runs it."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from build_support.wheel_contents import PADDLE_RELEASES, PLATFORM, TORCH_RELEASES
from tests.support.processes import run_command
from tests.support.snippets import ROOT

UV = (sys.executable, "-m", "uv")
# noxfile.py lists the oldest Python, the newest that Paddle supports, and the newest overall.
OLDEST_PYTHON, PADDLE_PYTHON, LATEST_PYTHON = os.environ["SERVEOPS_TEST_PYTHONS"].split(os.pathsep)
# Each release has its own binding, but the kernels are the same, so only some run `selfcheck`.
RUNS = {
    **{f"torch=={release}": (OLDEST_PYTHON, "demo") for release in TORCH_RELEASES},
    **{f"paddlepaddle=={release}": (OLDEST_PYTHON, "demo") for release in PADDLE_RELEASES},
    f"torch=={TORCH_RELEASES[0]}": (OLDEST_PYTHON, "selfcheck"),
    f"torch=={TORCH_RELEASES[-1]}": (LATEST_PYTHON, "selfcheck"),
    f"paddlepaddle=={PADDLE_RELEASES[-1]}": (PADDLE_PYTHON, "selfcheck"),
}
LOAD_CUDA_LIBRARY = """
import torch
if torch.version.cuda:
    import serveops.backends.torch.cuda
"""


@pytest.fixture(scope="module")
def wheel():
    return max(ROOT.glob("dist/*manylinux*.whl"), key=os.path.getmtime)


@pytest.fixture
def environment_directory(tmp_path):
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path)


def test_wheel_has_abi3_tag_and_one_copy_of_kernels(wheel):
    assert wheel.name.endswith(f"-cp312-abi3-{PLATFORM}.whl")
    assert wheel.stat().st_size < 60_000_000
    with zipfile.ZipFile(wheel) as archive:
        libraries = [name for name in archive.namelist() if name.endswith(".so")]
        cuda_libraries = [name for name in libraries if b".nv_fatbin" in archive.read(name)]
    assert len(libraries) == 2 + 2 * len(TORCH_RELEASES) + len(PADDLE_RELEASES)
    assert [Path(name).name for name in cuda_libraries] == ["libserveops_kernels_cuda.so"]


@pytest.mark.parametrize("requirement", RUNS)
def test_wheel_runs_without_compiler(wheel, environment_directory, tmp_path, requirement):
    base_python, command = RUNS[requirement]
    python = environment_directory / "bin" / "python"
    run_command(*UV, "venv", f"--python={base_python}", environment_directory, cwd=tmp_path)
    run_command(*UV, "pip", "install", f"--python={python}", wheel, requirement, cwd=tmp_path)

    def run_without_compiler(*arguments, **variables):
        variables |= {
            "PATH": str(tmp_path / "empty"),
            "SERVEOPS_CACHE_DIR": str(tmp_path / "cache"),
        }
        return run_command(python, *arguments, cwd=tmp_path, **variables)

    framework = "torch" if requirement.startswith("torch") else "paddle"
    output = run_without_compiler("-m", "serveops", command)
    assert (f"on {framework}" if command == "demo" else f"\n{framework}:cpu") in output

    architecture_variables = {"SERVEOPS_CUDA_ARCHS": "8.0 8.6 8.9 9.0 10.0 10.3 12.0 13.0"}
    report = json.loads(
        run_without_compiler("-m", "serveops", "doctor", "--json", **architecture_variables)
    )
    details = [finding["detail"] for finding in report["findings"] if finding["topic"] == "library"]
    assert details
    assert all(detail.startswith("Prebuilt in the package") for detail in details)
    if framework == "torch":
        run_without_compiler("-c", LOAD_CUDA_LIBRARY, **architecture_variables)
    assert not (tmp_path / "cache").exists()
