"""A stub of the native kernels of SGLang, whose wheel is for CUDA. Each name raises if called.

The torch fallbacks of SGLang run a whole engine without them.
"""


def __getattr__(name):
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def raise_missing_kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is a stub")

    return raise_missing_kernel
