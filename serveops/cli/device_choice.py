"""The --device option of the commands that run on any framework."""

import argparse

from serveops.builder import installed
from serveops.core.errors import BackendError
from serveops.testing import devices


def add_device_argument(parser: argparse.ArgumentParser, default_description: str) -> None:
    parser.add_argument(
        "--device",
        help=f"numpy, torch:cpu, torch:cuda:1, torch:npu, paddle:gpu, ...; {default_description}",
    )


def select_devices(options: argparse.Namespace) -> list[devices.Device]:
    """Returns the --device, or else each framework's best device and CPU, accelerators first."""
    if options.device:
        return [_create_device(options.device)]
    frameworks = installed.list_frameworks()
    best_device_names = [
        f"{name}:{installed.import_specifications(name).get_best_device()}" for name in frameworks
    ]
    names = [name for name in best_device_names if not name.endswith(":cpu")]
    return [
        _create_device(name) for name in (*names, *(f"{name}:cpu" for name in frameworks), "numpy")
    ]


def _create_device(name: str) -> devices.Device:
    if name == "numpy":
        return devices.Device()
    framework, _, device_name = name.partition(":")
    if framework not in installed.FRAMEWORKS:
        framework, device_name = "torch", name
    best_kind = installed.import_specifications(framework).get_best_device()
    available_devices = " or ".join(
        dict.fromkeys(f"{framework}:{kind}" for kind in (best_kind, "cpu"))
    )
    try:
        device = getattr(devices, f"{framework.capitalize()}Device")(device_name or best_kind)
        if device.kind not in ("cpu", best_kind):
            raise ValueError(f"serveops has no kernels for the {device.kind} device")
    except Exception as error:  # Frameworks raise several exception types for a missing device.
        raise BackendError(
            f"cannot use the device {name}: {installed.summarize_error(error)}. "
            f"Use --device {available_devices}."
        ) from error
    return device
