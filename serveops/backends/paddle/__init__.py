"""The backend for Paddle tensors. Importing this package does not import Paddle."""

import importlib.machinery
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Imports `backend` on first access, after which it is an ordinary attribute."""
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from serveops.backends.paddle.static_graph.activation import import_without_sot

    return import_without_sot(f"{__name__}.{name}")


# A graph can return a copy of a view before the process's first serveops call.
if importlib.machinery.PathFinder.find_spec("paddle"):
    import wrapt

    wrapt.register_post_import_hook(f"{__name__}.static_graph.view_copies:start_tracking", "paddle")
