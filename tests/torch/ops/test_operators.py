"""torch.ops.serveops under opcheck, autograd, meta tensors and torch.compile."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import serveops
from serveops.testing.cases import get_all_cases, get_example_cases
from serveops.testing.layouts import LAYOUTS
from serveops.testing.verify import verify_case
from tests.support import modes

SIZED_BY_DATA = [
    case for case in get_all_cases() if case.name in ("inferred capacity", "tensor token_num")
]


class CallRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", [*get_example_cases(), *SIZED_BY_DATA], ids=str)
def test_call_dispatches_one_operator_that_passes_opcheck(case, device):
    def call_with_opcheck(function, arguments):
        with CallRecorder() as recorder:
            results = function(**arguments)
        dispatched_calls = [call for call in recorder.calls if not call[0].is_view]
        # A case of lm_head first calls quantize_lm_head.
        ((op, args),) = dispatched_calls[1:] if case.op == "lm_head" else dispatched_calls
        assert op.name().startswith(f"serveops::{case.op}")
        torch.library.opcheck(
            op, tuple(arg.clone() if torch.is_tensor(arg) else arg for arg in args)
        )
        return results

    verify_case(case, device, mode=call_with_opcheck)


@pytest.mark.parametrize(
    "layout", [layout for layout in LAYOUTS if layout.name in ("lists", "arrays")], ids=str
)
@pytest.mark.parametrize("case", get_example_cases(), ids=str)
def test_compiled_call_accepts_host_arguments(case, layout, device):
    verify_case(case, device, layout, modes.call_compiled)


def test_compiled_step_accepts_new_sizes_and_bounds_without_recompilation(device):
    def run_step(ids, lengths, weight, capacity, width, start, end):
        packed = serveops.remove_padding(ids, lengths, capacity=capacity)
        hidden = serveops.vocab_parallel_embedding(
            packed.values, weight, serveops.VocabShard(start, end)
        )
        return (
            serveops.restore_padding(hidden, packed.cu_seqlens, width),
            serveops.get_masked_input_and_mask(ids, start, end, 0, 0, 0).mask,
            serveops.mrope_positions(packed.values, cu_seqlens=packed.cu_seqlens).positions,
            serveops.shuffle_rows(serveops.populate_indices(width, end, like=ids), start).values,
        )

    torch.compiler.reset()
    counter = CompileCounter()
    compiled_function = torch.compile(run_step, fullgraph=True, dynamic=True, backend=counter)
    weight = torch.randn(55, 7, device=device.device)
    for batch_size in (3, 4, 9):
        ids = torch.randint(50, (batch_size, batch_size + 10), device=device.device)
        arguments = (
            ids,
            ids[:, 0] % 9,
            weight,
            batch_size * 10,
            batch_size + 20,
            batch_size + 2,
            batch_size + 30,
        )
        torch.testing.assert_close(
            compiled_function(*arguments), run_step(*arguments), rtol=0, atol=0
        )
    assert counter.frame_count == 1


def test_first_call_of_process_compiles_with_inductor(device):
    program = f"""
import torch, serveops

@torch.compile(fullgraph=True, dynamic=True)
def run_step(x, lengths, out):
    packed = serveops.remove_padding(x, lengths)
    serveops.get_position_ids(out, x[0], None)
    return serveops.gather_last_token(packed.values, packed.cu_seqlens)

with torch.device("{device.device}"):
    x, lengths = torch.tensor([[5, 6, 0], [7, 8, 9]]), torch.tensor([2, 3])
    out = torch.zeros(3, 3, dtype=torch.int64)
print(run_step(x, lengths, out).tolist(), out[2].tolist())
"""
    process = subprocess.run(
        [sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True
    )
    assert process.stdout.strip() == "[6, 9] [2, 2, 2]"


@pytest.mark.parametrize(
    "call",
    [
        lambda x: serveops.batch_gather(x, [1]),
        lambda x: serveops.remove_padding(x, [1, 2]).values,
        lambda x: serveops.restore_padding(x, [0, 2], 3),
        lambda x: serveops.vocab_parallel_embedding([0], x, serveops.VocabShard(0, 2)),
        lambda x: serveops.shuffle_rows(x, 0).values,
    ],
)
def test_op_accepts_parameter_and_backward_raises(call, device):
    parameter = torch.nn.Parameter(torch.randn(2, 3, device=device.device))
    result = call(parameter)
    assert torch.equal(result, call(parameter.detach()))
    with pytest.raises(RuntimeError, match="derivative for serveops"):
        result.sum().backward()
    with torch.inference_mode():
        assert torch.equal(result, call(parameter))


def test_inplace_op_bumps_version_and_backward_raises(device):
    out = torch.zeros(2, 3, dtype=torch.int64, device=device.device)
    assert serveops.get_position_ids(out, [7, 7], None) is out
    assert out._version == 1

    logits = torch.ones(1, 2, device=device.device, requires_grad=True) * 2
    assert serveops.apply_penalties_(logits, [[1]], [0], [1], repetition=2.0).tolist() == [[2, 1]]
    with pytest.raises(RuntimeError, match="derivative for serveops"):
        logits.sum().backward()


def test_remove_padding_infers_shapes_for_meta_tensors():
    packed = serveops.remove_padding(torch.empty(3, 4, 5, device="meta"), [1, 2, 3], capacity=9)
    assert [(result.device.type, *result.shape) for result in packed[:2]] == [
        ("meta", 9, 5),
        ("meta", 4),
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: serveops.restore_padding(x, [0, 1, 2], n.max().item()),
        lambda x, n: serveops.populate_indices(
            1, serveops.remove_padding(x, n).values.shape[0], like=x
        ),
        lambda x, n: serveops.remove_padding(x, n, capacity=np.int64(6)).values,
        lambda x, n: serveops.restore_padding(x, [0, 1, 2], n.max().cpu()),
        lambda x, n: (
            serveops.get_masked_input_and_mask(n, np.int32(2), n.sum().item(), 0, 0, 0).mask
        ),
    ],
)
def test_op_compiles_once_for_size_of_any_scalar_type(call, device):
    torch.compiler.reset()
    x, lengths = torch.randn(2, 4, device=device.device), torch.tensor([3, 1], device=device.device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled_function = torch.compile(call, fullgraph=True, dynamic=True, backend=counter)
    for current_lengths in (lengths, lengths - 1):
        assert torch.equal(compiled_function(x, current_lengths), call(x, current_lengths))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_compiled_sample_accepts_unsigned_seeds(dtype, device):
    logits = torch.zeros(2, 999, device=device.device)
    arguments = {"logits": logits, "seeds": np.array([7, np.iinfo(dtype).max], dtype), "steps": 0}
    assert torch.equal(
        modes.call_compiled(serveops.sample, arguments), serveops.sample(**arguments)
    )


@pytest.mark.parametrize(("version", "expected_count"), [("0.1.0", 21), ("0.2.0", 26)])
def test_schemas_accept_every_released_call(version, expected_count):
    serveops.load(torch.empty(0))
    released_lines = Path(__file__).with_name(f"{version}.schemas.txt").read_text().splitlines()
    assert len(released_lines) == expected_count
    for schema in map(torch._C.parse_schema, released_lines):
        packet = getattr(torch.ops.serveops, schema.name.removeprefix("serveops::"))
        current_schema = getattr(packet, schema.overload_name or "default")._schema
        assert current_schema.is_backward_compatible_with(schema)
        assert str(current_schema).startswith(str(schema).split(") -> ")[0])
