from serveops.builder import paddle_libraries
from tests.support.declarations import assert_declarations_match


def test_libpaddle_declarations_match_paddle_headers(tmp_path):
    # Paddle installs no header for the other two functions of libpaddle.h.
    assert_declarations_match(
        "csrc_paddle/libpaddle.h",
        ["paddle/utils/pybind.h"],
        ["PyCheckTensor", "CastPyArg2Tensor", "ToPyObject"],
        paddle_libraries.get_cmake_variables(),
        tmp_path,
    )
