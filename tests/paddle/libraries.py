"""Compiles small test libraries against Paddle."""

import subprocess

from serveops.builder import paddle_libraries, tools


def compile_library(source, path):
    variables = paddle_libraries.get_cmake_variables()
    includes = [f"-I{directory}" for directory in variables["SERVEOPS_INCLUDE_DIRS"].split(";")]
    flags = ["-std=c++17", "-shared", "-fPIC", "-DPADDLE_NO_PYTHON", *includes]
    libraries = variables["SERVEOPS_LINK_LIBRARIES"].split(";")
    compiler = tools.find_compiler().split(";")
    subprocess.run([*compiler, *flags, source, *libraries, "-o", path], check=True)
    return path
