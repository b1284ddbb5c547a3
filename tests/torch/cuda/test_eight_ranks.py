"""Eight ranks' kernels at a real vocabulary, and NCCL inside a captured graph."""

import pytest
import torch
import torch.distributed as dist

import serveops
from serveops import VocabShard, distributed
from serveops.testing.ranks import run_on_each_rank
from tests.support.shard_inputs import (
    assert_logprobs_match,
    assert_results_identical,
    make_edge_case_rows,
    make_even_shards,
    make_filter_combinations,
    make_uneven_shards,
)

VOCAB_SIZE = 152_064


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make_shards", [make_even_shards, make_uneven_shards])
@pytest.mark.parametrize("filter_order", ["min_p_first", "min_p_last", "joint"])
def test_eight_ranks_match_unsharded_ops(make_shards, dtype, filter_order):
    filters, shards = make_filter_combinations(VOCAB_SIZE), make_shards(VOCAB_SIZE, 8)
    filters["filter_order"] = filter_order
    for row in make_edge_case_rows(VOCAB_SIZE).to("cuda", dtype):
        logits = row.expand(len(filters["top_k"]), -1)
        sampled_tokens = run_on_each_rank(logits, shards, seeds=1, steps=2, **filters)
        assert_results_identical(sampled_tokens)
        assert sampled_tokens[0].tolist() == serveops.sample(logits, 1, 2, **filters).tolist()
        logprobs = run_on_each_rank(logits, shards, tokens=sampled_tokens[0], k=20, **filters)
        assert_results_identical(logprobs)
        assert_logprobs_match(logprobs[0], logits, sampled_tokens[0], 20, **filters)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}], ids=str)
def test_two_large_shards_match_unsharded_over_many_seeds(settings):
    for row in make_edge_case_rows(VOCAB_SIZE).to("cuda", torch.bfloat16):
        logits = row.expand(2000, -1)
        sampled_tokens = run_on_each_rank(logits, make_even_shards(VOCAB_SIZE, 2), **settings)[0]
        assert (sampled_tokens != serveops.sample(logits, 0, 0, **settings)).sum() <= 2


def test_sample_replays_in_cuda_graph_with_one_nccl_rank():
    logits = make_edge_case_rows(VOCAB_SIZE).to("cuda", torch.bfloat16).repeat(6, 1)
    shard = VocabShard(0, VOCAB_SIZE)
    filters = {name: values.cuda() for name, values in make_filter_combinations(VOCAB_SIZE).items()}
    steps = torch.zeros(len(logits), dtype=torch.int64, device="cuda")

    def run_step():
        tokens = distributed.sample(logits, shard, 0, steps, **filters)
        return tokens, distributed.top_logprobs(logits, shard, tokens, 5, **filters)

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    graph = torch.cuda.CUDAGraph()
    try:
        run_step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            tokens, logprobs = run_step()
        for _ in range(3):
            steps += 1
            logits.copy_(logits.roll(1, 0))
            graph.replay()
            assert tokens.tolist() == serveops.sample(logits, 0, steps, **filters).tolist()
            assert_logprobs_match(logprobs, logits, tokens, 5, **filters)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            steps += 1
            with pytest.raises(ValueError, match="both Python numbers"):
                distributed.sample(logits, shard, 0, 0)
    finally:
        graph.reset()  # NCCL cannot close while a graph holds its work.
        dist.destroy_process_group()
