"""Workloads for sampler test data."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import serveops
from serveops.bench.baselines import torch_ops
from serveops.bench.workload import (
    Baseline,
    Workload,
    create_torch_baselines,
    has_equal_values,
    scale_size,
)


def _are_both_shuffles(actual: Any, baseline: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether `actual` and `baseline` both permute the values, with under 10% fixed points."""
    values = arguments[0]
    identity = torch.arange(values.shape[1], device=values.device)
    return all(
        torch.equal(values.gather(1, indices.long()), shuffled)
        and torch.zeros_like(values).scatter_(1, indices.long(), 1).all()
        and (indices == identity).float().mean() < 0.1
        for shuffled, indices in (actual, baseline)
    )


def _create_device_tensor() -> tuple[torch.Tensor]:
    return (torch.empty(1),)


def _bind_sizes(function: Callable[..., Any], *sizes: float) -> Callable[[Any], Any]:
    return lambda like: function(*sizes, like=like)


def _create_shuffle_input(batch_size: int, column_count: int) -> tuple[Any, ...]:
    return torch.randn(batch_size, column_count), 7


def generate_workloads(scale: float) -> Iterator[Workload]:
    for row_count, column_count in ((64, 152_064), (1, 9_732_097), (65_536, 149)):
        name = f"{row_count} x {column_count}"
        batch_size = scale_size(row_count, scale)
        is_edge_case = row_count != 64
        for op, sizes in (
            ("geometric_decay_logits", (batch_size, column_count, 8, 20.0)),
            ("populate_indices", (batch_size, column_count)),
        ):
            function, baseline = (
                _bind_sizes(getattr(module, op), *sizes) for module in (serveops, torch_ops)
            )
            yield Workload(
                op,
                name,
                _create_device_tensor,
                function,
                create_torch_baselines(baseline),
                comparator=partial(has_equal_values, atol=1e-8),
                is_edge_case=is_edge_case,
            )
        yield Workload(
            "shuffle_rows",
            name,
            partial(_create_shuffle_input, batch_size, column_count),
            serveops.shuffle_rows,
            [Baseline("torch", torch_ops.shuffle_rows)],  # Compiled code would call the same sort.
            reads_per_write=0.5,
            comparator=_are_both_shuffles,
            is_edge_case=is_edge_case,
        )
