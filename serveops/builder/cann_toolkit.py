"""Finds the CANN toolkit, and the Ascend chip to build for."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from serveops.builder.library import get_cache_directory
from serveops.core.errors import BackendError
from serveops.core.op_table import SOURCE_DIR

# One build serves every chip of a family. Plain "ascend910b" is the first-generation part.
_FAMILIES = {"a2": r"ascend910b\d(c|-\d)?", "a3": r"ascend910_93\d\d"}
# CANN's CMake lists fewer chips than its runtime knows, so a family is built as its first member.
_BUILT_AS = {"a2": "ascend910b1", "a3": "ascend910_9391"}


def get_chip_family(soc_version: str, source_name: str) -> str:
    for family, pattern in _FAMILIES.items():
        if re.fullmatch(pattern, soc_version.lower()):
            return family
    raise BackendError(
        f"{source_name} is {soc_version}, which serveops has no kernels for. "
        "Use an Atlas A2 or A3 chip, named in full as in ascend910b1 or ascend910_9391."
    )


def select_soc_version(query_devices: Callable[[], str | None]) -> tuple[str, str]:
    """Returns the target chip and its family, from SOC_VERSION or else `query_devices()`."""
    requested_version = os.environ.get("SOC_VERSION", "").strip()
    soc_version = requested_version or query_devices()
    if not soc_version:
        raise BackendError(
            "serveops sees no NPU to build for. Name the chip, as in SOC_VERSION=ascend910b1."
        )
    family = get_chip_family(soc_version, "SOC_VERSION" if requested_version else "this NPU")
    return _BUILT_AS[family], family


def get_cmake_variables(soc_version: str) -> dict[str, str]:
    toolkit_directory = os.environ.get("ASCEND_HOME_PATH")
    if not toolkit_directory or not Path(toolkit_directory).is_dir():
        state = f"{toolkit_directory}, which is not a directory" if toolkit_directory else "not set"
        raise BackendError(
            "serveops needs the CANN toolkit to build its kernels, but ASCEND_HOME_PATH is "
            f"{state}. Install the toolkit and run "
            "`source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
        )
    for directory, hint in (
        (SOURCE_DIR, "Install serveops in another directory."),
        (get_cache_directory(), "Set SERVEOPS_CACHE_DIR to another directory."),
    ):
        if re.search(r"\s", str(directory)):
            raise BackendError(f"CANN cannot build under a path with spaces: {directory}. {hint}")
    return {
        "ASCEND_HOME_PATH": str(Path(toolkit_directory).absolute()),
        "SOC_VERSION": soc_version,
        "ASCEND_PYTHON_EXECUTABLE": sys.executable,
    }
