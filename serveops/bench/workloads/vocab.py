"""Workloads for vocabulary shards."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import serveops
from serveops.bench.baselines import torch_ops, vllm_ascend_ops
from serveops.bench.logits import VOCAB_SIZE
from serveops.bench.workload import Workload, create_torch_baselines, scale_size

_SHARD = serveops.VocabShard.of_rank(VOCAB_SIZE, 3, 8, added_vocab_size=256)


def _create_mask_input(token_count: int, dtype: torch.dtype, offset: int) -> tuple[Any, ...]:
    return torch.randint(VOCAB_SIZE + 256, (token_count + offset,), dtype=dtype)[offset:], *_SHARD


def _create_embedding_input(token_count: int, hidden_size: int) -> tuple[Any, ...]:
    weight = torch.randn(VOCAB_SIZE // 8 + 32, hidden_size, dtype=torch.bfloat16)
    return torch.randint(VOCAB_SIZE, (token_count,)), weight, _SHARD


def generate_workloads(scale: float) -> Iterator[Workload]:
    for name, token_count, dtype, offset in (
        ("256 ids", 256, torch.int64, 0),
        ("8192 ids", 8192, torch.int64, 0),
        ("64M ids", 2**26, torch.int64, 0),
        ("16M int32 ids, unaligned", 2**24 + 1, torch.int32, 1),
    ):
        yield Workload(
            "get_masked_input_and_mask",
            name,
            partial(_create_mask_input, scale_size(token_count, scale), dtype, offset),
            serveops.get_masked_input_and_mask,
            [
                *create_torch_baselines(torch_ops.get_masked_input_and_mask),
                vllm_ascend_ops.MASK_IDS,
            ],
            reads_per_write=dtype.itemsize / (dtype.itemsize + 1),
            runs_on_cpu=token_count < 2**25,
            is_edge_case=offset > 0,
        )
    for token_count, hidden_size in ((256, 4096), (8192, 4096), (8192, 4095)):
        yield Workload(
            "vocab_parallel_embedding",
            f"{token_count} tokens, bf16 x {hidden_size}",
            partial(_create_embedding_input, scale_size(token_count, scale), hidden_size),
            serveops.vocab_parallel_embedding,
            create_torch_baselines(torch_ops.vocab_parallel_embedding),
            reads_per_write=1 / 8,
            is_edge_case=hidden_size % 2 == 1,
        )
