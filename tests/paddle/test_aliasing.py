"""Under `to_static`, a write to aliased memory gives eager mode's result or raises."""

import numpy as np
import paddle
import pytest
from paddle.jit.sot import psdb
from paddle.static import InputSpec

from serveops.core.op_table import OPS
from serveops.testing.cases import get_example_cases
from tests.paddle import graphs
from tests.paddle.inplace_steps import LOGITS, penalize_logits, sample_greedy_tokens
from tests.support.processes import run_interpreter

COPY_ERROR = "has returned a copy in place of the view"
OVERLAP_ERROR = "must not share memory with another input"
WRITTEN_PARAMETERS = [(case, name) for case in get_example_cases() for name in OPS[case.op].written]
each_written_parameter = pytest.mark.parametrize(("case", "name"), WRITTEN_PARAMETERS, ids=str)


def trace_with_sot(step):
    return graphs.trace_with_sot(step, strict=False)


def trace_full_graph(step):
    return paddle.jit.to_static(step, full_graph=True)


def call_step(step):
    logits = paddle.to_tensor(LOGITS)
    return [tensor.tolist() for tensor in (*step(logits, paddle.to_tensor([2])), logits)]


def make_arguments(case):
    return {
        name: paddle.to_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in case.arguments.items()
    }


def write_slice_across_graph_break(stacked_tensor, function, name, arguments):
    view = stacked_tensor[1]
    if (view == view).any():
        function(**{name: view}, **arguments)


@each_written_parameter
def test_sot_rejects_write_to_slice_taken_before_graph_break(case, name):
    arguments, function = make_arguments(case), case.function
    stacked_tensor = paddle.stack([arguments.pop(name)] * 2)

    with pytest.raises(ValueError, match=f"{case.op}: {name}, .*{COPY_ERROR}"):
        trace_with_sot(write_slice_across_graph_break)(stacked_tensor, function, name, arguments)


@pytest.mark.parametrize("trace", [trace_with_sot, trace_full_graph])
@each_written_parameter
def test_graph_rejects_input_that_overlaps_written_input(case, name, trace):
    arguments, function = make_arguments(case), case.function
    target = arguments.pop(name)

    def run_step(target, other_input):
        function(**{name: target}, **arguments)
        return other_input + 1

    static_function = trace(run_step)
    static_function(target.clone(), target.flatten()[:1].clone())
    with pytest.raises(ValueError, match=f"{case.op}: {name} {OVERLAP_ERROR}"):
        static_function(target, target.flatten()[:1])


def write_base_and_read_earlier_slice(logits, counter):
    prefix_view = logits[:1]
    if counter > 0:
        penalize_logits(logits)
    return (prefix_view * 2,)


def write_reshape_of_temporary(logits, counter):
    temporary = logits * 2
    reshaped_view = temporary.reshape([6, 2])
    if counter > 0:
        penalize_logits(reshaped_view, 6)
    return (temporary * 2,)


def write_one_of_two_overlapping_slices(logits, counter):
    temporary = logits * 2
    prefix_view, suffix_view = temporary[:2], temporary[1:]
    if counter > 0:
        penalize_logits(prefix_view, 2)
    return (suffix_view * 2,)


def write_slice_of_copied_slice(logits, counter):
    suffix_view = logits[1:]
    if counter > 0:
        row = suffix_view[:1]
        if counter > 1:
            penalize_logits(row, 1)
    return (counter * 2,)


def slice_across_graph_break(logits, counter):
    suffix_view = logits[1:]
    if counter > 0:
        # After the fallback, the result is an eager view that outlives `suffix_view`.
        psdb.fallback()
        return suffix_view.reshape([4, 2])
    return None


def write_view_returned_by_helper(logits, counter):
    penalize_logits(slice_across_graph_break(logits, counter), 4)
    return (counter * 2,)


@pytest.mark.parametrize(
    "step",
    [
        write_base_and_read_earlier_slice,
        write_reshape_of_temporary,
        write_one_of_two_overlapping_slices,
        write_slice_of_copied_slice,
        write_view_returned_by_helper,
    ],
)
def test_sot_rejects_write_that_misses_alias_across_graph_break(step):
    static_function = trace_with_sot(step)
    for _ in range(2):
        with pytest.raises(ValueError, match=COPY_ERROR):
            call_step(static_function)


def write_slice_taken_after_break(logits, counter):
    if counter > 0:
        penalize_logits(logits[:1], 1)
    return (logits * 2,)


def write_clone_of_slice(logits, counter):
    prefix_view = logits[:1].clone()
    if counter > 0:
        penalize_logits(prefix_view, 1)
    return prefix_view, logits * 2


def write_disjoint_slices_of_dead_temporary(logits, counter):
    temporary = logits * 2
    prefix_view, suffix_view = temporary[:1], temporary[1:]
    if counter > 0:
        penalize_logits(prefix_view, 1)
    return prefix_view * 2, suffix_view * 2


def sum_slice_across_graph_break(logits, counter):
    prefix_view = logits[:1]
    return prefix_view.sum(0) if counter > 0 else None


def write_base_after_slice_is_dead(logits, counter):
    accumulator = sum_slice_across_graph_break(logits, counter)
    penalize_logits(logits)
    return (accumulator,)


def write_base_and_return_slice(logits, counter):
    penalize_logits(logits)
    return (logits[:1],)


@pytest.mark.parametrize(
    "step",
    [
        write_slice_taken_after_break,
        write_clone_of_slice,
        write_disjoint_slices_of_dead_temporary,
        write_base_after_slice_is_dead,
        write_base_and_return_slice,
    ],
)
def test_sot_matches_eager_when_no_live_alias_is_copied(step):
    assert call_step(trace_with_sot(step)) == call_step(step)


@pytest.mark.parametrize("trace", [trace_with_sot, trace_full_graph])
def test_returned_slice_of_input_is_read_only_but_its_base_stays_writable(trace):
    static_function, logits = trace(write_base_and_return_slice), paddle.to_tensor(LOGITS)
    (first_view,), (second_view,) = (
        static_function(logits, logits[0, 0] * 1),
        static_function(logits, logits[0, 0] * 1),
    )
    assert (first_view[0, 1], second_view[0, 1]) == (-2, -7)
    with pytest.raises(ValueError, match=COPY_ERROR):
        penalize_logits(first_view, 1)


def read_slice_of_detached_tensor(logits, counter):
    prefix_view = logits.detach()[:1]
    penalize_logits(logits)
    return (prefix_view * 2,)


def read_host_copy(logits, counter):
    host_copy = logits.cpu()
    penalize_logits(logits)
    return (host_copy * 2,)


def read_slice_in_next_iteration(logits, counter):
    prefix_view, accumulator = logits.detach()[:1], logits * 0
    while counter > 0:
        accumulator, counter = accumulator + prefix_view, counter - 1
        penalize_logits(logits)
    return (accumulator,)


@pytest.mark.parametrize(
    "step", [read_slice_of_detached_tensor, read_host_copy, read_slice_in_next_iteration]
)
def test_full_graph_rejects_read_of_stale_view(step):
    paddle.set_device("cpu")
    with pytest.raises(ValueError, match="logits has an earlier view that is read after the write"):
        call_step(trace_full_graph(step))


def write_slice_after_assignment_to_base(logits, counter):
    prefix_view = logits[:1]
    logits[0, 0] = 7.0
    penalize_logits(prefix_view, 1)
    return (logits * 2,)


def test_full_graph_rejects_write_to_view_of_reassigned_base():
    with pytest.raises(ValueError, match="logits is a view whose base was assigned to"):
        call_step(trace_full_graph(write_slice_after_assignment_to_base))


def penalize_and_sample_logits(logits, written_view):
    penalize_logits(written_view, 1)
    return sample_greedy_tokens(logits)


@pytest.mark.parametrize("trace", [trace_with_sot, trace_full_graph])
def test_graph_accepts_adjacent_slices_of_one_tensor(trace):
    logits = paddle.to_tensor(LOGITS)
    assert trace(penalize_and_sample_logits)(logits[1:], logits[:1]).tolist() == [1, 3]
    assert logits[0].tolist() == [1, -2, 2, 0]


@pytest.mark.parametrize(
    "make_alias",
    [
        lambda x: x.detach(),
        lambda x: x[::-1],
        lambda x: x.T,
        lambda x: paddle.from_dlpack(x),
    ],
    ids=["detached", "reversed", "transposed", "dlpack"],
)
def test_full_graph_rejects_any_overlapping_input(make_alias):
    logits = paddle.to_tensor(LOGITS)
    with pytest.raises(ValueError, match=OVERLAP_ERROR):
        trace_full_graph(penalize_and_sample_logits)(make_alias(logits), logits[:1])


def read_alias_around_write(logits, alias):
    read_before_write = alias.abs()
    penalize_logits(logits)
    read_after_write = alias.abs()
    penalize_logits(alias)
    return read_before_write * 2, read_after_write * 3, logits * 4, alias


@pytest.mark.parametrize("trace", [trace_with_sot, trace_full_graph])
def test_graph_matches_eager_when_one_tensor_is_two_inputs(trace):
    def call_with_inputs(step, is_shared):
        logits, other_input = paddle.to_tensor(LOGITS), paddle.to_tensor(LOGITS)
        return [
            tensor.tolist()
            for tensor in (*step(logits, logits.detach() if is_shared else other_input), logits)
        ]

    static_function = trace(read_alias_around_write)
    for is_shared in [True, False] * 10:
        expected = call_with_inputs(read_alias_around_write, is_shared)
        assert call_with_inputs(static_function, is_shared) == expected


def test_full_graph_rejects_input_that_overlaps_captured_tensor():
    captured_logits = paddle.to_tensor(LOGITS)

    def run_step(written_view):
        return penalize_and_sample_logits(captured_logits, written_view)

    with pytest.raises(ValueError, match=OVERLAP_ERROR):
        trace_full_graph(run_step)(captured_logits[:1])


def test_loaded_layer_inside_graph_rejects_write_to_view(tmp_path):
    def write_first_row(logits):
        return penalize_logits(logits, 1) * 2

    static_function = paddle.jit.to_static(write_first_row, [InputSpec([1, 4])], full_graph=True)
    paddle.jit.save(static_function, str(tmp_path / "step"))
    layer = paddle.jit.load(str(tmp_path / "step"))

    def run_step(logits, counter):
        return (layer(logits[:1]),)

    with pytest.raises(ValueError, match=r"view|stride"):
        call_step(trace_full_graph(run_step))


FIRST_CALL = """
import serveops
import paddle

def run_model(x):
    for _ in range(24):
        x = x * 1.5
    return x

@paddle.jit.to_static
def run_step(ids, lens, x):
    computed, total = lens[0], lens[1]
    x = run_model(x)
    if (computed < total).any():
        serveops.append_tokens_(ids, computed, total, [9], total + 0, [4])
    return x

try:
    run_step(paddle.to_tensor([[7, 8, 0, 0]]), paddle.to_tensor([[1], [2]]), paddle.ones([1]))
except ValueError as error:
    print(error)
"""


def test_default_sot_rejects_copied_slice_on_first_call_of_process(tmp_path):
    (tmp_path / "first.py").write_text(FIRST_CALL)
    assert COPY_ERROR in run_interpreter(tmp_path / "first.py")
