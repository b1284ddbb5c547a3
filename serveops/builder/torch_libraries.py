"""Build specifications of the libraries for the installed torch."""

import importlib.metadata
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from serveops.builder import cann_toolkit, cuda_toolkit
from serveops.builder.library import Library
from serveops.builder.torch_build import TorchBuild
from serveops.core.errors import BackendError


def _get_installed_build() -> TorchBuild:
    if torch.__version__ < "2.10.0a0":  # A TorchVersion, which compares as a version.
        raise BackendError(f"serveops needs torch 2.10 or newer; upgrade {torch.__version__}.")
    return TorchBuild(
        Path(torch.__file__).parent,
        str(torch.__version__),
        torch.version.git_version,
        torch.version.cuda,
        torch.compiled_with_cxx11_abi(),
    )


def get_framework_key() -> str:
    return _get_installed_build().key


def get_cmake_variables(macros: Sequence[str] = ()) -> dict[str, str]:
    return _get_installed_build().get_cmake_variables(macros=macros)


def describe_cpu_library() -> Library:
    return _get_installed_build().describe_cpu_library()


def describe_cuda_library() -> Library:
    if torch.version.cuda is None:
        raise BackendError(
            f"torch {torch.__version__} is not built for CUDA. Install a CUDA build of torch."
        )
    targets = cuda_toolkit.select_architectures(
        lambda: map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    )
    return _get_installed_build().describe_cuda_library(targets)


def describe_npu_library() -> Library:
    torch_npu = _find_matching_torch_npu()
    # A user can disable torch's automatic import of torch_npu.
    importlib.import_module("torch_npu")
    soc_version, family = cann_toolkit.select_soc_version(
        lambda: torch.npu.get_device_name() if torch.npu.is_available() else None
    )

    def get_variables() -> dict[str, str]:
        root = Path(str(torch_npu.locate_file("torch_npu")))
        variables = {**get_cmake_variables(), **cann_toolkit.get_cmake_variables(soc_version)}
        # torch-npu 2.10 has the ACL headers only in the second directory.
        for directory in ("include", "include/third_party/acl/inc"):
            variables["SERVEOPS_INCLUDE_DIRS"] += f";{root / directory}"
        variables["SERVEOPS_LINK_LIBRARIES"] += f";{root / 'lib' / 'libtorch_npu.so'}"
        return variables

    # The library holds CANN's launch code, so it is tied to that release too.
    framework_key = (
        f"{get_framework_key()} {torch_npu.version} {getattr(torch.version, 'cann', None)}"
    )
    source_directories = ("csrc_torch", "csrc_ascendc")
    return Library(
        "torch_npu",
        source_directories,
        framework_key,
        get_variables,
        frozenset([family]),
        "Unix Makefiles",
    )


def _find_matching_torch_npu() -> importlib.metadata.Distribution:
    release = ".".join(torch.__version__.split(".")[:2])
    hint = f'Run `pip install "torch-npu=={release}.*"`.'
    try:
        torch_npu = importlib.metadata.distribution("torch-npu")
    except importlib.metadata.PackageNotFoundError:
        raise BackendError(f"serveops needs torch-npu to build for an NPU. {hint}") from None
    if not torch_npu.version.startswith(f"{release}."):
        raise BackendError(
            f"torch-npu {torch_npu.version} does not match torch {torch.__version__}. {hint}"
        )
    return torch_npu


def get_best_device() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    is_supported = (
        accelerator is not None and accelerator.type in _DEVICES and torch.version.hip is None
    )
    return accelerator.type if is_supported and accelerator else "cpu"


def get_libraries(device: str | None) -> list[Library]:
    """Returns the libraries that `device` needs.

    `device` defaults to the one that SERVEOPS_CUDA_ARCHS or SOC_VERSION implies, or else to
    `get_best_device()`.
    """
    if device is None:
        requested_cuda = torch.version.cuda and os.environ.get("SERVEOPS_CUDA_ARCHS")
        requested_npu = hasattr(torch, "npu") and os.environ.get("SOC_VERSION")
        device = "cuda" if requested_cuda else "npu" if requested_npu else get_best_device()
    return (
        [describe_cpu_library()]
        if device == "cpu"
        else [describe_cpu_library(), _DEVICES[device]()]
    )


_DEVICES = {"cuda": describe_cuda_library, "npu": describe_npu_library}
