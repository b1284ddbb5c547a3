"""Imports a built library as an extension module."""

import importlib.util
from types import ModuleType


def import_extension(name: str, path: str) -> ModuleType:
    """Calls `PyInit_<name>` of the library at `path`. Raises `OSError` if it does not load."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise OSError(str(error)) from error
    return module
