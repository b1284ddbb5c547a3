"""One of the processes of test_distributed.py. Arguments: rank, ranks, store path, device."""

import sys
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import serveops
from serveops import distributed
from serveops.testing.ranks import slice_shard_columns
from tests.support.shard_inputs import (
    assert_logprobs_match,
    assert_results_identical,
    make_edge_case_rows,
    make_filter_combinations,
    make_random_bitmask,
    make_uneven_shards,
)

VOCAB_SIZE = 2003


def assert_ranks_agree(result, group=None):
    results = [None] * dist.get_world_size(group)
    dist.all_gather_object(results, result, group=group)
    assert_results_identical(results)


def assert_matches_unsharded_ops(logits, group=None, **keywords):
    shard = make_uneven_shards(VOCAB_SIZE, dist.get_world_size(group))[dist.get_rank(group)]
    local_logits = slice_shard_columns(logits, shard)
    tokens = distributed.sample(local_logits, shard, 5, 7, group=group, **keywords)
    assert tokens.tolist() == serveops.sample(logits, 5, 7, **keywords).tolist()
    logprobs = distributed.top_logprobs(local_logits, shard, tokens, 4, group=group, **keywords)
    assert_logprobs_match(logprobs, logits, tokens, 4, **keywords)
    assert_ranks_agree(tuple(logprobs), group)


def count_collectives(call):
    with (
        mock.patch.object(distributed, "_all_gather", wraps=distributed._all_gather) as gather_mock,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce_mock,
    ):
        call()
    return gather_mock.call_count, reduce_mock.call_count


def check_invalid_calls(device):
    """Checks that all ranks raise for the last rank's invalid arguments, and then recover."""
    rank, rank_count = dist.get_rank(), dist.get_world_size()
    logits = make_edge_case_rows(VOCAB_SIZE).to(device)
    shard = make_uneven_shards(VOCAB_SIZE, rank_count)[rank]
    local_logits, is_last = slice_shard_columns(logits, shard), rank == rank_count - 1
    valid_arguments = {"logits": local_logits, "shard": shard}
    tokens = torch.zeros(len(logits), dtype=torch.int64, device=device)
    sample = partial(distributed.sample, **valid_arguments, seeds=5, steps=0)
    top_logprobs = partial(distributed.top_logprobs, **valid_arguments, tokens=tokens, k=5)

    def assert_call_raises(function, keywords, message):
        with pytest.raises((TypeError, ValueError), match=message):  # noqa: PT012
            function(**keywords if is_last else {})
            serveops.check()
        assert sample(top_p=0.9).tolist() == serveops.sample(logits, 5, 0, top_p=0.9).tolist()

    for function, keywords, message in [
        (sample, {"logits": local_logits[:, :-1]}, "logits must have at least"),
        (sample, {"logits": local_logits.double()}, "logits must be float32"),
        (sample, {"logits": local_logits[:, None]}, "logits must have shape"),
        (sample, {"logits": local_logits.cpu().numpy()}, "must be a torch tensor"),
        (sample, {"shard": None}, "shard must be"),
        (sample, {"seeds": [1, 2]}, "seeds must have"),
        (sample, {"top_p": 1.5}, "top_p"),
        (partial(sample, top_k=500, top_p=0.9), {"top_k": "500"}, "top_k must be"),
        (top_logprobs, {"k": 129}, "k must be"),
        (top_logprobs, {"tokens": None}, "tokens must be"),
    ]:
        if device == "cuda" and not torch.is_tensor(keywords.get("logits", logits)):
            continue  # A gloo group has two devices, and an array does not select one.
        peer_message = f"rank {rank_count - 1} has an invalid argument"
        assert_call_raises(function, keywords, message if is_last else peer_message)

    # On CUDA, ranks with different scalars may disagree on the number of collectives.
    if device == "cpu":
        for function, keywords in [
            (partial(sample, top_k=20), {"top_k": 50}),
            (sample, {"top_p": 0.9}),
            (sample, {"temperature": 0.0}),
            (sample, {"max_top_k": 5}),
            (sample, {"logits": local_logits.half()}),
            (top_logprobs, {"k": 6}),
            (top_logprobs if is_last else sample, {}),
        ]:
            assert_call_raises(
                function, keywords, f"rank {rank_count - 1} (differs from|must equal)"
            )


def main(rank, rank_count, path, device):
    store = dist.FileStore(path, rank_count)
    timeout = timedelta(seconds=300)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=rank_count, timeout=timeout)
    check_invalid_calls(device)
    logits = make_edge_case_rows(VOCAB_SIZE)
    logits[1, -1] = torch.nan
    for settings in ({}, {"temperature": 0}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}):
        assert_matches_unsharded_ops(logits.bfloat16(), **settings)
    assert_matches_unsharded_ops(logits, top_k=50, top_p=0.3, filter_order="joint")
    assert_matches_unsharded_ops(logits[:0], top_p=0.9)
    mixed_batch = logits.repeat(6, 1)
    assert_matches_unsharded_ops(
        mixed_batch,
        token_bitmask=make_random_bitmask(54, VOCAB_SIZE),
        **make_filter_combinations(VOCAB_SIZE),
    )

    shard = make_uneven_shards(VOCAB_SIZE, rank_count)[rank]
    local_logits, top_p = slice_shard_columns(logits, shard), torch.full((9,), 0.9)
    assert count_collectives(lambda: distributed.sample(local_logits, shard, 0, 0)) == (1, 0)
    assert count_collectives(
        lambda: distributed.sample(local_logits, shard, 0, 0, top_p=top_p)
    ) == (1, 1)

    if rank_count == 2:
        compiled_sample = torch.compile(distributed.sample, fullgraph=True, backend="aot_eager")
        tokens = compiled_sample(local_logits, shard, 0, 0, top_p=top_p)
        assert tokens.tolist() == serveops.sample(logits, 0, 0, top_p=top_p).tolist()

    # Only the last rank has an invalid value, yet all ranks raise, and the ranks stay synchronised.
    top_p[4] = 2 if rank == rank_count - 1 else 0.9
    with pytest.raises(ValueError, match="sample: row 4: top_p value 2 must be in"):
        distributed.sample(local_logits, shard, 0, 0, top_p=top_p)
    assert_matches_unsharded_ops(logits, top_k=500, top_p=0.9)

    subgroup = dist.new_group(list(range(1, rank_count)), timeout=timeout)
    if rank > 0:
        assert_matches_unsharded_ops(logits, subgroup, top_p=0.9)
    dist.barrier()
    dist.destroy_process_group()
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
