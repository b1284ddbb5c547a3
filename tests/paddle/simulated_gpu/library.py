"""The binding with its device branch, built with the stub headers in this directory."""

from dataclasses import replace
from pathlib import Path

from serveops.builder import paddle_libraries

STUB_DIRECTORY = Path(__file__).parent


def describe_simulated_library():
    def get_variables():
        defaults = paddle_libraries.get_cmake_variables()
        macros = f"{defaults['SERVEOPS_DEFINITIONS']};SERVEOPS_WITH_GPU;PADDLE_WITH_CUSTOM_DEVICE"
        return {
            **defaults,
            "SERVEOPS_DEFINITIONS": macros,
            "CMAKE_CXX_FLAGS": f'-iquote "{STUB_DIRECTORY}"',
        }

    cpu_library = paddle_libraries.describe_cpu_library()
    headers = [path.read_text() for path in sorted(STUB_DIRECTORY.rglob("*.h"))]
    return replace(
        cpu_library,
        source_directories=(*cpu_library.source_directories, "csrc_cuda"),
        framework_key=" ".join([cpu_library.framework_key, *headers]),
        get_cmake_variables=get_variables,
    )
