import numpy as np
import pytest
import torch

import serveops


@pytest.mark.parametrize(
    "make_host_value",
    [list, tuple, np.array, torch.tensor, lambda rows: torch.tensor(rows).pin_memory()],
)
def test_batch_gather_rejects_host_value_without_ending_capture(make_host_value):
    x, host_indices = torch.arange(3, device="cuda"), make_host_value([2, 0])
    indices, graph = torch.tensor([2, 0], device="cuda"), torch.cuda.CUDAGraph()
    serveops.load(x)
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="batch_gather: indices must be a device tensor while"):
            serveops.batch_gather(x, host_indices)
        gathered_values = serveops.batch_gather(x, indices)
    graph.replay()
    assert gathered_values.tolist() == [2, 0]


def test_reduce_overhead_accepts_changing_lists():
    def run_step(logits, seeds):
        return serveops.sample(logits * 2, seeds, [3, 4], temperature=[0.7, 1.1])

    torch.compiler.reset()
    compiled_function = torch.compile(run_step, mode="reduce-overhead", fullgraph=True)
    logits = torch.randn(2, 999, device="cuda")
    for seeds in ([5, 1], [5, 1], [5, 1], *([seed, 2**63 + seed] for seed in range(6, 11))):
        assert compiled_function(logits, seeds).tolist() == run_step(logits, seeds).tolist()
