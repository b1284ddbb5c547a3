"""Under inductor, an op writes the same memory as in eager mode, whatever view it is given."""

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs

import serveops


def apply_presence_penalty(logits):
    ones = torch.ones(len(logits), dtype=torch.int64, device=logits.device)
    serveops.apply_penalties_(logits, ones[:, None], ones * 0, ones, presence=5.0)


def write_logit_views(logits):
    apply_presence_penalty(logits[:, -1])
    apply_presence_penalty(logits[1])
    apply_presence_penalty(logits[0, :, :4])
    doubled_logits = logits * 2
    apply_presence_penalty(doubled_logits[:, -1])
    return doubled_logits


def write_state_views(table):
    ids = table[-2:, :6]
    computed_lens = table[-2:, -2]
    total_lens = table[-1:, -1].expand(2).clone()
    draft_lens = serveops.ngram_draft_(ids, computed_lens, total_lens, [6, 6], k=1)
    serveops.append_tokens_(
        ids, computed_lens, total_lens, [[5, 8], [7, 8]], total_lens + draft_lens, [6, 6]
    )
    serveops.get_position_ids(table[:2, -3:], [7, 7], None)
    return total_lens


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("row_offset", [0, 1])
@pytest.mark.parametrize(
    ("function", "initial_tensor"),
    [
        (write_logit_views, torch.ones(4, 6, 5)),
        (write_state_views, torch.tensor([[5, 5, 5, 0, 0, 0, 9, 2, 3]] * 5)),
    ],
)
@torch.inference_mode()
def test_compiled_op_writes_view_like_eager(function, initial_tensor, row_offset, dynamic, device):
    eager_tensor, compiled_tensor = (initial_tensor.to(device.device, copy=True) for _ in range(2))
    torch.compiler.reset()
    result = torch.compile(function, fullgraph=True, dynamic=dynamic)(compiled_tensor[row_offset:])
    assert torch.equal(result, function(eager_tensor[row_offset:]))
    assert compiled_tensor.tolist() == eager_tensor.tolist() != initial_tensor.tolist()


def test_compiled_op_writes_whole_tensor_without_copy(device):
    torch.compiler.reset()
    recorder = AotEagerAndRecordGraphs()
    torch.compile(apply_presence_penalty, dynamic=True, backend=recorder)(
        torch.ones(2, 3, device=device.device)
    )
    [graph] = recorder.fw_graphs
    assert "serveops.apply_penalties_" in graph.code
    assert "clone" not in graph.code
