"""The fast path of csrc_torch/eager_call.h, which bypasses torch.ops."""

import gc
import sys
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

import serveops
from serveops.testing.cases import get_example_cases
from serveops.testing.verify import verify_case


@pytest.mark.parametrize("case", get_example_cases(), ids=str)
def test_eager_call_bypasses_torch_ops_for_exact_types(case, device):
    def call_with_profiler(function, arguments):
        files = set()
        sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
        try:
            results = function(**arguments)
        finally:
            sys.setprofile(None)
        assert function.__code__.co_filename in files
        assert torch._ops.__file__ not in files
        return results

    serveops.load(torch.empty(0, device=device.device))
    verify_case(case, device, mode=call_with_profiler)


def test_function_modes_and_subclasses_intercept_operator(device):
    intercepted_calls = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            intercepted_calls.append(function)
            return function(*args, **(kwargs or {}))

    class Tagged(torch.Tensor):
        pass

    x, indices = torch.tensor([[5, 6, 7], [2, 0, 1]], device=device.device)
    with Mode():
        serveops.batch_gather(x, indices)
    assert torch.ops.serveops.batch_gather.default in intercepted_calls
    result = serveops.batch_gather(x, indices.as_subclass(Tagged))
    assert (type(result), result.tolist()) == (Tagged, [7, 5, 6])


def test_ops_with_graph_breaks_do_not_recompile_each_other():
    ids, lengths = torch.ones(1, 2, dtype=torch.int64), torch.tensor([2])
    offsets = lengths - 2
    calls = (
        lambda: serveops.remove_padding(ids, lengths)[0],
        lambda: serveops.get_padding_offset_system(
            ids, offsets, offsets, lengths, lengths, lengths, offsets
        )[0],
    )
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert [torch.compile(call, backend="eager")().tolist() for call in calls] == [[1, 1]] * 2


def test_compiled_ops_stay_distinct_without_guards():
    ops = [
        torch.compiler.disable(op, recursive=False)
        for op in (serveops.batch_gather, serveops.gather_last_token)
    ]
    torch.compiler.reset()
    compiled_function = torch.compile(
        lambda x, indices: (ops[0](x, indices), ops[1](x, indices)),
        backend="eager",
        options={"guard_filter_fn": torch.compiler.keep_tensor_guards_unsafe},
    )
    results = compiled_function(torch.tensor([10, 11, 12, 13]), torch.tensor([0, 2, 3]))
    assert [result.tolist() for result in results] == [[10, 12, 13], [11, 12]]


def test_profiler_records_operator_name():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        serveops.batch_gather(torch.arange(3), torch.tensor([1]))
    assert "serveops::batch_gather" in [event.name for event in profile.events()]


def test_eager_call_releases_tensors_on_success_and_error(device):
    x, lengths = torch.ones(2, 3, device=device.device), torch.tensor([1, 2], device=device.device)
    packed = serveops.remove_padding(x, lengths, capacity=3)
    with pytest.raises(TypeError):
        serveops.batch_gather(lengths, x)
    weak_references = [weakref.ref(tensor) for tensor in (x, lengths, *packed)]
    del x, lengths, packed
    gc.collect()
    assert [tensor() for tensor in weak_references] == [None] * 6
