"""The input that every sampler in the benchmark gets."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import serveops
from serveops.bench.logits import create_logits

# Enough tokens for `follows_distribution` to detect a missing filter or a greedy sampler.
SAMPLE_COUNT = 128


class Settings(NamedTuple):
    """The sampling settings of a batch. A tuple of values repeats cyclically over the rows."""

    temperature: float = 1.0  # 0 or 1, so that no baseline needs a pass to divide.
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: float = 0.0

    def get_row_values(self, name: str, batch_size: int) -> list[Any]:
        value = getattr(self, name)
        return (
            list(value * batch_size)[:batch_size]
            if isinstance(value, tuple)
            else [value] * batch_size
        )


class Request(NamedTuple):
    settings: Settings = Settings()
    distribution: str = "Zipf"  # The `distribution` argument of `create_logits`.
    allowed_fraction: float = 1.0  # The fraction of the tokens that `token_bitmask` allows.
    # The fraction of rows that have a request. If it is not 0, the settings are tables in pinned
    # memory, and `rows` is -1 for the other rows.
    active_row_fraction: float = 0.0


@dataclass(frozen=True)
class SamplerInput:
    logits: Tensor
    masked_logits: Tensor  # The baselines' input, so their time excludes applying the bitmask.
    seeds: Tensor
    steps: Iterator[Tensor]
    settings: Settings
    keywords: dict[str, Any]  # `settings` as keyword arguments of `serveops.sample`.


def create_sampler_input(
    request: Request, batch_size: int, dtype: torch.dtype
) -> tuple[SamplerInput]:
    logits = masked_logits = create_logits(request.distribution, batch_size, dtype)
    seeds, settings = torch.arange(batch_size), request.settings
    keywords = {
        name: torch.tensor(settings.get_row_values(name, batch_size))
        if request.active_row_fraction or isinstance(value, tuple)
        else value
        for name, value in settings._asdict().items()
    }
    if request.active_row_fraction:
        seeds = _copy_to_pinned_memory(seeds)
        keywords = {name: _copy_to_pinned_memory(table) for name, table in keywords.items()}
        rows = torch.randperm(batch_size, dtype=torch.int32)
        keywords["rows"] = rows.masked_fill(rows >= request.active_row_fraction * batch_size, -1)
    if request.allowed_fraction < 1:
        is_allowed = torch.rand(logits.shape) < request.allowed_fraction
        masked_logits = logits.masked_fill(~is_allowed, -torch.inf)
        keywords["token_bitmask"] = (
            (is_allowed.view(batch_size, -1, 32) << torch.arange(32)).sum(-1).int()
        )
    # The steps of each input start at its seed, so that rotated inputs get different noise.
    steps = (
        torch.arange(SAMPLE_COUNT)[:, None].repeat(1, batch_size)
        + torch.initial_seed() * SAMPLE_COUNT
    )
    step_cycle = itertools.cycle(steps.unbind())
    return (SamplerInput(logits, masked_logits, seeds, step_cycle, settings, keywords),)


def _copy_to_pinned_memory(table: Tensor) -> Tensor:
    """Returns a device view of pinned host memory, which is where vLLM keeps its settings."""
    array = table.cpu().pin_memory().numpy()
    view = SimpleNamespace(__cuda_array_interface__=array.__array_interface__, owner=array)
    return torch.as_tensor(view, device=table.device)


def sample_with_serveops(inputs: SamplerInput, **mode: Any) -> Tensor:
    return serveops.sample(
        inputs.logits, inputs.seeds, next(inputs.steps), **inputs.keywords, **mode
    )
