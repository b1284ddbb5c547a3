"""vLLM's `Sampler`, set up as its model runner does, with a request for each row.

Only the methods that match a serveops op are timed, without the runner's bookkeeping.
"""

import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from serveops.bench.sampler_input import SamplerInput, Settings
from serveops.bench.workload import Baseline, Function

_MODULE = "vllm.v1.worker.gpu.sample.sampler"


def _create_sampler(
    logits: Any, requests: list[dict[str, Any]], history: tuple[Any, ...] = ()
) -> Any:
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # FlashInfer is a separate baseline.
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.states import RequestState

    batch_size, vocab_size = logits.shape
    history_length = history[0].shape[1] if history else 1
    state = RequestState(batch_size, history_length, batch_size, 0, vocab_size, logits.device)
    if history:
        state.all_token_ids.gpu.copy_(history[0])
        state.prompt_len.np[:], state.prefill_len.np[:] = (lens.tolist() for lens in history[1:])
        state.apply_staged_writes()
    sampler = Sampler(VllmConfig(), batch_size, vocab_size, logits.device, state)
    for slot, request in enumerate(requests):
        sampler.add_request(slot, SamplingParams(seed=slot, **request))
    sampler.apply_staged_writes()
    return sampler


def _create_requests(settings: Settings, batch_size: int) -> list[dict[str, Any]]:
    columns = [settings.get_row_values(name, batch_size) for name in settings._fields]
    return [dict(zip(settings._fields, row, strict=True)) for row in zip(*columns, strict=True)]


def _create_row_mapping(logits: Any) -> dict[str, Any]:
    """Returns the keyword arguments that map row i of `logits` to request i."""
    slots = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
    return {
        "expanded_idx_mapping": slots,
        "idx_mapping": slots,
        "idx_mapping_np": np.arange(len(logits)),
        "pos": slots.long(),
        "input_ids": slots,
        "expanded_local_pos": torch.zeros_like(slots),
        "seq_lens_upper_bound_np": np.arange(len(logits)) + 1,
    }


def _create_sample_function(first_input: SamplerInput) -> Function:
    sampler = _create_sampler(
        first_input.logits, _create_requests(first_input.settings, len(first_input.logits))
    )
    sample = partial(sampler.sample, **_create_row_mapping(first_input.logits))
    return lambda inputs: sample(inputs.masked_logits, pos=next(inputs.steps))[0]


def _create_logprob_function(
    logits: Any, tokens: Any, k: int, top_k: int, top_p: float
) -> Function:
    sampler = _create_sampler(logits, _create_requests(Settings(1.0, top_k, top_p), len(logits)))
    apply_filters = partial(sampler.apply_sampling_params, **_create_row_mapping(logits))
    from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores

    def compute_logprobs(logits: Any, tokens: Any, k: int, *filters: float) -> tuple[Any, ...]:
        ids, logprobs, ranks, *_ = compute_topk_scores(apply_filters(logits), k, tokens)
        return logprobs[:, 0], ranks, ids[:, 1:], logprobs[:, 1:]

    return compute_logprobs


def _create_penalty_function(
    penalties: dict[str, float], is_in_place: bool, logits: Any, *history: Any
) -> Function:
    """Returns a function that applies `penalties` to logits with vLLM's sampler.

    vLLM counts the history when a request is added, so the timed call reads only the counts.
    """
    request = {f"{name}_penalty": value for name, value in penalties.items()}
    sampler = _create_sampler(logits, [request] * len(logits), history)
    row_mapping = _create_row_mapping(logits)
    if not is_in_place:
        return lambda logits, *history: sampler.apply_sampling_params(logits, **row_mapping)
    context = SimpleNamespace(**row_mapping)
    return lambda logits, *history: sampler.penalties_state.apply(logits, context)


_create_baseline = partial(Baseline, "vLLM", devices=("cuda",), module=_MODULE, is_factory=True)
SAMPLE, TOP_LOGPROBS = (
    _create_baseline(_create_sample_function),
    _create_baseline(_create_logprob_function),
)


def create_penalty_baseline(penalties: dict[str, float], is_in_place: bool) -> Baseline:
    return _create_baseline(partial(_create_penalty_function, penalties, is_in_place))
