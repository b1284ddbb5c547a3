"""Arguments that vary between calls of one graph, and shape and dtype inference."""

import numpy as np
import paddle
import pytest
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
from paddle.static import InputSpec

import serveops
from serveops import fastdeploy
from serveops.testing.cases import get_example_cases
from serveops.testing.layouts import LAYOUTS
from serveops.testing.verify import verify_case
from tests.paddle import graphs
from tests.support.processes import run_interpreter

GRAPH_MODES = pytest.mark.parametrize(
    "mode", [graphs.call_with_sot, graphs.call_full_graph], ids=["sot", "full"]
)


def to_lists(results):
    return [result.tolist() for result in results]


def test_sot_translates_twice_for_changing_sizes(device):
    def run_step(ids, logits, dynamic_size):
        return (
            serveops.remove_padding(ids, [2, 1], capacity=dynamic_size).values,
            serveops.restore_padding(ids, [0, 2], dynamic_size),
            fastdeploy.get_padding_offset(ids, [2, 1], None, None, dynamic_size).x_remove_padding,
            fastdeploy.get_padding_offset_v2(ids, [0, 1], dynamic_size, [2, 1]).x_remove_padding,
            serveops.get_padding_offset_system(
                ids, [0, 1], [0, 1], dynamic_size, [2, 1], [2, 1], [0, 1]
            )[0],
            *serveops.get_masked_input_and_mask(ids, dynamic_size, dynamic_size + 3, 0, 0, 0),
            serveops.vocab_parallel_embedding(
                ids, logits, serveops.VocabShard(dynamic_size, dynamic_size + 2)
            ),
            serveops.geometric_decay_logits(2, dynamic_size, dynamic_size - 1, 1.5, like=ids),
            serveops.populate_indices(dynamic_size, dynamic_size, like=ids),
            serveops.shuffle_rows(logits, 2**62 + dynamic_size).indices,
            serveops.sample(logits, dynamic_size, dynamic_size, top_k=dynamic_size),
            serveops.top_logprobs(logits, [0, 1], dynamic_size).top_ids,
        )

    ids = device.to_tensor(np.array([[5, 6], [7, 0]]))
    logits = device.to_tensor(np.linspace(0, 1, 80, dtype=np.float32).reshape(2, 40))
    static_function = graphs.trace_with_sot(run_step)
    for dynamic_size in range(3, 31):
        assert to_lists(static_function(ids, logits, dynamic_size)) == to_lists(
            run_step(ids, logits, dynamic_size)
        )
    assert OpcodeExecutorCache().translate_count == 2


def test_sot_retranslates_when_required_constant_changes(device):
    def run_step(ids, constant, config):
        positions = serveops.mrope_positions(ids, config, image_grid_thw=[[1, 2, 4]]).positions
        return serveops.restore_padding(ids, [0, constant], 4, fill=constant), positions

    static_function = graphs.trace_with_sot(run_step)
    for constant in (2, 3, 2, 3):
        arguments = (
            device.to_tensor(np.array([constant, constant, 9])),
            constant,
            serveops.MRopeConfig(image_token_id=constant),
        )
        assert to_lists(static_function(*arguments)) == to_lists(run_step(*arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, n: serveops.restore_padding(x, [0, 1], 2, fill=n), "fill must be a number"),
        (lambda x, n: serveops.restore_padding(x, [0, n], 2), "a list of graph values"),
        (lambda x, n: serveops.restore_padding(x, [0, 1], n * 0.5), "max_len must be an int"),
        (lambda x, n: serveops.restore_padding(x, [0, 1], x), "max_len must be an int"),
        (lambda x, n: serveops.geometric_decay_logits(1, 1, 1, n, like=x), "large_value must"),
        (lambda x, n: serveops.mrope_positions(x, serveops.MRopeConfig(n)), "must be a constant"),
        (lambda x, n: serveops.batch_gather(paddle.tensor.create_array("int64"), x), "dense"),
    ],
)
def test_op_rejects_graph_value_for_constant_parameter(call, message):
    with graphs.build_static_program():
        x = paddle.static.data("x", [3], "int64")
        graph_scalar = paddle.static.data("n", [], "int64")
        with pytest.raises(TypeError, match=message):
            call(x, graph_scalar)


def test_op_rejects_eager_tensor_in_static_mode():
    indices = paddle.to_tensor([0])
    with (
        graphs.build_static_program(),
        pytest.raises(TypeError, match="indices must be a value of the static graph"),
    ):
        serveops.batch_gather(paddle.static.data("x", [3]), indices)


@pytest.mark.parametrize("case", get_example_cases(), ids=str)
def test_inference_matches_result_shapes_and_dtypes(case):
    arrays = {
        name: argument
        for name, argument in case.arguments.items()
        if isinstance(argument, np.ndarray)
    }
    expected = case.function(
        **{
            **case.arguments,
            **{argument_name: argument.copy() for argument_name, argument in arrays.items()},
        }
    )
    with graphs.build_static_program():
        values = {
            name: paddle.static.data(name, argument.shape, argument.dtype)
            for name, argument in arrays.items()
        }
        inferred_results = case.function(**{**case.arguments, **values})
        for value, array in zip(
            *map(paddle.utils.flatten, (inferred_results, expected)), strict=True
        ):
            assert (tuple(value.shape), value.dtype.name.lower()) == (array.shape, array.dtype.name)


def test_inference_propagates_known_and_unknown_sizes():
    with graphs.build_static_program():
        x = paddle.static.data("x", [None, None, 8])
        packed = serveops.remove_padding(x, paddle.static.data("lengths", [None], "int32"))
        assert [list(result.shape) for result in packed] == [[-1, 8], [-1], [-1], [-1]]
        assert list(serveops.restore_padding(*packed[:2], 5).shape) == [-1, 5, 8]


def test_op_rejects_invalid_rank_or_dtype_while_tracing():
    with graphs.build_static_program():
        x = paddle.static.data("x", [None, None])
        with pytest.raises(TypeError, match="indices must be int32 or int64, got float32"):
            serveops.batch_gather(x, x)
        with pytest.raises(ValueError, match=r"x must have shape \[R, M, ...\]"):
            serveops.remove_padding(x[0], [1])
        with pytest.raises(ValueError, match="at most 9 dimensions, got 10"):
            serveops.restore_padding(paddle.ones([1] * 9), [0, 1], 1)
        assert list(serveops.batch_gather(x, [0]).shape) == [1, -1]


@GRAPH_MODES
@pytest.mark.parametrize(
    "layout", [layout for layout in LAYOUTS if layout.name in ("strided", "lists")], ids=str
)
@pytest.mark.parametrize("case", get_example_cases(), ids=str)
def test_graph_accepts_strided_inputs_and_lists(case, layout, device, mode):
    verify_case(case, device, layout, mode)


@GRAPH_MODES
def test_graph_preserves_int64_constants(device, mode):
    arguments = {
        "logits": device.to_tensor(np.zeros((3, 5000), np.float32)),
        "seeds": [2**63 - 1, 2**53 + 1, 2**64 - 1],
        "steps": [-(2**63), -(2**53) - 1, 0],
    }
    assert mode(serveops.sample, arguments).tolist() == serveops.sample(**arguments).tolist()


def test_full_graph_accepts_size_as_tensor(device):
    def run_step(like, size):
        return serveops.populate_indices(1, size, like=like)

    inputs = [InputSpec([0]), InputSpec([1], "int32")]
    static_function = paddle.jit.to_static(run_step, inputs, full_graph=True)
    for size in (0, 3):
        assert static_function(paddle.empty([0]), device.to_tensor(np.int32([size]))).tolist() == [
            [*range(size)]
        ]
    with pytest.raises(ValueError, match="-4"):
        static_function(paddle.empty([0]), device.to_tensor(np.int32([-4])))


FIRST_CALL = """
import sys
import serveops
assert "paddle" not in sys.modules
import paddle
from tests.paddle import graphs

def run_step(x):
    return serveops.batch_gather(x, [[1], [0]])

def run_with_graph_break(x):
    print(x.numpy().size)
    return run_step(x)

def trace_full_graph(function):
    return paddle.jit.to_static(function, full_graph=True)

def trace_default(function):
    return paddle.jit.to_static(function, full_graph=False)

print({}(paddle.to_tensor([[1, 2], [3, 4]])).tolist(), "torch" in sys.modules)
"""


@pytest.mark.parametrize(
    "static_function",
    [
        "graphs.trace_with_sot(run_step)",
        "trace_full_graph(run_step)",
        "trace_default(run_with_graph_break)",
    ],
)
def test_to_static_loads_backend_on_first_call(static_function, tmp_path):
    (tmp_path / "first.py").write_text(FIRST_CALL.format(static_function))
    assert run_interpreter(tmp_path / "first.py").endswith("[[2], [3]] False\n")


def test_trace_with_sot_raises_on_graph_break_when_strict():
    def run_step(x):
        return x + x.numpy().size

    with pytest.raises(Exception, match="should not break graph"):
        graphs.trace_with_sot(run_step)(paddle.ones([1]))
