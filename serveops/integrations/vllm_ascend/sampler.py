"""The replacements for three methods of vllm-ascend's V1 sampler. Importing this imports vLLM."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.logits_processor import (
    LogitBiasLogitsProcessor,
    MinPLogitsProcessor,
    MinTokensLogitsProcessor,
)
from vllm_ascend.ascend_config import get_ascend_config

import serveops
from serveops.integrations.common.generators import advance_generator
from serveops.sampling import MAX_LOGPROBS


def install_sampler(sampler_class: Any) -> None:
    """Patches `sampler_class` in place. Each replacement gets its upstream method as a fallback."""
    sampler_class.sample = functools.partialmethod(_sample_tokens, sampler_class.sample)
    sampler_class.apply_penalties = staticmethod(
        functools.partial(_apply_penalties, sampler_class.apply_penalties)
    )
    sampler_class.gather_logprobs = staticmethod(
        functools.partial(_gather_logprobs, sampler_class.gather_logprobs)
    )


def _is_option_enabled(name: str) -> bool:
    """Whether the vllm-ascend option `name` exists and is set.

    For example, release 0.25 removed `enable_async_exponential`.
    """
    return getattr(get_ascend_config(), name, False)


def _sample_tokens(
    self: Any,
    upstream_method: Callable[..., Any],
    logits: torch.Tensor,
    sampling_metadata: Any,
    logprobs_mode_override: str | None = None,
) -> Any:
    batch = sampling_metadata
    processors = batch.logitsprocs.argmax_invariant
    needs_logprobs = batch.max_num_logprobs is not None or batch.logprob_token_ids
    logprobs_mode = logprobs_mode_override or self.logprobs_mode
    if (
        batch.all_greedy
        or _is_option_enabled("enable_reduce_sample")
        or _is_option_enabled("enable_async_exponential")
        or (needs_logprobs and logprobs_mode.startswith("processed"))
        or any(type(processor) is not MinPLogitsProcessor for processor in processors)
    ):
        return upstream_method(self, logits, batch, logprobs_mode_override)

    tokens = serveops.sample(
        logits,
        *_get_seeds_and_steps(batch.generators, logits),
        temperature=batch.temperature,
        top_k=0 if batch.top_k is None else batch.top_k,
        top_p=1.0 if batch.top_p is None else batch.top_p,
        min_p=next((processor.min_p for processor in processors if processor.min_p_count), 0.0),
    )
    # A row with a NaN or +inf gives -1, and vLLM needs an id. An argmax reads every row again.
    if _has_token_constraints(batch):
        return tokens.where(tokens >= 0, logits.argmax(1)), None
    return tokens.clamp_min_(0), None


def _has_token_constraints(batch: Any) -> bool:
    """Returns whether a request of this step may force a token with +inf, or forbid token 0."""
    if batch.allowed_token_ids_mask is not None or batch.bad_words_token_ids:
        return True
    return any(
        type(processor) not in (LogitBiasLogitsProcessor, MinTokensLogitsProcessor)
        or getattr(processor, "biases", None)
        or getattr(processor, "min_toks", None)
        for processor in batch.logitsprocs.non_argmax_invariant
    )


def _get_seeds_and_steps(generators: dict[int, Any], logits: torch.Tensor) -> tuple[Any, Any]:
    """Returns `seeds` and `steps` for `sample`, from the seeded rows' `generators`.

    Unseeded rows use the device's generator, which has the same seed on every rank.
    """
    device_generator = torch.get_device_module("npu").default_generators[logits.device.index]
    seed, step = advance_generator(device_generator)
    # The multiplication separates the unseeded rows' seeds from the small seeds that users choose.
    seed = (seed + 1) * 0x9E3779B97F4A7C15 % 2**63
    if not generators:
        return seed, step
    seeds = np.arange(len(logits), dtype=np.uint64) + np.uint64(seed)
    steps = np.full(len(logits), step)
    for row, generator in generators.items():
        seeds[row], steps[row] = advance_generator(generator)
    return seeds.view(np.int64), steps


def _apply_penalties(
    upstream_method: Callable[..., Any],
    logits: torch.Tensor,
    sampling_metadata: Any,
    output_token_ids: list[list[int]],
) -> torch.Tensor:
    batch = sampling_metadata
    if _is_option_enabled("enable_reduce_sample"):
        return upstream_method(logits, batch, output_token_ids)
    if batch.no_penalties:
        return logits
    # vLLM pads prompts with an id outside the vocabulary, which `apply_penalties_` ignores.
    prompt_ids, row_count = batch.prompt_token_ids, len(logits)
    padded_output_ids = np.full((row_count, max(map(len, output_token_ids), default=0)), -1)
    for padded_row, output_ids in zip(padded_output_ids, output_token_ids, strict=True):
        padded_row[: len(output_ids)] = output_ids
    history = torch.cat(
        [prompt_ids, torch.from_numpy(padded_output_ids).to(logits.device, non_blocking=True)], 1
    )
    return serveops.apply_penalties_(
        logits,
        history,
        np.full(row_count, prompt_ids.shape[1]),
        np.full(row_count, history.shape[1]),
        repetition=batch.repetition_penalties,
        frequency=batch.frequency_penalties,
        presence=batch.presence_penalties,
    )


def _gather_logprobs(
    upstream_method: Callable[..., Any],
    logprobs: torch.Tensor,
    num_logprobs: int,
    token_ids: torch.Tensor,
) -> Any:
    if num_logprobs > MAX_LOGPROBS or _is_option_enabled("enable_reduce_sample"):
        return upstream_method(logprobs, num_logprobs, token_ids)
    result = serveops.top_logprobs(logprobs, token_ids, num_logprobs)
    ids = torch.cat([token_ids[:, None], result.top_ids], 1).clamp_(min=0)
    # In the `_logits` modes, `logprobs` holds logits, which must be returned unnormalized.
    return LogprobsTensors(ids.int(), serveops.batch_gather(logprobs, ids), result.ranks)
