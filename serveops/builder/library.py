"""The cache key of a native library, and the cache of its builds."""

import hashlib
import os
import platform
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from serveops.builder import cuda_toolkit, tools
from serveops.core.errors import BackendError
from serveops.core.op_table import SOURCE_DIR

PREBUILT_DIR = Path(__file__).resolve().parents[1] / "_prebuilt"
# Py_LIMITED_API for 3.12, so one build loads on every Python. A free-threaded one has another ABI.
LIMITED_API = "" if sysconfig.get_config_var("Py_GIL_DISABLED") else "0x030C0000"
# The environment variables of CMake and nvcc that affect a built library.
_TOOLCHAIN_VARIABLES = (
    "CXX",
    "CXXFLAGS",
    "LDFLAGS",
    "CMAKE_BUILD_TYPE",
    "CUDAFLAGS",
    "CUDAHOSTCXX",
    "NVCC_APPEND_FLAGS",
    "NVCC_PREPEND_FLAGS",
)


def get_cache_directory() -> Path:
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "serveops")
    return Path(
        os.path.expanduser(os.environ.get("SERVEOPS_CACHE_DIR") or default_directory)
    ).absolute()


@dataclass(frozen=True)
class Library:
    """The build specification of one shared library.

    A built file is named `<name>-<sources>-<flags>.<compilers>-<targets>-<content>.so`, with a
    hash for all but `name` and `targets`, so a stale or damaged file is never loaded.
    """

    name: str  # SERVEOPS_LIBRARY in CMakeLists.txt.
    source_directories: tuple[str, ...]  # In addition to the directories of every library.
    framework_key: str  # The framework's version, ABI and build variant.
    get_cmake_variables: Callable[[], dict[str, str]]  # Called only to build.
    # Chip architectures. A build for a superset of them is valid too.
    targets: frozenset[str] = frozenset()
    generator: str = "Ninja"

    @cached_property
    def stem(self) -> str:
        python = LIMITED_API or sysconfig.get_config_var("SOABI")
        key = hashlib.sha256(f"{self.framework_key} {python} {platform.machine()}".encode())
        source_directories = ("cmake", "csrc_common", *self.source_directories)
        sources = [
            path for name in source_directories for path in sorted((SOURCE_DIR / name).rglob("*.*"))
        ]
        for source in (SOURCE_DIR / "CMakeLists.txt", *sources):
            key.update(source.read_bytes())
        return f"{self.name}-{key.hexdigest()[:16]}"

    def find_build(self, any_prebuilt: bool = True) -> Path | None:
        """Returns an intact build by the current toolchain, or else any build in the package."""
        # Without a compiler nothing can be rebuilt, so a build by any version of it is valid.
        toolchain = f"{_hash_flags()}.{self._hash_compiler_versions() or '*'}"
        searches = [(PREBUILT_DIR, toolchain), (get_cache_directory(), toolchain)]
        for directory, toolchain in searches + [(PREBUILT_DIR, "*")] * any_prebuilt:
            if path := self._find_in_directory(directory, toolchain):
                return path
        return None

    def explain_selection(self, path: Path | None) -> str:
        """Describes why `path`, the result of `find_build`, is or is not a packaged library."""
        if path and path.parent == PREBUILT_DIR:
            return "Prebuilt in the package."
        if not any(PREBUILT_DIR.glob(f"{self.name}-*.so")):
            return f"The package has no prebuilt {self.name}."
        if not any(PREBUILT_DIR.glob(f"{self.stem}-*.so")):
            return f"The package has no {self.name} for {self.framework_key} and these sources."
        if self._find_in_directory(PREBUILT_DIR, "*"):
            return "A build by the current compiler takes precedence over the package's."
        chips = f" for {' and '.join(sorted(self.targets))}" if self.targets else ""
        return f"The package has no intact {self.name}{chips}."

    def store_build(self, built_path: Path, directory: Path) -> Path:
        """Moves `built_path` into `directory`, under the name that `find_build` looks for."""
        toolchain = f"{_hash_flags()}.{self._hash_compiler_versions()}"
        targets = "+".join(sorted(self.targets)) or "any"
        name = f"{self.stem}-{toolchain}-{targets}-{_hash_file(built_path)}.so"
        return Path(shutil.move(built_path, directory / name))

    def _find_in_directory(self, directory: Path, toolchain: str) -> Path | None:
        pattern = f"{self.stem}-{toolchain}-*-*.so"
        for path in sorted(directory.glob(pattern)) if os.path.isdir(directory) else ():
            suffix = path.stem.removeprefix(f"{self.stem}-").partition("-")[2]
            targets, digest = suffix.rsplit("-", 1)
            covers_targets = all(
                any(
                    _is_target_compatible(built_target, chip) for built_target in targets.split("+")
                )
                for chip in self.targets
            )
            if covers_targets and digest == _hash_file(path):
                return path
        return None

    def _hash_compiler_versions(self) -> str | None:
        """Returns a hash of the compilers' versions, or None if a required compiler is missing."""
        try:
            commands = [tools.find_compiler().split(";")]
            if "csrc_cuda" in self.source_directories:
                commands.append([cuda_toolkit.find_nvcc(None)])
            return _hash_settings([tools.read_version(command) for command in commands])
        except BackendError:
            return None


def _hash_flags() -> str:
    return _hash_settings([os.environ.get(name, "").split() for name in _TOOLCHAIN_VARIABLES])


def _hash_settings(settings: object) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:8]


def _is_target_compatible(built_target: str, device_target: str) -> bool:
    """Whether code built for `built_target` runs on `device_target`.

    CUDA code also runs on later chips of its major version: "80" on "86", but not on "90".

    PTX, as in "ptx90", runs on every later chip.
    """
    if built_target.startswith("ptx"):
        return int(built_target.removeprefix("ptx")) <= int(device_target.removeprefix("ptx"))
    if built_target.isdigit() and device_target.isdigit():
        return built_target[:-1] == device_target[:-1] and built_target <= device_target
    return built_target == device_target


def _hash_file(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    except OSError as error:
        raise BackendError(
            f"serveops cannot read {path}: {error.strerror}. Make it readable (`chmod a+r`), or "
            "set SERVEOPS_CACHE_DIR to a writable directory."
        ) from error
