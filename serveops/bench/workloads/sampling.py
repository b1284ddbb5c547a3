"""Workloads for `sample` and `top_logprobs`."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import serveops
from serveops.bench.baselines import (
    flashinfer_sampling,
    torch_npu_sampling,
    torch_sampling,
    vllm_ascend_ops,
    vllm_sampling,
)
from serveops.bench.distribution_check import are_both_samplers_correct
from serveops.bench.logits import VOCAB_SIZE, create_logits
from serveops.bench.sampler_input import (
    SAMPLE_COUNT,
    Request,
    SamplerInput,
    Settings,
    create_sampler_input,
    sample_with_serveops,
)
from serveops.bench.workload import (
    Arguments,
    Baseline,
    Workload,
    create_torch_baselines,
    format_dtype,
    has_equal_values,
    scale_size,
)

_MIN_MODEL_ROW_COUNT = 16  # Batch 1 rotates among this many rows, which fit a GPU's L2.
_TOP_K_TOP_P = Settings(top_k=50, top_p=0.9)
TOP_P_REQUESTS = {
    "top-p 0.9": Request(Settings(top_p=0.9)),
    "top-p 0.95": Request(Settings(top_p=0.95)),
    "top-p 0.9, model logits": Request(Settings(top_p=0.9), "model"),
    "top-p 0.95, model logits": Request(Settings(top_p=0.95), "model"),
}
_COMMON_REQUESTS = {
    "greedy": Request(Settings(temperature=0.0)),
    "unfiltered": Request(),
    "top-k 50, top-p 0.9": Request(_TOP_K_TOP_P),
    **TOP_P_REQUESTS,
}
_EDGE_CASE_REQUESTS = {
    "top-k 64": Request(Settings(top_k=64)),
    "top-p 0.5": Request(Settings(top_p=0.5)),
    "top-k 256, top-p 0.9": Request(Settings(top_k=256, top_p=0.9)),
    "top-k 1,024, top-p 0.9": Request(Settings(top_k=1024, top_p=0.9)),
    "top-k 50,000, top-p 0.9": Request(Settings(top_k=50_000, top_p=0.9)),
    "min-p 0.06": Request(Settings(min_p=0.06)),
    "a mix, some with top-k 1,000": Request(
        Settings(top_k=(1000, VOCAB_SIZE, 50, 20), top_p=(1.0, 0.9, 0.95, 0.8))
    ),
    "bitmask of 1%": Request(allowed_fraction=0.01),
    "bitmask, min-p, top-k 500, top-p 0.9": Request(
        Settings(top_k=500, top_p=0.9, min_p=1e-3), allowed_fraction=0.5
    ),
    "rows, pinned tables": Request(active_row_fraction=1.0),
    "rows, pinned tables, top-k 50, top-p 0.9": Request(_TOP_K_TOP_P, active_row_fraction=1.0),
    "rows, 3 in 4 are padding": Request(active_row_fraction=0.25),
    "top-p 0.1, normal logits": Request(Settings(top_p=0.1), "normal"),
    "top-p 0.001, nearly flat logits": Request(Settings(top_p=0.001), "nearly flat"),
    "top-p 0.9, sorted logits": Request(Settings(top_p=0.9), "sorted"),
    "top-p 0.9, odd vocabulary": Request(Settings(top_p=0.9), "odd"),
    "top-k 500, most logits at the dtype's minimum": Request(Settings(top_k=500), "masked"),
}
DTYPES_AND_BATCHES = list(itertools.product((torch.float32, torch.bfloat16), (1, 64, 256)))


def _sample_with_torch(inputs: SamplerInput) -> Tensor:
    return torch_sampling.sample(inputs.masked_logits, *inputs.settings[:3])


def _sample_with_numpy(inputs: SamplerInput) -> Tensor:
    return torch_sampling.sample_with_numpy(inputs.masked_logits, *inputs.settings[:3])


def _create_sample_baselines(request: Request) -> list[Baseline]:
    if 0 < request.active_row_fraction < 1:
        return []  # No baseline supports padding rows.
    baselines = [Baseline("torch", _sample_with_torch)]
    if request.settings.temperature == 0 or request in TOP_P_REQUESTS.values():
        baselines.append(Baseline("NumPy", _sample_with_numpy, devices=("cpu",)))
    return [
        *baselines,
        *flashinfer_sampling.create_baselines(request.settings),
        vllm_sampling.SAMPLE,
        *torch_npu_sampling.create_baselines(request.settings),
        *vllm_ascend_ops.create_sample_baselines(request.settings),
    ]


def create_sample_workload(
    name: str, request: Request, batch_size: int, dtype: torch.dtype, scale: float
) -> Workload:
    row_count = scale_size(batch_size, scale)
    model_input_count = math.ceil(_MIN_MODEL_ROW_COUNT / row_count)
    return Workload(
        "sample",
        f"{name}, {format_dtype(dtype)}",
        partial(create_sampler_input, request, row_count, dtype),
        sample_with_serveops,
        _create_sample_baselines(request),
        read_bytes=row_count * VOCAB_SIZE * dtype.itemsize,
        comparator=are_both_samplers_correct,
        compared_call_count=math.ceil(SAMPLE_COUNT / row_count),
        min_input_count=model_input_count if request.distribution == "model" else 1,
        batch_size=batch_size,
        runs_on_cpu=batch_size <= 64 and dtype == torch.float32 and not request.active_row_fraction,
        runs_on_npu=not request.active_row_fraction,  # Pinned tables need CUDA.
        is_edge_case=name in _EDGE_CASE_REQUESTS,
        suite="top-p" if request in TOP_P_REQUESTS.values() else "",
    )


def _create_logprob_input(settings: Settings, batch_size: int, dtype: torch.dtype) -> Arguments:
    logits = create_logits("Zipf", batch_size, dtype)
    return logits, serveops.sample(logits, 0, 0, top_k=20), 20, settings.top_k, settings.top_p


def _call_top_logprobs(logits: Tensor, tokens: Tensor, k: int, top_k: int, top_p: float) -> Any:
    return serveops.top_logprobs(logits, tokens, k, top_k=top_k, top_p=top_p)


def _create_logprob_workload(
    name: str, batch_size: int, dtype: torch.dtype, scale: float
) -> Workload:
    settings, row_count = _COMMON_REQUESTS[name].settings, scale_size(batch_size, scale)
    eager, compiled = create_torch_baselines(torch_sampling.top_logprobs)
    return Workload(
        "top_logprobs",
        f"k = 20, {name.replace('unfiltered', 'no filter')}, {format_dtype(dtype)}",
        partial(_create_logprob_input, settings, row_count, dtype),
        _call_top_logprobs,
        # With a filter, compiled code would spend its time in the same sort or top-k.
        [eager, *[compiled] * (name == "unfiltered"), vllm_sampling.TOP_LOGPROBS],
        read_bytes=row_count * VOCAB_SIZE * dtype.itemsize,
        # Baselines keep or drop all the ties at the top-p boundary, and bfloat16 has many.
        comparator=partial(has_equal_values, atol=1e-3 if dtype == torch.float32 else 1e-2),
        batch_size=batch_size,
        runs_on_cpu=batch_size <= 64 and dtype == torch.float32,
        is_edge_case=name == "top-p 0.9",
    )


def generate_workloads(scale: float) -> Iterator[Workload]:
    for dtype, batch_size in DTYPES_AND_BATCHES:
        for name, request in (_COMMON_REQUESTS | _EDGE_CASE_REQUESTS).items():
            if name in _COMMON_REQUESTS or batch_size <= 64 or name == "top-k 64":
                yield create_sample_workload(name, request, batch_size, dtype, scale)
        for name in ("unfiltered", "top-k 50, top-p 0.9", "top-p 0.9"):
            yield _create_logprob_workload(name, batch_size, dtype, scale)
