"""The backends for torch's tensors. Importing this package does not import torch."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports a backend on first access, after which it is an ordinary module attribute."""
    if name not in ("cpu", "cuda", "npu"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
