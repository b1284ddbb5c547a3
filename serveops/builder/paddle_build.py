"""The libraries for one build of Paddle, which need not be importable."""

from dataclasses import dataclass
from pathlib import Path

from serveops.builder import cuda_toolkit, tools
from serveops.builder.library import Library

_SOURCE_DIRECTORIES = ("csrc_paddle", "csrc_cpu")


@dataclass(frozen=True)
class PaddleBuild:
    root: Path  # The package's directory.
    version: str
    commit: str
    cuda_version: str  # "False" for a CPU build.

    @property
    def key(self) -> str:
        return f"paddle {self.version} {self.commit} cuda {self.cuda_version}"

    def get_cmake_variables(self) -> dict[str, str]:
        root = self.root
        # A GPU build splits phi over one more library.
        libraries = [root / "libs" / "libcommon.so", *sorted(root.glob("libs/libphi*.so"))]
        libraries.append(root / "base" / "libpaddle.so")
        headers = [root / "include", root / "include" / "third_party", tools.find_python_headers()]
        return {
            "SERVEOPS_INCLUDE_DIRS": ";".join(map(str, headers)),
            "SERVEOPS_LINK_LIBRARIES": ";".join(map(str, libraries)),
            "SERVEOPS_DEFINITIONS": "PADDLE_NO_PYTHON",
        }

    def describe_cpu_library(self) -> Library:
        return Library("paddle_cpu", _SOURCE_DIRECTORIES, self.key, self.get_cmake_variables)

    def describe_cuda_library(self, targets: frozenset[str]) -> Library:
        """Returns the CUDA library for the architectures `targets`. It has the CPU kernels too."""

        def get_variables() -> dict[str, str]:
            toolkit = cuda_toolkit.get_cmake_variables(self.cuda_version, targets)
            return {**self.get_cmake_variables(), **toolkit}

        directories = (*_SOURCE_DIRECTORIES, "csrc_cuda")
        return Library("paddle_cuda", directories, self.key, get_variables, targets)
