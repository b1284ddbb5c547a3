"""The only exception type that serveops defines."""


class BackendError(RuntimeError):
    """A backend could not be built or loaded. The message gives the cause and how to fix it."""
