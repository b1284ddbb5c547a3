"""Every op in plain NumPy: the executable specification, and the backend for NumPy arrays.

Each entry of the op table is a function of that name and signature in a module here. They share no
code with the kernels.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from serveops.core.op_table import SIGNATURES

FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: function
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for name, function in vars(importlib.import_module(module.name)).items()
    if name in SIGNATURES
}
