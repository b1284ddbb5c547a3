"""Workloads for gathers."""

from collections.abc import Iterator
from functools import partial

import torch

import serveops
from serveops.bench.baselines import torch_ops
from serveops.bench.workload import Baseline, Workload, create_torch_baselines, scale_size


def _create_gather_input(
    batch_size: int, row_count: int, width: int, index_count: int, offset: int
) -> tuple[torch.Tensor, ...]:
    x = torch.randn(batch_size * row_count * width + offset, dtype=torch.float16)[offset:]
    return x.view(batch_size, row_count, width), torch.randint(row_count, (batch_size, index_count))


def _create_packed_sequences(batch_size: int) -> tuple[torch.Tensor, ...]:
    values = torch.randn(batch_size * 32, 4096, dtype=torch.bfloat16)
    return values, torch.arange(batch_size + 1, dtype=torch.int32) * 32


def generate_workloads(scale: float) -> Iterator[Workload]:
    for batch_size, row_count, width, index_count, offset, is_edge_case in (
        (64, 77, 768, 1, 0, False),
        (32, 4096, 4096, 1024, 0, False),
        (64, 8192, 128, 4096, 0, False),
        (64, 8192, 77, 4096, 0, False),
        (64, 65_536, 3, 32_768, 0, False),
        (256, 152_064, 1, 1024, 0, False),
        (64, 8192, 128, 4096, 1, True),
        (64, 32_768, 9, 16_384, 0, True),
        (1, 2, 2**25 + 1, 1, 0, True),
        (65_536, 4, 64, 2, 0, True),
    ):
        yield Workload(
            "batch_gather",
            f"fp16 [{batch_size}, {row_count}, {width}], {index_count} each"
            + ", unaligned" * offset,
            partial(
                _create_gather_input,
                scale_size(batch_size, scale),
                row_count,
                width,
                index_count,
                offset,
            ),
            serveops.batch_gather,
            [
                *create_torch_baselines(torch_ops.batch_gather),
                Baseline("index_select", torch_ops.batch_gather_by_rows),
            ],
            reads_per_write=1 + 4 / width,
            runs_on_cpu=batch_size * row_count * width < 2**28,
            is_edge_case=is_edge_case,
        )
    yield Workload(
        "gather_last_token",
        "64 sequences, bf16 x 4096",
        partial(_create_packed_sequences, scale_size(64, scale)),
        serveops.gather_last_token,
        create_torch_baselines(torch_ops.gather_last_token),
        reads_per_write=1,
    )
