from serveops.builder import torch_libraries
from tests.support.declarations import assert_declarations_match


def test_torch_python_declarations_match_torch_headers(tmp_path):
    assert_declarations_match(
        "csrc_torch/torch_python.h",
        ["torch/csrc/autograd/python_variable.h", "torch/csrc/Exceptions.h"],
        ["THPVariable_Wrap", "translate_exception_to_python"],
        torch_libraries.get_cmake_variables(),
        tmp_path,
    )
