"""Installs into clean environments outside the checkout, by each documented route."""

import json
import os
import shutil
import sys
import zipfile
from functools import cache

import pytest

from tests.support.processes import run_command
from tests.support.snippets import ROOT

# Environment names, each with its requirements. noxfile.py sets the variables.
FRAMEWORKS = {
    "numpy": [],
    "torch": [os.environ["SERVEOPS_TEST_TORCH"]],
    "paddle": [os.environ["SERVEOPS_TEST_PADDLE"]],
}
UV = (sys.executable, "-m", "uv")
ROUTES = ("git", "wheel", "sdist")
PAIRS = list(zip(FRAMEWORKS, ROUTES, strict=True))
if os.environ.get("SERVEOPS_TEST_RELEASE"):
    PAIRS = [(framework, route) for framework in FRAMEWORKS for route in ROUTES]


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a new user")
    yield directory
    shutil.rmtree(directory)


def copy_checkout(directory):
    for name in run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).split("\0")[:-1]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    return directory


@cache
def build_distributions(work_directory):
    checkout = copy_checkout(work_directory / "my checkout")
    author_options = ("-c", "user.name=serveops", "-c", "user.email=serveops@localhost")
    for command in (["init"], ["add", "."], [*author_options, "commit", "-m", "Everything"]):
        run_command("git", *command, cwd=checkout)
    run_command(
        *UV,
        "build",
        f"--python={sys.executable}",
        "--out-dir",
        work_directory,
        checkout,
        cwd=work_directory,
    )
    return {
        "git": f"git+{checkout.as_uri()}",
        "wheel": next(work_directory.glob("*.whl")),
        "sdist": next(work_directory.glob("*.tar.gz")),
    }


@cache
def create_environment(work_directory, framework):
    run_command(
        *UV,
        "venv",
        "--seed",
        f"--python={sys.executable}",
        work_directory / framework,
        cwd=work_directory,
    )
    if FRAMEWORKS[framework]:
        run_command(
            *UV,
            "pip",
            "install",
            f"--python={work_directory / framework}",
            *FRAMEWORKS[framework],
            cwd=work_directory,
        )
    return work_directory / framework / "bin"


def install_serveops(work_directory, framework, source):
    pip = (create_environment(work_directory, framework) / "python", "-m", "pip")
    run_command(*pip, "uninstall", "--yes", "serveops", cwd=work_directory)
    run_command(*pip, "install", "--no-compile", source, cwd=work_directory)


def run_serveops(work_directory, framework, *arguments, **variables):
    return run_command(
        create_environment(work_directory, framework) / "python",
        "-m",
        "serveops",
        *arguments,
        cwd=work_directory,
        **variables,
    )


@pytest.mark.parametrize(("framework", "route"), PAIRS)
def test_demo_passes_after_each_install_route(work_directory, framework, route):
    install_serveops(work_directory, framework, build_distributions(work_directory)[route])
    output = run_command(
        create_environment(work_directory, framework) / "serveops", "demo", cwd=work_directory
    )
    assert f"on {framework}" in output
    assert output.count(" ok ") == 7


def test_wheel_contains_license_types_and_all_sources(work_directory):
    wheel = build_distributions(work_directory)["wheel"]
    assert wheel.name.endswith("-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    native_sources = run_command(
        "git", "ls-files", "CMakeLists.txt", "cmake", "csrc_*", cwd=ROOT
    ).splitlines()
    assert {"serveops/py.typed", *(f"serveops/_source/{name}" for name in native_sources)} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_setup_scripts_build_one_wheel_that_needs_no_compiler(work_directory):
    checkout = copy_checkout(work_directory / "ahead of time")
    for framework, command in (("torch", "install"), ("paddle", "bdist_wheel")):
        install_serveops(work_directory, framework, build_distributions(work_directory)["wheel"])
        run_command(
            create_environment(work_directory, framework) / "python",
            f"setup_{framework}.py",
            command,
            cwd=checkout,
        )
    no_compiler_environment = {
        "PATH": str(work_directory / "nothing"),
        "SERVEOPS_CACHE_DIR": str(work_directory / "empty cache"),
    }
    assert "on torch" in run_serveops(work_directory, "torch", "demo", **no_compiler_environment)

    (wheel,) = checkout.glob("dist/*-cp312-abi3-linux_*.whl")
    for framework in ("torch", "paddle"):
        install_serveops(work_directory, framework, wheel)
        assert f"on {framework}" in run_serveops(
            work_directory, framework, "demo", **no_compiler_environment
        )
        assert json.loads(
            run_serveops(work_directory, framework, "doctor", "--json", **no_compiler_environment)
        )["ok"]
    assert not (work_directory / "empty cache").exists()

    upgraded_torch_script = """
import torch, serveops
torch.__version__ = type(torch.__version__)("2.99.0")
try:
    serveops.load(torch.empty(0))
except serveops.BackendError as error:
    print(error)
"""
    assert "Install g++" in run_command(
        create_environment(work_directory, "torch") / "python",
        "-c",
        upgraded_torch_script,
        cwd=work_directory,
        **no_compiler_environment,
    )
