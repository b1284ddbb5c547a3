"""Writes a release's Paddle fixtures: `python -m tests.paddle.saved_graphs.freeze 0.2.0`.

Run this script once, at the release's commit, after adding `release_<version>.py`.
"""

import ctypes
import importlib
import sys
import tempfile
from pathlib import Path

import paddle

import serveops
from tests.paddle import graphs
from tests.paddle.libraries import compile_library

FIXTURE_DIRECTORY = Path(__file__).parent


def import_release(version):
    return importlib.import_module(f"{__package__}.release_{version.replace('.', '_')}")


def list_registrations(build_directory):
    """Returns one line for each custom op of serveops that Paddle holds."""
    serveops.load(paddle.empty([0]))
    source = FIXTURE_DIRECTORY.parent / "registrations.cpp"
    library = ctypes.CDLL(compile_library(source, build_directory / "liblist.so"))
    library.list_registrations.restype = ctypes.c_char_p
    return sorted(
        line for line in library.list_registrations().decode().splitlines() if "serveops" in line
    )


def write_fixtures(version):
    release = import_release(version)
    tensors = {name: paddle.to_tensor(array) for name, array in release.make_inputs(2, 4).items()}
    graphs.save_graph(release.run_step, tensors, FIXTURE_DIRECTORY / version)
    with tempfile.TemporaryDirectory() as directory:
        lines = list_registrations(Path(directory))
    (FIXTURE_DIRECTORY / f"{version}.registrations.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_fixtures(sys.argv[1])
