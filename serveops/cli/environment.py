"""The platform and package versions, for bug reports and benchmark records."""

import platform
import sys
from importlib import metadata

import serveops

_PACKAGES = (
    "numpy",
    "torch",
    "torch-npu",
    "paddlepaddle",
    "paddlepaddle-gpu",
    "transformers",
    "vllm",
    "vllm-ascend",
    "sglang",
    "triton-ascend",
    "flashinfer-python",
)


def get_versions() -> dict[str, str]:
    # torch-npu sets this attribute when it is imported.
    cann = getattr(sys.modules.get("torch.version"), "cann", None)
    return {
        "serveops": serveops.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        **{
            name: distribution.version
            for name in _PACKAGES
            for distribution in metadata.distributions(name=name)
        },
        **({"cann": cann} if cann else {}),
    }


def format_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in versions.items())
