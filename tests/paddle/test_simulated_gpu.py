"""The device branch, on a CustomDevice of host memory. Its device type is "npu"."""

import pytest

from tests.paddle.libraries import compile_library
from tests.paddle.simulated_gpu.library import STUB_DIRECTORY
from tests.support.processes import run_interpreter, run_script


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    compile_library(STUB_DIRECTORY / "plugin.cpp", directory / "libplugin.so")
    return directory


def test_device_branch_passes_checks_on_simulated_device(plugin_directory):
    arguments = (
        "-m",
        "pytest",
        "--quiet",
        "--tb=short",
        "--maxfail=5",
        STUB_DIRECTORY / "checks.py",
    )
    assert " passed" in run_interpreter(*arguments, CUSTOM_DEVICE_ROOT=plugin_directory)


def test_ops_reject_unsupported_place_by_name(plugin_directory):
    output = run_script(
        """
        from serveops.testing.cases import get_example_cases
        from serveops.testing.devices import PaddleDevice
        from serveops.testing.verify import verify_case

        for case in get_example_cases():
            try:
                verify_case(case, PaddleDevice("npu:1"))
            except NotImplementedError as error:
                print(f"{case.op}: there is no kernel for Paddle's Place(npu:1)" in str(error))
            else:
                print(False)
        """,
        CUSTOM_DEVICE_ROOT=plugin_directory,
    )
    assert set(output.split()) == {"True"}
