"""Reads the counters and sets the state of the simulator that this process runs on."""

import ctypes
from contextlib import contextmanager


class Counters(ctypes.Structure):
    """ModelCounters of model/machine.h."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "launch_count",
            "max_core_scalar_accesses",
            "scalar_accesses",
            "vector_instructions",
            "vector_repeats",
            "documented_cycles",
            "profiled_cycles",
            "copy_count",
            "bytes_copied_in",
            "bytes_written",
            "max_block_count",
            "block_count",
            "writing_core_count",
            "stream",
        )
    )


def take_counters():
    counters = Counters()
    ctypes.CDLL("libascendc_model.so").model_take_counters(ctypes.byref(counters))
    return counters


def get_allocation_count():
    """Returns the number of device allocations that the runtime has made."""
    return ctypes.CDLL("libascendcl.so").simulator_get_allocation_count()


@contextmanager
def simulate_capture():
    """Fails the runtime calls that a graph capture forbids."""
    runtime = ctypes.CDLL("libascendcl.so")
    runtime.simulator_set_capturing(True)
    try:
        yield
    finally:
        runtime.simulator_set_capturing(False)
