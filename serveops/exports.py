"""The public function of each op in the table."""

from collections.abc import Callable
from typing import Any

import serveops
from serveops import fastdeploy
from serveops.core.op_table import OPS

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(serveops, name, None) or getattr(fastdeploy, name) for name in OPS
}
