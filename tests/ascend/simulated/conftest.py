import ctypes
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.snippets import ROOT


@pytest.fixture(scope="session")
def compile_against_model():
    toolkit_directory = Path(os.environ["ASCEND_HOME_PATH"])

    def run_compiler(*arguments, source=None):
        command = [
            "c++",
            "-std=c++17",
            f"-I{ROOT}",
            f"-I{toolkit_directory / 'model'}",
            f"-L{toolkit_directory / 'lib64'}",
        ]
        return subprocess.run([*command, *arguments], input=source, text=True, capture_output=True)

    return run_compiler


@pytest.fixture(scope="module")
def native_library(request, compile_against_model, tmp_path_factory):
    """The library built from the C++ file that has the test module's name."""
    library_path = tmp_path_factory.mktemp("native") / "library.so"
    source_path = request.path.with_suffix(".cpp")
    compiler_result = compile_against_model(
        "-shared", "-fPIC", source_path, "-lascendc_model", "-o", library_path
    )
    assert compiler_result.returncode == 0, compiler_result.stderr
    return ctypes.CDLL(library_path)
