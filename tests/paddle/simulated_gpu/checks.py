"""Tests of the binding's device branch, which test_simulated_gpu.py runs with the plugin."""

import ctypes
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import serveops
from serveops.builder import cmake, paddle_libraries
from serveops.fastdeploy import get_padding_offset_v2
from serveops.testing.cases import get_all_cases, get_example_cases, get_valid_cases
from serveops.testing.devices import PaddleDevice
from serveops.testing.layouts import get_layouts
from serveops.testing.verify import verify_case
from tests.paddle import graphs
from tests.paddle.simulated_gpu.library import describe_simulated_library

with mock.patch.object(
    paddle_libraries, "get_libraries", return_value=[describe_simulated_library()]
):
    serveops.load(paddle.to_tensor(0, place="cpu"))
BINDING = ctypes.CDLL(cmake.ensure_library(describe_simulated_library()))
BINDING.get_last_stream.restype = ctypes.c_void_p
PLUGIN = ctypes.CDLL(Path(os.environ["CUSTOM_DEVICE_ROOT"], "libplugin.so"))
# The other layouts are views, which Paddle can make only with kernels that the plugin lacks.
LAYOUT_NAMES = ("canonical", "lists", "host_tensors")


@pytest.fixture
def device():
    paddle.set_device("npu:0")
    return PaddleDevice("npu:0")


def bind_case(case, device):
    seconds = case.arguments.get("second_per_grid_ts")
    if isinstance(seconds, np.ndarray):  # The plugin has no kernel to cast `seconds`.
        case = replace(
            case, arguments={**case.arguments, "second_per_grid_ts": np.float32(seconds)}
        )
    arguments = {
        name: device.to_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in case.arguments.items()
    }
    return lambda: case.function(**arguments)


def select_small_cases(cases):
    return [case for case in cases if case.element_count < 5000]


@pytest.mark.parametrize("case", select_small_cases(get_valid_cases()), ids=str)
def test_op_returns_results_on_input_device(case, device):
    for layout in get_layouts(case):
        if layout.name in LAYOUT_NAMES:
            verify_case(case, device, layout)


@pytest.mark.parametrize("case", select_small_cases(get_valid_cases()), ids=str)
def test_op_copies_to_host_only_for_data_dependent_size(case, device):
    run_case = bind_case(case, device)
    initial_copy_count, initial_wait_count = PLUGIN.get_host_copy_count(), PLUGIN.get_wait_count()
    run_case()
    has_lengths = np.size(case.arguments.get("seq_lens", 1)) > 0
    assert PLUGIN.get_host_copy_count() - initial_copy_count == (case.reads_device and has_lengths)
    assert case.reads_device or PLUGIN.get_wait_count() == initial_wait_count


def test_op_copies_nothing_to_host_for_host_arguments(device):
    ids = device.to_tensor(np.array([[5, 6], [7, 0]]))
    initial_copy_count = PLUGIN.get_host_copy_count()
    serveops.remove_padding(ids, [2, 1])
    token_count = device.to_host_tensor(np.array([3]))
    serveops.get_padding_offset_system(ids, [0, 1], [0, 1], token_count, [2, 1], [2, 1], [0, 1])
    assert PLUGIN.get_host_copy_count() == initial_copy_count


@pytest.mark.parametrize("case", get_example_cases(), ids=str)
def test_op_uses_stream_of_stream_guard(case, device):
    run_case, side_stream = bind_case(case, device), paddle.device.Stream("npu:0")
    default_stream = paddle.device.current_stream("npu:0").stream_base.raw_stream
    with paddle.device.stream_guard(side_stream):
        run_case()
    assert BINDING.get_last_stream() == side_stream.stream_base.raw_stream != default_stream
    run_case()
    assert BINDING.get_last_stream() == default_stream


@pytest.mark.parametrize("case", get_example_cases(), ids=str)
def test_op_runs_on_input_device_when_another_is_current(case, device):
    verify_case(case, PaddleDevice("npu:1"))
    assert BINDING.get_last_device() == 1


@pytest.mark.parametrize(
    "mode", [graphs.call_with_sot, graphs.call_full_graph], ids=["sot", "full_graph"]
)
@pytest.mark.parametrize("case", get_example_cases(), ids=str)
def test_graph_matches_reference_on_device(case, device, mode):
    def call_and_copy_token_count(function, arguments):
        """Calls `function`, and copies its last result, the token count, to the device.

        That result is a slice, and the simulated device has no slice kernel.
        """
        *results, token_count = mode(function, arguments)
        return (*results, device.to_tensor(token_count.numpy()))

    verify_case(
        case, device, mode=call_and_copy_token_count if case.op == "speculate_pre_process" else mode
    )


@pytest.mark.parametrize("full_graph", [False, True])
def test_graph_copies_nothing_to_host_for_size_from_shape(device, full_graph):
    def run_step(x, seed):
        packed = serveops.remove_padding(x, [2, 1], capacity=x.shape[1] + 1)
        v2_offsets = get_padding_offset_v2(x, [], x.shape[1], [])
        return packed.values, v2_offsets.x_remove_padding, serveops.shuffle_rows(x, seed).indices

    static_function = graphs.trace_with_sot(run_step)
    if full_graph:
        static_function = paddle.jit.to_static(
            run_step, [InputSpec([2, None], "int64")], full_graph=True
        )
    for column_count in range(3, 8):
        x = device.to_tensor(np.arange(2 * column_count).reshape(2, -1))
        initial_copy_count = PLUGIN.get_host_copy_count()
        results = static_function(x, column_count)
        assert PLUGIN.get_host_copy_count() == initial_copy_count
        for actual, expected in zip(results, run_step(x, column_count), strict=True):
            assert device.to_numpy(actual).tolist() == expected.tolist()


@pytest.mark.parametrize(("first_device", "second_device"), [("npu:0", "npu:1"), ("cpu", "npu:0")])
def test_batch_gather_rejects_tensors_on_two_devices(first_device, second_device):
    x, indices = (
        PaddleDevice(name).to_tensor(np.array([0])) for name in (first_device, second_device)
    )
    with pytest.raises(
        ValueError, match=rf"indices must be on Place\({first_device}\), got .*{second_device}"
    ):
        serveops.batch_gather(x, indices)


@pytest.mark.parametrize(
    "case", [case for case in select_small_cases(get_all_cases()) if case.fault], ids=str
)
def test_op_records_invalid_value_or_raises_in_strict_mode(case, device, monkeypatch, capfd):
    bind_case(case, device)()
    assert case.fault in capfd.readouterr().err
    with pytest.raises(ValueError, match=case.op) as recorded_error:
        serveops.check()
    monkeypatch.setenv("SERVEOPS_STRICT", "1")
    with pytest.raises(ValueError, match=case.op) as raised_error:
        bind_case(case, device)()
    assert case.fault in str(recorded_error.value)
    assert case.fault in str(raised_error.value)


@pytest.fixture
def capturing():
    BINDING.set_capturing(True)
    yield
    BINDING.set_capturing(False)


@pytest.mark.usefixtures("capturing")
def test_sample_rejects_host_values_during_capture(device):
    logits, steps = device.to_tensor(np.float32([[1, 3, 2]])), np.array([0])
    for host_steps in ([0], steps, device.to_host_tensor(steps)):
        with pytest.raises(ValueError, match="sample: steps must be a device tensor while a CUDA"):
            serveops.sample(logits, 1, host_steps)
    with pytest.raises(ValueError, match=r"sample: .*captur"):
        serveops.sample(logits, 1, 0)
    assert serveops.sample(logits, 1, device.to_tensor(steps), top_k=1).tolist() == [1]
    assert serveops.sample(logits, 1, 0, temperature=0.0).tolist() == [1]


def test_graph_rejects_written_input_on_another_device(device):
    def run_step(out, ids):
        serveops.get_position_ids(out, ids, None)
        return ids

    out, ids = np.zeros((20, 3), np.int64), device.to_tensor(np.ones(20, np.int64))
    with pytest.raises(ValueError, match=r"get_position_ids: out must be on Place\(npu:0\)"):
        paddle.jit.to_static(run_step, full_graph=True)(device.to_host_tensor(out), ids)
