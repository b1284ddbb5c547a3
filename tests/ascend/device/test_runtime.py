import numpy as np
import pytest
import torch
import torch_npu

import ascend_ops
import serveops
from tests.support.processes import run_python

INDEX_ERROR = "batch_gather: row 1: indices value 9 must be -1 or in"


def gather_indices(device, *indices):
    x = torch.tensor([10, 11, 12]).to(device.device)
    return serveops.batch_gather(x, torch.tensor(indices).to(device.device))


def test_invalid_index_is_raised_by_check(each_npu):
    assert gather_indices(each_npu, 2, 9).tolist() == [12, 0]
    assert gather_indices(each_npu, 1).tolist() == [11]
    with pytest.raises(ValueError, match=INDEX_ERROR):
        serveops.check()
    serveops.check()


def test_check_without_wait_raises_for_finished_launch(npu):
    gather_indices(npu, 2, 9)
    npu.synchronize()
    with pytest.raises(ValueError, match=INDEX_ERROR):
        serveops.check(wait=False)


def test_check_raises_first_fault_and_clears_all_cores(npu):
    gather_indices(npu, 2, 9, *range(10, 9000))
    with pytest.raises(ValueError, match=f"^{INDEX_ERROR}.*$"):
        serveops.check()
    serveops.check()


def test_strict_mode_raises_only_for_current_call(npu, monkeypatch):
    gather_indices(npu, 7)
    monkeypatch.setenv("SERVEOPS_STRICT", "1")
    assert gather_indices(npu, 1).tolist() == [11]
    with pytest.raises(ValueError, match=INDEX_ERROR):
        gather_indices(npu, 2, 9)
    assert gather_indices(npu, 1).tolist() == [11]
    with pytest.raises(ValueError, match="indices value 7"):
        serveops.check()


def test_op_keeps_current_device(each_npu):
    initial_device = torch.npu.current_device()
    assert gather_indices(each_npu, 1).device == each_npu.device
    serveops.check()
    assert torch.npu.current_device() == initial_device


def test_operator_rejects_cpu_indices(npu):
    serveops.load(x := torch.ones(3).to("npu"))
    with pytest.raises(ValueError, match="indices must be on npu:0, got cpu"):
        torch.ops.serveops.batch_gather(x, torch.tensor([0]))


def test_every_operator_is_registered_for_npu(npu):
    serveops.load(torch.empty(0, device="npu"))
    op_names = [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("serveops::")
    ]
    assert len(op_names) >= 18
    for name in op_names:
        dispatch_keys = ("PrivateUse1", "CompositeExplicitAutograd")
        assert any(
            torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in dispatch_keys
        ), name


def test_backward_raises_not_implemented(npu):
    x = torch.ones(3).to("npu").requires_grad_()
    with pytest.raises(RuntimeError, match="not implemented"):
        serveops.batch_gather(x, [0]).backward(torch.ones(1).to("npu"))


def test_ascend_ops_embeds_with_bfloat16_weight(npu):
    weight = torch.nn.Parameter(torch.randn(6, 33).bfloat16().to("npu"), requires_grad=False)
    ids = torch.tensor([9, 3, 4]).to("npu")
    masked, mask = ascend_ops.get_masked_input_and_mask(ids, 4, 10, 0, 0, 0)
    assert (masked.tolist(), mask.tolist()) == ([5, 0, 0], [False, True, False])
    rows = ascend_ops.vocab_parallel_embedding(ids, weight, ascend_ops.VocabShard(4, 10)).cpu()
    assert torch.equal(rows, weight.cpu()[[5, 0, 0]].masked_fill(mask.cpu()[:, None], 0))


def test_embedding_rejects_weight_in_private_format(npu):
    torch.npu.config.allow_internal_format = True
    weight = torch_npu.empty_with_format((32, 32), dtype=torch.half, device="npu", acl_format=29)
    torch.npu.config.allow_internal_format = False
    with pytest.raises(ValueError, match=r"weight must be in the plain ND format.*npu_format_cast"):
        serveops.vocab_parallel_embedding(
            torch.tensor([1]).to("npu"), weight, serveops.VocabShard(0, 32)
        )


def test_ops_read_rows_with_zero_stride(npu):
    row = torch.arange(100.0)
    x, indices = row.to("npu").expand(40, 100), torch.arange(40 * 64).reshape(40, 64) % 100
    assert torch.equal(serveops.batch_gather(x, indices).cpu(), row[indices])
    broadcast_ids = torch.tensor([[5], [6]]).to("npu").expand(2, 70)
    assert serveops.remove_padding(broadcast_ids, [70, 2]).values.tolist() == [5] * 70 + [6] * 2


def test_ops_handle_strides_over_four_gigabytes(npu):
    row_stride = 2**29 + 8
    memory = torch.empty(row_stride + 3, dtype=torch.int64, device="npu")
    strided_view = memory.as_strided((2, 3), (row_stride, 1))
    serveops.get_position_ids(strided_view, torch.tensor([7, 7]).to("npu"), None)
    rows = [[0, 0, 0], [1, 1, 1]]
    assert [memory[:3].tolist(), memory[row_stride:].tolist()] == rows
    assert serveops.batch_gather(strided_view, [1, 0]).tolist() == rows[::-1]
    assert serveops.remove_padding(strided_view[None], [2]).values.tolist() == rows
    del memory, strided_view
    torch.npu.empty_cache()


def test_batch_gather_writes_result_over_int32_elements(npu):
    x = np.random.default_rng(0).integers(256, size=(2, 2**20 + 1), dtype=np.uint8)
    out = serveops.batch_gather(npu.to_tensor(x), [0] + [-1] * 2047 + [1])
    assert out.numel() > 2**31
    np.testing.assert_array_equal(npu.to_numpy(out[-2:]), [np.zeros_like(x[0]), x[1]])
    del out
    torch.npu.empty_cache()


def test_unchecked_fault_of_compiled_first_call_is_reported_at_exit():
    output = run_python("""
        import serveops, torch

        compiled = torch.compile(serveops.batch_gather, backend="aot_eager", fullgraph=True)
        print(compiled(torch.tensor([10, 11]).to("npu"), torch.tensor([1, 9]).to("npu")).tolist())
    """)
    assert "[11, 0]" in output
    assert f"never checked: {INDEX_ERROR}" in output
