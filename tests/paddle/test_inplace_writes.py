"""An in-place write takes effect in every kind of graph, even if no op reads the tensor."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from serveops.core.op_table import OPS
from serveops.testing.cases import get_example_cases
from tests.paddle import graphs
from tests.paddle.inplace_steps import (
    FULL_GRAPH_STEPS,
    LOGITS,
    STATIC_MODE_STEPS,
    TO_STATIC_STEPS,
    penalize_entry,
    penalize_logits,
    sample_greedy_tokens,
    write_branch_operand,
    write_nested_slice_twice,
    write_reshaped_row,
    write_temporary,
    write_then_read_logits,
)
from tests.paddle.predictor import open_predictor


def trace_with_sot(step, specs, prefix, device):
    return graphs.trace_with_sot(step, strict=False)


def trace_full_graph(step, specs, prefix, device):
    return paddle.jit.to_static(step, specs, full_graph=True)


def save_and_load_graph(step, specs, prefix, device):
    paddle.jit.save(trace_full_graph(step, specs, prefix, device), str(prefix))
    layer = paddle.jit.load(str(prefix))
    layer.eval()
    return layer


def save_and_serve_graph(step, specs, prefix, device):
    paddle.jit.save(trace_full_graph(step, specs, prefix, device), str(prefix))
    predictor = open_predictor(prefix, device)
    return lambda *inputs: predictor.run(list(inputs))


MODES = pytest.mark.parametrize(
    "mode", [trace_with_sot, trace_full_graph, save_and_load_graph, save_and_serve_graph]
)
SPECS = [InputSpec([None, 4], "float32", "x"), InputSpec([1], "int64", "n")]


def record_calls(step, device):
    """Returns the results and the inputs after each of three calls."""
    records = []
    for counter in (3, 1, 2):
        inputs = device.to_tensor(LOGITS), device.to_tensor(np.array([counter]))
        records.append(
            [tensor.tolist() for tensor in paddle.utils.flatten([step(*inputs), inputs])]
        )
    return records


@MODES
@pytest.mark.parametrize("step", STATIC_MODE_STEPS + TO_STATIC_STEPS)
def test_graph_matches_eager_mode(step, mode, device, tmp_path):
    assert record_calls(mode(step, SPECS, tmp_path / "step", device), device) == record_calls(
        step, device
    )


@pytest.mark.parametrize("mode", [trace_full_graph, save_and_load_graph, save_and_serve_graph])
@pytest.mark.parametrize(
    "step", [*FULL_GRAPH_STEPS, write_branch_operand, write_nested_slice_twice]
)
def test_executor_orders_reads_after_writes_on_every_run(step, mode, device, tmp_path):
    graph = mode(step, SPECS, tmp_path / "step", device)
    expected = record_calls(step, device)
    assert all(record_calls(graph, device) == expected for _ in range(50))


def test_eager_steps_give_expected_values(device):
    tokens, _, logits, _ = record_calls(write_then_read_logits, device)[0]
    assert (tokens, logits[0]) == ([2, 1, 3], [1, -2, 2, 0])
    assert record_calls(write_reshaped_row, device)[0][2][1] == [0, 4, 1, -3]


def write_logits_in_static_cond(logits, counter):
    paddle.static.nn.cond(counter > 1, lambda: penalize_entry({"logits": [logits]}))
    return (sample_greedy_tokens(logits),)


@pytest.mark.parametrize("step", [*STATIC_MODE_STEPS, write_logits_in_static_cond])
def test_static_mode_program_matches_eager_mode(step, device, tmp_path):
    executor = paddle.static.Executor()
    with graphs.build_static_program():
        logits, counter = (paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in SPECS)
        results = list(step(logits, counter))
        paddle.static.save_inference_model(
            str(tmp_path / "step"), [logits, counter], results, executor
        )
        fetched_arrays = executor.run(
            feed={"x": LOGITS.copy(), "n": np.array([3])}, fetch_list=[*results, logits]
        )
    expected, predictor = record_calls(step, device), open_predictor(tmp_path / "step", device)
    assert [array.tolist() for array in fetched_arrays] == expected[0][:-1]
    assert record_calls(lambda *inputs: predictor.run(list(inputs)), device) == expected


def test_save_inference_model_omits_writes_to_unfed_inputs(device, tmp_path):
    with graphs.build_static_program():
        logits, other_input = paddle.static.data("x", [3, 4]), paddle.static.data("other", [3, 4])
        penalize_logits(logits), penalize_logits(other_input)
        executor = paddle.static.Executor()
        paddle.static.save_inference_model(
            str(tmp_path / "step"), [logits], [sample_greedy_tokens(logits)], executor
        )
    predictor = open_predictor(tmp_path / "step", device)
    assert predictor.get_input_names() == ["x"]
    assert predictor.run([device.to_tensor(LOGITS)])[0].tolist() == [2, 1, 3]


class Stateful(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("buffer", paddle.to_tensor(LOGITS))
        self.register_buffer("other", paddle.to_tensor(LOGITS))
        self.tensors = {"entry": self.other}

    def forward(self, logits, counter):
        read_before_write = self.buffer * 2
        penalize_logits(self.buffer)
        penalize_logits(self.tensors["entry"])
        return (
            read_before_write + logits,
            self.buffer * 2 + logits,
            self.tensors["entry"] * 2 + logits,
            counter * 2,
        )


@MODES
def test_buffer_accumulates_writes_across_calls(mode, device, tmp_path):
    layer = Stateful()
    step = mode(
        layer.forward if mode is trace_with_sot else layer, SPECS, tmp_path / "step", device
    )
    assert record_calls(step, device) == record_calls(Stateful(), device)


@MODES
@pytest.mark.parametrize(
    "case", [case for case in get_example_cases() if OPS[case.op].written], ids=str
)
def test_op_writes_all_targets_when_results_are_unused(case, mode, device, tmp_path):
    arrays = {
        name: value for name, value in case.arguments.items() if isinstance(value, np.ndarray)
    }
    constants = {name: value for name, value in case.arguments.items() if name not in arrays}
    function, names = case.function, list(arrays)

    def run_step(counter, tensors):
        function(**dict(zip(names, tensors)), **constants)  # noqa: B905
        return counter * 2

    expected = {name: array.copy() for name, array in arrays.items()}
    function(**expected, **constants)
    tensors = [device.to_tensor(array) for array in (np.array([1]), *arrays.values())]
    specs = [
        InputSpec(value.shape, value.dtype, f"x{index}") for index, value in enumerate(tensors)
    ]
    run_graph = mode(run_step, [specs[0], specs[1:]], tmp_path / "step", device)
    if mode in (save_and_load_graph, save_and_serve_graph):
        run_graph(*tensors)
    else:
        run_graph(tensors[0], tensors[1:])
    assert [value.tolist() for value in tensors[1:]] == [
        value.tolist() for value in expected.values()
    ]
    assert any((expected[name] != arrays[name]).any() for name in OPS[case.op].written)


@MODES
def test_graph_rejects_strided_input_after_contiguous_call(mode, device, tmp_path):
    step = mode(write_then_read_logits, SPECS, tmp_path / "step", device)
    counter = device.to_tensor(np.array([1]))
    step(device.to_tensor(LOGITS), counter)
    with pytest.raises(ValueError, match=r"apply_penalties_: logits must be contiguous.*\[8, 1\]"):
        step(paddle.ones([3, 8])[:, :4], counter)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda x: x.T, "got a view made by transpose"),
        (lambda x: x.unbind()[0].unsqueeze(0), "got a view made by unbind"),
        (lambda x: x.split(2, axis=1)[0], "element of a list result"),
        (lambda x: (x[:2], x[1:])[1], "with an earlier view"),
        (lambda x: x[:, 2:], "got a strided slice"),
        (lambda x: x[:, :2].contiguous(), "got a strided slice"),
        (lambda x: x[::2], "got a strided slice"),
        (lambda x: x[:, -1].reshape([3, 1]), "got a strided slice"),
    ],
)
def test_graph_rejects_view_that_cannot_be_written_back(view, message):
    with (
        graphs.build_static_program(),
        pytest.raises(ValueError, match=f"apply_penalties_: logits .*{message}"),
    ):
        penalize_logits(view(paddle.static.data("x", [3, 4])))


def write_slice_from_branch(logits, counter):
    penalize_logits(logits[:1] if counter > 1 else logits[2:], 1)
    return (counter * 2,)


def write_slice_carried_by_loop(logits, counter):
    view = logits[:1]
    for _ in range(counter[0]):
        view = penalize_logits(view, 1)
    return (view,)


@pytest.mark.parametrize("step", [write_slice_from_branch, write_slice_carried_by_loop])
def test_full_graph_rejects_forwarded_view(step, device):
    with pytest.raises(ValueError, match="logits may be a view"):
        record_calls(trace_full_graph(step, SPECS, None, device), device)


def write_then_double_logits(logits, counter):
    penalize_logits(logits)
    return counter * 2, logits * 2


def write_in_branch_then_double_logits(logits, counter):
    temporary = logits * 2
    if counter > 0:
        penalize_logits(temporary)
    return counter * 2, temporary * 2


@pytest.mark.parametrize("mode", [trace_with_sot, trace_full_graph])
@pytest.mark.parametrize(
    "step", [write_temporary, write_then_double_logits, write_in_branch_then_double_logits]
)
def test_backward_raises_when_write_result_is_unused(step, mode, device):
    logits = paddle.to_tensor(LOGITS, stop_gradient=False) * 1
    loss = mode(step, None, None, device)(logits, device.to_tensor(np.array([1])))[1].sum()
    with pytest.raises(NotImplementedError, match="apply_penalties_ is for inference"):
        loss.backward()
