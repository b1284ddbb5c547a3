"""Paddle's private functions are replaced only once a graph writes in place."""

import paddle
import pytest
from paddle.static import InputSpec

from serveops.backends.paddle.static_graph import activation
from tests.paddle.inplace_steps import write_each_row
from tests.support.processes import run_interpreter

PREAMBLE = """
import sys
import paddle, pytest
from paddle.jit import load
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.static import pir_io

def get_private_functions():
    return pir_io.pir_prune_with_input, PartialProgramLayer.__init__

ORIGINALS = get_private_functions()
"""
IMPORTS = """
import paddle_ops, serveops
from tests.paddle import graphs
from tests.paddle.inplace_steps import LOGITS, penalize_logits, sample_greedy_tokens, write_each_row

x, n = paddle.to_tensor(LOGITS), paddle.to_tensor([1])
"""


def run_program(directory, code, setup=""):
    (directory / "program.py").write_text(PREAMBLE + setup + IMPORTS + code)
    run_interpreter(directory / "program.py", directory / "step")


@pytest.fixture(scope="module")
def saved_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    specs = [InputSpec([3, 4], "float32", "x"), InputSpec([1], "int64", "n")]
    static_function = paddle.jit.to_static(write_each_row, specs, full_graph=True)
    paddle.jit.save(static_function, str(directory / "step"))
    return directory


def test_passes_are_installed_by_first_writing_graph_only(tmp_path):
    code = """
penalize_logits(x)
specs = [paddle.static.InputSpec([3, 4])]
def sample_tokens(x):
    return sample_greedy_tokens(x)
paddle.jit.save(paddle.jit.to_static(sample_tokens, specs, full_graph=True), sys.argv[1])
assert load(sys.argv[1])(x).tolist() == [2, 1, 3]
assert get_private_functions() == ORIGINALS
paddle.jit.to_static(write_each_row, full_graph=True)(x, n)
assert not set(get_private_functions()) & set(ORIGINALS)
"""
    run_program(tmp_path, code)


def run_control_flow(x, counter):
    rows, prefix_view = [], x[:1]
    for _ in range(counter[0]):
        rows.append(prefix_view * 2)
        prefix_view = prefix_view.reshape([1, 4]) if counter > 1 else x[1:2]
    return paddle.concat(rows), prefix_view, None, x[:0], *x.unbind()


@pytest.mark.parametrize("full_graph", [False, True])
def test_output_tracking_succeeds_for_training_graph_with_control_flow(full_graph):
    x = paddle.ones([3, 4])
    x.stop_gradient = False
    results = paddle.jit.to_static(run_control_flow, full_graph=full_graph)(
        x, paddle.to_tensor([2])
    )
    assert results[0].tolist() == [[2] * 4] * 2
    assert activation.failures == {}


def test_jit_load_then_jit_save_keeps_unread_write(saved_directory):
    code = """
layer = load(sys.argv[1])
with pytest.raises(ValueError, match="logits must be contiguous"):
    layer(paddle.ones([3, 8])[:, :4], n)
paddle.jit.save(layer, sys.argv[1] + "_again", input_spec=[x, n])
load(sys.argv[1] + "_again")(x, n)
assert x[:, 1].tolist() == [-2, 4, 2]
"""
    run_program(saved_directory, code)


def test_load_inference_model_installs_passes(saved_directory):
    code = """
with graphs.build_static_program():
    paddle.static.load_inference_model(sys.argv[1], paddle.static.Executor())
assert not set(get_private_functions()) & set(ORIGINALS)
"""
    run_program(saved_directory, code)


@pytest.mark.parametrize(
    "name",
    [
        "pir_io.pir_prune_with_input",
        "paddle.base.framework.stride_ops",
        "PartialProgramLayer.call_run_impl_with_hook",
    ],
)
def test_missing_private_name_fails_only_writing_graphs(name, saved_directory):
    code = f"""
assert penalize_logits(x)[0, 1] == -2
for run in (
    lambda: paddle.jit.to_static(write_each_row, full_graph=True)(x, n),
    lambda: graphs.trace_with_sot(write_each_row, strict=False)(x, n),
    lambda: load(sys.argv[1]),
):
    with pytest.raises(serveops.BackendError, match="{name.rpartition(".")[2]}"):
        run()
assert penalize_logits(x)[0, 1] == -7
"""
    run_program(saved_directory, code, setup=f"del {name}\n")
