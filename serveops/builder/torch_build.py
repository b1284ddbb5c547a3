"""The libraries for one build of torch, which need not be importable."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from serveops.builder import cuda_toolkit, tools
from serveops.builder.library import Library


@dataclass(frozen=True)
class TorchBuild:
    root: Path  # The package's directory.
    version: str
    commit: str
    cuda_version: str | None
    has_cxx11_abi: bool

    @property
    def abi_macro(self) -> str:
        return f"_GLIBCXX_USE_CXX11_ABI={int(self.has_cxx11_abi)}"

    @property
    def key(self) -> str:
        # The official CPU and CUDA builds of one commit have the same ABI outside the CUDA code.
        release = re.sub(r"\+(cpu|cu\d+)$", "", self.version)
        return f"torch {release} {self.commit} {self.abi_macro}"

    def get_cmake_variables(
        self, libraries: Sequence[str] = (), macros: Sequence[str] = ()
    ) -> dict[str, str]:
        paths = [self.root / "lib" / f"lib{name}.so" for name in ("c10", "torch_cpu", *libraries)]
        return {
            "SERVEOPS_INCLUDE_DIRS": f"{self.root / 'include'};{tools.find_python_headers()}",
            "SERVEOPS_LINK_LIBRARIES": ";".join(map(str, paths)),
            "SERVEOPS_DEFINITIONS": ";".join([self.abi_macro, *macros]),
        }

    def describe_cpu_library(self) -> Library:
        def get_variables() -> dict[str, str]:
            return self.get_cmake_variables(["torch_python"])

        return Library("torch_cpu", ("csrc_torch", "csrc_cpu"), self.key, get_variables)

    def describe_cuda_library(self, targets: frozenset[str]) -> Library:
        def get_variables() -> dict[str, str]:
            toolkit = cuda_toolkit.get_cmake_variables(self.cuda_version, targets)
            return {**self.get_cmake_variables(["c10_cuda", "torch_cuda"]), **toolkit}

        # The library has the CUDA runtime in it, and each major version needs a newer driver.
        key = f"{self.key} CUDA {str(self.cuda_version).partition('.')[0]}"
        return Library("torch_cuda", ("csrc_torch", "csrc_cuda"), key, get_variables, targets)
