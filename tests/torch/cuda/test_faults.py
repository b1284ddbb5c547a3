import subprocess
import sys
import warnings

import pytest
import torch

import serveops

pytestmark = pytest.mark.filterwarnings("ignore:serveops found an invalid input")
MESSAGE = "batch_gather: row 0: indices value 9 must be -1 or in"


def gather_element(index):
    return serveops.batch_gather(torch.arange(1, 4, device="cuda"), [index])


def capture_gather():
    x, index = torch.arange(1, 4, device="cuda"), torch.zeros(1, dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = serveops.batch_gather(x, index)

    def replay_graph(value):
        index.fill_(value)
        graph.replay()
        return result

    replay_graph.input = x  # The graph holds only the address of `x`.
    return replay_graph


def test_next_op_warns_once_and_check_raises_once():
    assert gather_element(9).item() == 0
    with pytest.warns(UserWarning, match=MESSAGE):
        gather_element(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert gather_element(1).item() == 2
    with pytest.raises(ValueError, match=MESSAGE):
        serveops.check()
    serveops.check()


def test_check_without_waiting_reports_only_finished_work():
    x, index = torch.arange(3, device="cuda"), torch.tensor([9], device="cuda")
    serveops.batch_gather(x, x[:1])  # The first launch of a kernel waits while it is loaded.
    torch.cuda._sleep(500_000_000)
    serveops.batch_gather(x, index)
    serveops.check(wait=False)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=MESSAGE):
        serveops.check(wait=False)


def test_strict_mode_raises_at_call_and_allows_capture(monkeypatch):
    monkeypatch.setenv("SERVEOPS_STRICT", "1")
    with pytest.raises(ValueError, match=MESSAGE):
        gather_element(9)
    serveops.check()
    assert capture_gather()(9).item() == 0
    assert gather_element(0).item() == 1
    with pytest.raises(ValueError, match=MESSAGE):
        serveops.check()


def test_graph_replay_recovers_after_fault():
    replay = capture_gather()
    assert [replay(index).item() for index in (1, 9, 2)] == [2, 0, 3]
    with pytest.raises(ValueError, match=MESSAGE):
        serveops.check()
    assert replay(0).item() == 1


def test_mrope_positions_graphs_replay_concurrently():
    ids = [torch.full((3, length), 7, device="cuda") for length in (30_000, 41_000)]
    graphs = [torch.cuda.CUDAGraph() for _ in ids]
    streams = [torch.cuda.Stream() for _ in ids]
    results = []
    for graph, prompt in zip(graphs, ids, strict=True):
        with torch.cuda.graph(graph):
            results.append(serveops.mrope_positions(prompt).positions)
    for _ in range(200):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for result in results:
        assert (result == torch.arange(result.shape[-1], device="cuda")).all()


def test_first_call_in_capture_warns_of_unread_fault_at_exit():
    program = """
import torch, serveops
x, index = torch.arange(3, device="cuda"), torch.tensor([9], device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    serveops.batch_gather(x, index)
graph.replay()
torch.cuda.synchronize()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert f"never checked: {MESSAGE}" in process.stderr


def test_pinned_argument_is_reusable_after_call():
    x, index = torch.arange(3, device="cuda"), torch.tensor([2]).pin_memory()
    torch.cuda._sleep(50_000_000)
    result = serveops.batch_gather(x, index)
    index.zero_()
    assert result.item() == 2
