"""Finds the installed frameworks, for the commands. Dispatch does not use this module."""

import importlib
import importlib.util
from types import ModuleType

from serveops.core.errors import BackendError

# Each framework's import name and distribution name.
FRAMEWORKS = {"torch": "torch", "paddle": "paddlepaddle"}


def list_frameworks() -> list[str]:
    # A plain directory of that name is found too, but has no origin.
    return [name for name in FRAMEWORKS if (spec := importlib.util.find_spec(name)) and spec.origin]


def summarize_error(error: Exception) -> str:
    """Returns the first sentence of `error`, since a framework's messages have many lines."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")


def import_specifications(framework: str) -> ModuleType:
    """Imports `framework`, and returns the module with its `get_libraries(device)`."""
    if framework not in list_frameworks():
        raise BackendError(
            f"{framework} is not installed. Run `pip install {FRAMEWORKS[framework]}`."
        )
    try:
        return importlib.import_module(f"serveops.builder.{framework}_libraries")
    except (ImportError, OSError, RuntimeError) as error:
        raise BackendError(
            f"{framework} does not import: {summarize_error(error)}. "
            f"Run `pip install --force-reinstall {FRAMEWORKS[framework]}`."
        ) from error
