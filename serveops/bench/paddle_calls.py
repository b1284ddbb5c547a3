"""The cost of an eager Paddle call, and that of another library's empty custom op."""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from serveops.bench.timing import Call, time_loop
from serveops.builder import paddle_libraries, tools
from serveops.core.op_table import OPS
from serveops.testing.cases import get_example_cases
from serveops.testing.devices import PaddleDevice

_ROUND_COUNT, _CALLS_PER_ROUND = 500, 20


def measure_ops(device: PaddleDevice, ops: list[str]) -> list[dict[str, Any]]:
    """Times each op's example case. The process must not have loaded serveops' kernels yet."""

    def measure_min_us(calls: dict[Any, Call]) -> dict[Any, float]:
        """Returns each call's minimum microseconds over many short interleaved rounds.

        The minimum is robust to other load on the machine.
        """
        min_seconds = dict.fromkeys(calls, float("inf"))
        for key, call in [*calls.items()] * _ROUND_COUNT:
            min_seconds[key] = min(
                min_seconds[key], time_loop(call, _CALLS_PER_ROUND, device.synchronize)
            )
        return {key: round(seconds * 1e6, 2) for key, seconds in min_seconds.items()}

    output_counts = {op: len(OPS[op].results) or 1 for op in ops}
    _register_empty_ops(set(output_counts.values()))
    like = device.to_tensor(np.zeros(1, np.int32))
    empty_ops: dict[Any, Call] = {
        output_count: partial(paddle._C_ops._run_custom_op, f"empty_op_{output_count}", like)
        for output_count in output_counts.values()
    }
    before_loading_us = measure_min_us(empty_ops)
    calls: dict[Any, Call] = {}
    for case in (case for case in get_example_cases() if case.op in ops):
        arguments = {
            name: device.to_tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in case.arguments.items()
        }
        calls[case.op] = partial(case.function, **arguments)
        calls[case.op]()  # Loads the kernels.
    # Timed separately, as before loading: after other ops, the first empty op has a cold cache.
    op_us, after_loading_us = measure_min_us(calls), measure_min_us(empty_ops)
    return [
        {
            "op": op,
            "outputs": output_count,
            "eager_us": op_us[op],
            "empty_op_us": before_loading_us[output_count],
            "empty_op_after_loading_us": after_loading_us[output_count],
        }
        for op, output_count in output_counts.items()
    ]


def _register_empty_ops(output_counts: set[int]) -> None:
    variables = paddle_libraries.get_cmake_variables()
    with tempfile.TemporaryDirectory() as directory:
        library = f"{directory}/empty_op.so"
        command = [
            *tools.find_compiler().split(";"),
            *("-std=c++20", "-O2", "-shared", "-fPIC", "-DPADDLE_NO_PYTHON", "-o", library),
            *(f"-isystem{path}" for path in variables["SERVEOPS_INCLUDE_DIRS"].split(";")),
            str(Path(__file__).with_name("empty_op.cpp")),
            *variables["SERVEOPS_LINK_LIBRARIES"].split(";"),
        ]
        subprocess.run(command, check=True)
        for output_count in output_counts:
            ctypes.CDLL(library).register_empty_op(output_count)
        load_op_meta_info_and_register_op(library)
