"""Environments for the nox sessions: interpreters from conda-forge, packages through uv.

conda-forge has every Python version with its headers, and py-rattler installs from it with no
program outside PyPI.
"""

import asyncio
import os
import sys
from pathlib import Path

import nox
import rattler
from filelock import FileLock

_ROOT = Path(__file__).resolve().parents[1] / ".nox"


def install_conda_packages(name: str, *specifications: str) -> Path:
    """Installs conda-forge packages once, and returns their prefix."""
    prefix = _ROOT / "conda" / name
    marker = prefix / "installed"

    async def solve_and_install_packages() -> None:
        virtual_packages = rattler.VirtualPackage.detect()
        records = await rattler.solve(
            ["conda-forge"], specifications, virtual_packages=virtual_packages
        )
        await rattler.install(records, prefix, show_progress=False)

    # Concurrent sessions share prefixes.
    with FileLock(_ROOT / "conda" / f"{name}.lock"):
        if not marker.exists():
            asyncio.run(solve_and_install_packages())
            marker.touch()
    return prefix


def install_python(version: str) -> str:
    return str(install_conda_packages(f"python-{version}", f"python={version}") / "bin" / "python")


def create_environment(
    session: nox.Session, name: str, python_version: str, *requirements: str
) -> str:
    """Installs `requirements` into a virtual environment, activates it and returns its Python."""
    base_python = install_python(python_version)
    directory = _ROOT / "environments" / f"{name}-python-{python_version}"
    python = str(directory / "bin" / "python")
    uv = (sys.executable, "-m", "uv", "--quiet")
    with FileLock(f"{directory}.lock"):
        session.run(*uv, "venv", "--allow-existing", f"--python={base_python}", directory)
        session.run(*uv, "pip", "install", f"--python={python}", *requirements)
    session.env["PATH"] = f"{directory / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return python
