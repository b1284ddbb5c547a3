"""vllm-ascend's functions, as its model runners call them.

Releases up to 0.26 have the V1 runner's package `vllm_ascend.sample`. 0.35 has only the V2 runner.
"""

import importlib
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from serveops.bench.baselines.torch_npu_sampling import create_filter_tensors, has_npu_filters
from serveops.bench.distribution_check import follows_distribution
from serveops.bench.sampler_input import SamplerInput, Settings
from serveops.bench.workload import Arguments, Baseline, Function
from serveops.integrations.vllm_ascend import has_v1_runner, patch_targets

_create_baseline = partial(
    Baseline, "vllm-ascend", devices=("npu",), module="vllm_ascend", is_factory=True
)


@cache
def _import_engine_module(name: str) -> Any:
    """Imports `vllm_ascend.<name>` under the default configuration, which its functions read."""
    from vllm.config import VllmConfig
    from vllm_ascend.ascend_config import init_ascend_config

    init_ascend_config(VllmConfig())
    return importlib.import_module(f"vllm_ascend.{name}")


def _create_v1_sampler(first_input: SamplerInput) -> Function:
    module = _import_engine_module("sample.sampler")
    if first_input.settings.temperature == 0:
        return lambda inputs: module.AscendSampler.greedy_sample(inputs.masked_logits.float())
    top_k, top_p = create_filter_tensors(first_input)
    sample_tokens = module.AscendTopKTopPSampler().forward_native
    return lambda inputs: sample_tokens(inputs.masked_logits.float(), {}, top_k, top_p)[0]


def _create_v2_sampler(first_input: SamplerInput) -> Function:
    apply_filters = _import_engine_module("worker.v2.sample.apply_top_k_top_p").apply_top_k_top_p
    kernels = _import_engine_module("ops.triton.sample.categorical_sample")
    top_k, top_p = create_filter_tensors(first_input)
    batch_size, device = len(first_input.logits), first_input.logits.device
    slots = torch.arange(batch_size, dtype=torch.int32, device=device)
    temperature = torch.full((batch_size,), first_input.settings.temperature, device=device)

    def sample_tokens(inputs: SamplerInput) -> Tensor:
        logits = inputs.masked_logits
        if top_k is not None or top_p is not None:
            logits = apply_filters(logits.float(), top_k, top_p)
        arguments = logits, slots, temperature, inputs.seeds, next(inputs.steps)
        return kernels.categorical_sample(*arguments, apply_temperature=False, is_drafting=False)

    return sample_tokens


def _create_sampler(first_input: SamplerInput) -> Function:
    return (_create_v1_sampler if has_v1_runner() else _create_v2_sampler)(first_input)


def _are_both_samplers_correct(
    actual_tokens: Tensor, baseline_tokens: Tensor, arguments: Arguments
) -> bool:
    """Whether both token tensors follow the distribution, the baseline's in either filter order.

    vllm-ascend 0.26 takes `top_p` as a fraction of the whole row, which is the joint order.
    """
    (inputs,) = arguments
    return follows_distribution(actual_tokens, inputs) and (
        follows_distribution(baseline_tokens, inputs)
        or follows_distribution(baseline_tokens, inputs, "joint")
    )


def create_sample_baselines(settings: Settings) -> list[Baseline]:
    baseline = _create_baseline(_create_sampler, comparator=_are_both_samplers_correct)
    return [baseline] if has_npu_filters(settings) else []


def _create_mask_function(*arguments: Any) -> Function:
    layer = _import_engine_module("ops.vocab_parallel_embedding").AscendVocabParallelEmbedding
    [method_name] = patch_targets.get_embedding_target().signatures
    return partial(getattr(layer, method_name), None)  # The method does not use `self`.


MASK_IDS = _create_baseline(_create_mask_function)


def _create_penalty_function(
    penalties: dict[str, float], logits: Tensor, token_ids: Tensor, prompt_lens: Tensor, _: Tensor
) -> Function:
    """Returns a function that applies `penalties` with vllm-ascend's kernels.

    All `prompt_lens` must be equal, and `token_ids` must have no padding.
    """
    _import_engine_module("ops.triton.triton_utils").init_device_properties_triton()
    batch_size, device, prompt_len = len(logits), logits.device, int(prompt_lens[0])
    prompt, output = token_ids[:, :prompt_len].contiguous(), token_ids[:, prompt_len:].contiguous()
    repetition, frequency, presence = (
        torch.full((batch_size,), penalties[name], device=device)
        for name in ("repetition", "frequency", "presence")
    )
    if has_v1_runner():
        apply_v1 = _import_engine_module("ops.triton.penalty").apply_penalties_triton
        return lambda logits, *_: apply_v1(logits, prompt, output, presence, frequency, repetition)

    # The V2 runner keeps these two tables up to date, which is not timed.
    zeros, ones = torch.zeros(logits.shape, dtype=torch.int32), torch.ones_like(output.cpu()).int()
    output_counts = zeros.scatter_add(1, output.cpu(), ones).to(device)
    in_prompt = zeros.scatter(1, prompt.cpu(), 1).view(batch_size, -1, 32)
    prompt_bitmask = (in_prompt << torch.arange(32)).sum(-1).int().to(device)
    slots = torch.arange(batch_size, dtype=torch.int32, device=device)
    draft_ids = draft_positions = torch.zeros_like(slots)
    settings = repetition, frequency, presence
    apply_v2 = _import_engine_module("worker.v2.sample.penalties").apply_penalties

    def apply_penalties(logits: Tensor, *history: Tensor) -> Tensor:
        apply_v2(
            logits, slots, draft_ids, draft_positions, *settings, prompt_bitmask, output_counts
        )
        return logits

    return apply_penalties


def create_penalty_baseline(penalties: dict[str, float]) -> Baseline:
    return _create_baseline(partial(_create_penalty_function, penalties))
