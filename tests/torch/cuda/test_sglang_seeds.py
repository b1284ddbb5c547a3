"""The CUDA branches of the SGLang plugin's `draw_seed`, which need no SGLang."""

import torch

import serveops
from serveops.integrations.sglang.seeds import draw_seed


def sample_unseeded(logits):
    return serveops.sample(logits, draw_seed(logits.device), 0)


def test_unseeded_tokens_follow_generator_state():
    logits = torch.zeros(2, 100_000, device="cuda")

    def sample_after_seeding(seed):
        torch.manual_seed(seed)
        return torch.cat([sample_unseeded(logits) for _ in range(4)]).tolist()

    tokens = sample_after_seeding(1)
    assert sample_after_seeding(1) == tokens
    assert len({*tokens, *sample_after_seeding(2)}) == 16


def test_unseeded_tokens_differ_between_graph_replays():
    logits, graph = torch.zeros(4, 100_000, device="cuda"), torch.cuda.CUDAGraph()
    sample_unseeded(logits)
    with torch.cuda.graph(graph):
        tokens = sample_unseeded(logits)
    graph.replay()
    first_tokens = tokens.tolist()
    graph.replay()
    assert tokens.tolist() != first_tokens
