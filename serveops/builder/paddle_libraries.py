"""Build specifications of the library for the installed Paddle."""

import os
import re
from pathlib import Path

import paddle

from serveops.builder import cuda_toolkit
from serveops.builder.library import Library
from serveops.builder.paddle_build import PaddleBuild
from serveops.core.errors import BackendError


def _get_installed_build() -> PaddleBuild:
    version = paddle.version.full_version
    # A build from Paddle's development branch has version 0.0.0.
    if [0, 0] < [int(part) for part in re.findall(r"\d+", version)[:2]] < [3, 3]:
        raise BackendError(f"serveops needs Paddle 3.3 or newer; upgrade {version}.")
    root = Path(paddle.__file__).parent
    return PaddleBuild(root, version, paddle.version.commit, paddle.version.cuda())


def get_cmake_variables() -> dict[str, str]:
    return _get_installed_build().get_cmake_variables()


def describe_cpu_library() -> Library:
    return _get_installed_build().describe_cpu_library()


def describe_cuda_library() -> Library:
    build = _get_installed_build()
    if not _is_built_for_cuda():
        raise BackendError(
            f"Paddle {paddle.version.full_version} is not built for CUDA. "
            "Install paddlepaddle-gpu 3.3 or newer, as Paddle's installation guide says."
        )
    if int(paddle.version.cuda().split(".")[0]) < 12:
        raise BackendError(
            f"this Paddle is built for CUDA {paddle.version.cuda()}, older than serveops' kernels "
            "need. Install a build of Paddle for CUDA 12 or newer."
        )
    gpus = paddle.device.cuda
    targets = cuda_toolkit.select_architectures(
        lambda: map(gpus.get_device_capability, range(gpus.device_count()))
    )
    return build.describe_cuda_library(targets)


def get_best_device() -> str:
    return "cuda" if _is_built_for_cuda() and paddle.device.cuda.device_count() > 0 else "cpu"


def get_libraries(device: str | None) -> list[Library]:
    """Returns the library that `device` needs.

    `device` defaults to CUDA if there is a GPU or SERVEOPS_CUDA_ARCHS is set.
    """
    if device is None:
        requested = _is_built_for_cuda() and os.environ.get("SERVEOPS_CUDA_ARCHS")
        device = "cuda" if requested else get_best_device()
    if device not in ("cpu", "cuda"):
        raise BackendError(f"serveops has no kernels for Paddle's {device}; use cpu or cuda.")
    return [describe_cuda_library() if device == "cuda" else describe_cpu_library()]


def _is_built_for_cuda() -> bool:
    return paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_rocm()
