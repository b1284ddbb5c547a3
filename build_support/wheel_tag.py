"""A hatchling hook: a wheel that carries built libraries is tagged for their ABI and platform."""

import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PlatformTag(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not any(Path(self.root, "serveops", "_prebuilt").glob("*.so")):
            return
        build_data["pure_python"] = False
        # The same condition as for LIMITED_API in serveops/builder/library.py.
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            build_data["infer_tag"] = True
        else:
            build_data["tag"] = f"cp312-abi3-{sysconfig.get_platform().replace('-', '_')}"
