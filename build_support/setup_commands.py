"""The commands of setup_torch.py and setup_paddle.py."""

import argparse
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]


def main(framework: str) -> None:
    parser = argparse.ArgumentParser(
        description=f"Builds the kernels for the installed {framework} into the package, "
        "for machines with no compiler."
    )
    parser.add_argument("command", choices=["build", "install", "bdist_wheel"])
    parser.add_argument("--device", help="as for `serveops build`")
    parser.add_argument("-d", "--dist-dir", type=Path, default=_ROOT / "dist")
    options = parser.parse_args()

    if options.command == "install":
        _run_module("pip", "install", str(_ROOT))  # The builder has dependencies of its own.
    device_options = ["--device", options.device] if options.device else []
    _run_module("serveops", "build", framework, "--into-package", *device_options)
    if options.command == "install":
        _run_module("pip", "install", "--force-reinstall", "--no-deps", str(_ROOT))
    if options.command == "bdist_wheel":
        _run_module(
            "pip", "wheel", "--no-deps", "--wheel-dir", str(options.dist_dir.absolute()), str(_ROOT)
        )


def _run_module(module: str, *arguments: str) -> None:
    if exit_code := subprocess.run(
        [sys.executable, "-m", module, *arguments], cwd=_ROOT
    ).returncode:
        sys.exit(exit_code)
