"""`sample` in CUDA graphs, and its use of device and pinned memory."""

from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters

import serveops

for_each_filter = pytest.mark.parametrize(
    "settings", [{}, {"top_k": 50, "top_p": 0.9}, {"top_k": 600}, {"top_p": 0.9}], ids=str
)


@for_each_filter
def test_captured_sample_uses_new_step_at_each_replay(settings):
    logits = torch.randn(8, 152_064, device="cuda")
    expected = [serveops.sample(logits, 3, step, **settings).tolist() for step in range(20)]
    steps, graph = torch.zeros(8, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = serveops.sample(logits, 3, steps, **settings)
        steps += 1
    for step in range(20):
        graph.replay()
        assert tokens.tolist() == expected[step]
    assert len(set(map(tuple, expected))) == 20


@for_each_filter
def test_consecutive_sample_calls_reuse_workspace_safely(settings):
    """The second kernel of each call starts early, and must still read that call's summaries."""
    batches = torch.randn(2, 5, 152_064, device="cuda")
    expected = torch.stack([serveops.sample(logits, 0, 0, **settings).cpu() for logits in batches])
    step, graph = torch.tensor(0, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = [
            serveops.sample(batches[call_index % 2], 0, step, **settings)
            for call_index in range(400)
        ]
    graph.replay()
    assert (torch.stack(tokens).view(200, 2, 5).cpu() == expected).all()


@for_each_filter
def test_sampling_workspace_is_under_4_percent_of_logits(settings):
    logits = torch.randn(64, 152_064, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    serveops.top_logprobs(logits, serveops.sample(logits, 0, 0, **settings), 20, **settings)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < logits.nbytes / 25


@pytest.mark.parametrize("is_compiled", [False, True])
def test_capturing_sample_with_scalar_seed_and_step_raises(is_compiled):
    def sample_tokens(logits):
        return serveops.sample(logits, 3, 4, top_k=50)

    logits = torch.randn(2, 999, device="cuda")
    sample_tokens = torch.compile(sample_tokens, fullgraph=True) if is_compiled else sample_tokens
    sample_tokens(logits)
    with (
        pytest.raises(ValueError, match=r"sample: .* pass steps as a device tensor"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        sample_tokens(logits + 1)


@pytest.mark.parametrize(
    "greedy_settings", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.0}], ids=str
)
def test_greedy_sample_is_captured_with_scalar_seed_and_step(greedy_settings):
    logits, graph = torch.zeros(2, 999, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = serveops.sample(logits, 0, 0, **greedy_settings)
    logits.normal_()
    graph.replay()
    assert torch.equal(tokens, logits.argmax(1))


def test_compiled_cuda_graph_of_sample_uses_each_python_step():
    def sample_tokens(logits, step):
        return serveops.sample(logits * 2, 3, step)

    torch.compiler.reset()
    counters.clear()
    logits = torch.randn(8, 999, device="cuda")
    compiled_function = torch.compile(sample_tokens, mode="reduce-overhead")
    for step in [0, 1, 2, 3] * 4:
        assert compiled_function(logits, step).tolist() == sample_tokens(logits, step).tolist()
    assert not counters["inductor"]["cudagraph_skips"]


def test_sample_reads_tables_in_pinned_host_memory():
    def make_device_view(table):
        interface = {**table.numpy().__array_interface__, "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    logits, rows = torch.randn(4, 9000, device="cuda"), torch.tensor([2, -1, 0, 2], device="cuda")
    tables = {"seeds": [7, 8, 9], "temperature": [0.5, 1.0, 2.0], "top_k": [0, 0, 700]}
    pinned_tables = {name: torch.tensor(table).pin_memory() for name, table in tables.items()}
    views = {name: make_device_view(table) for name, table in pinned_tables.items()}
    tokens = serveops.sample(logits, steps=rows, rows=rows, **views)
    assert torch.equal(tokens, serveops.sample(logits, steps=rows, rows=rows, **tables))
