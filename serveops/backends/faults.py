"""Collects the fault records in which device kernels report invalid input values."""

import atexit
import os
import warnings
from collections.abc import Callable
from types import ModuleType

# Takes `wait`. Clears a backend's fault record, and returns its message if it held a fault.
type FaultReader = Callable[[bool], str | None]

_readers: list[FaultReader] = []
# A forked child has neither its parent's device nor the memory that holds the records.
os.register_at_fork(after_in_child=_readers.clear)


def check(wait: bool = True) -> None:
    """Raises `ValueError` if a device kernel has found an invalid input value since the last check.

    Such a kernel writes the op's fallback output and a fault record, which this function clears.
    With `wait=True` it first synchronises the devices that have run an op. With `wait=False` it
    reports only finished work and, on CUDA, never synchronises. NumPy and CPU calls raise at once.
    """
    messages = [message for read_fault in _readers if (message := read_fault(wait))]
    if messages:
        raise ValueError("\n".join(messages))


def register_reader(read_fault: FaultReader) -> None:
    _readers.append(read_fault)
    # Exit handlers run in reverse order, so this one runs before the framework closes its device.
    atexit.register(_warn_of_unread_faults)


def register_cuda_reader(extension: ModuleType, synchronize: Callable[[int], object]) -> None:
    """Registers a fault reader for `extension`, which has the functions of fault_methods.h."""

    def read_fault(wait: bool) -> str:
        if wait:
            for device in list_used_devices(extension):
                synchronize(device)
        return extension.take_fault_message()

    register_reader(read_fault)


def list_used_devices(extension: ModuleType) -> list[int]:
    device_mask = extension.get_used_devices()
    return [device for device in range(device_mask.bit_length()) if device_mask >> device & 1]


def _warn_of_unread_faults() -> None:
    try:
        # Synchronising could hang the exit, on a collective that another rank has abandoned.
        check(wait=False)
    except ValueError as error:
        message = f"serveops found an invalid input value that was never checked: {error}"
        warnings.warn(message, stacklevel=1)
    _readers.clear()
