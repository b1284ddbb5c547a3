"""Workloads for removing and restoring padding."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import serveops
from serveops.bench.baselines import torch_ops
from serveops.bench.workload import Baseline, Workload, create_torch_baselines, scale_size


def _create_padded_input(
    batch_size: int, width: int, min_length: int, max_length: int, hidden_size: int = 0
) -> tuple[Any, ...]:
    lengths = torch.randint(min_length, max_length + 1, (batch_size,), dtype=torch.int32)
    if hidden_size:
        x = torch.randn(batch_size, width, hidden_size, dtype=torch.bfloat16)
    else:
        x = torch.randint(150_000, (batch_size, width))
    return x, lengths, int(lengths.sum())


def _create_system_input(*shape: int) -> tuple[Any, ...]:
    ids, lengths, token_count = _create_padded_input(*shape)
    merged_lengths = lengths.flip(0)
    cum_offsets = (
        (ids.shape[1] - row_lengths).cumsum(0, dtype=torch.int32)
        for row_lengths in (lengths, merged_lengths)
    )
    return (
        ids,
        *cum_offsets,
        token_count,
        lengths,
        merged_lengths,
        torch.randperm(len(ids), dtype=torch.int32),
    )


def _create_packed_input(*shape: int) -> tuple[Any, ...]:
    x, lengths, token_count = _create_padded_input(*shape)
    values, cu_seqlens, _, _ = serveops.remove_padding(x, lengths, capacity=token_count)
    return values, cu_seqlens, x.shape[1]


def _call_remove_padding(x: Any, lengths: Any, token_count: int) -> Any:
    return serveops.remove_padding(x, lengths, capacity=token_count)


def generate_workloads(scale: float) -> Iterator[Workload]:
    mask_baseline = Baseline(
        "torch, by mask", torch_ops.remove_padding_by_mask, is_capturable=False
    )
    remove_baselines = [*create_torch_baselines(torch_ops.remove_padding), mask_baseline]
    for name, batch_size, width, min_length, max_length, is_edge_case in (
        ("256 rows of 1", 256, 8192, 1, 1, False),
        ("64 rows of up to 8k", 64, 8192, 1, 8192, False),
        ("4 rows of 128k", 4, 131_072, 131_072, 131_072, False),
        ("1 row of 512k", 1, 524_287, 524_287, 524_287, True),
        ("65536 rows of up to 15", 65_536, 15, 1, 15, True),
    ):
        shape: tuple[int, ...] = (scale_size(batch_size, scale), width, min_length, max_length)
        yield Workload(
            "remove_padding",
            name,
            partial(_create_padded_input, *shape),
            _call_remove_padding,
            remove_baselines,
            reads_per_write=0.5,
            is_edge_case=is_edge_case,
        )
        yield Workload(
            "get_padding_offset_system",
            name,
            partial(_create_system_input, *shape),
            serveops.get_padding_offset_system,
            create_torch_baselines(torch_ops.get_padding_offset_system),
            reads_per_write=0.5,
            is_edge_case=is_edge_case,
        )

    for batch_size, hidden_size, is_edge_case in (
        (32, 4096, False),
        (8, 1024, False),
        (8, 1023, True),
    ):
        name = f"bf16 [{batch_size}, 4096, {hidden_size}]"
        shape = (scale_size(batch_size, scale), 4096, 2048, 4096, hidden_size)
        yield Workload(
            "remove_padding",
            name,
            partial(_create_padded_input, *shape),
            _call_remove_padding,
            remove_baselines,
            reads_per_write=1,
            runs_on_cpu=hidden_size <= 1024,
            is_edge_case=is_edge_case,
        )
        restore_baselines = create_torch_baselines(torch_ops.restore_padding)
        yield Workload(
            "restore_padding",
            name,
            partial(_create_packed_input, *shape),
            serveops.restore_padding,
            restore_baselines,
            reads_per_write=0.75,
            runs_on_cpu=hidden_size <= 1024,
            is_edge_case=is_edge_case,
        )
