"""Distinguishes the graph captures of torch.compile from those of a user."""

import importlib.resources
import sys
import traceback
from collections.abc import Callable

from serveops.core.errors import BackendError


def make_capture_predicate(module_name: str) -> Callable[[], bool]:
    """Returns a function that tests whether the module `module_name` is on the call stack.

    torch.compile captures all of a device's graphs from one private module, and has no public
    flag for it. Raises `BackendError` if that module does not exist.
    """
    # Importing the module, or even its parent package, would import the whole compiler.
    package, *path = module_name.split(".")
    if not importlib.resources.files(package).joinpath("/".join(path) + ".py").is_file():
        raise BackendError(
            f"{package} {sys.modules[package].__version__} has no module {module_name}, which "
            "serveops needs to recognise the graph captures of torch.compile. Upgrade serveops, "
            f"or install an earlier {package}."
        )

    def is_module_on_stack() -> bool:
        frames = traceback.walk_stack(sys._getframe())
        return any(frame.f_globals.get("__name__") == module_name for frame, _ in frames)

    return is_module_on_stack
