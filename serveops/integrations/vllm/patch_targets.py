"""The vLLM signatures and fields that the plugin needs. Imports neither vLLM nor torch."""

import ast
import re
from importlib import metadata

from serveops.integrations.common.signature_check import PatchTarget, find_incompatibility

TESTED_RELEASES = ((0, 35), (0, 36))
_WORKER = "vllm.v1.worker.gpu"

# Each `__init__` is listed because a new option could change what the replaced methods must do.
EMBEDDING = PatchTarget(
    "vllm.model_executor.layers.vocab_parallel_embedding",
    "VocabParallelEmbedding",
    {
        "__init__": (
            *("self", "num_embeddings", "embedding_dim", "params_dtype", "org_num_embeddings"),
            *("padding_size", "quant_config", "prefix", "disable_tp", "reduce_results"),
            *("quant_method", "parallel_group"),
        ),
        "forward": ("self", "input_"),
    },
)
RUNNER = PatchTarget(
    f"{_WORKER}.model_runner",
    "GPUModelRunner",
    {"sample": ("self", "hidden_states", "input_batch", "grammar_output")},
)
SAMPLER = PatchTarget(
    f"{_WORKER}.sample.sampler",
    "Sampler",
    {
        "__init__": (
            *("self", "vllm_config", "max_num_reqs", "vocab_size", "device", "req_states"),
            *("logprobs_mode", "num_speculative_tokens", "use_fp64_gumbel"),
            *("enable_trace_replay", "return_sampling_mask", "custom_logits_processors"),
        ),
        "__call__": ("self", "logits", "input_batch"),
        "add_request": ("self", "req_idx", "sampling_params"),
        "apply_staged_writes": ("self",),
        "get_logprobs_dims": ("self", "idx_mapping_np"),
    },
)
REJECTION_SAMPLER = PatchTarget(
    f"{_WORKER}.spec_decode.rejection_sampler",
    "RejectionSampler",
    {
        "__call__": ("self", "logits", "input_batch", "draft_logits"),
        "_verify": (
            *("self", "logits", "draft_logits", "draft_sampled", "pos", "cu_num_logits"),
            *("idx_mapping", "idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos"),
            "seq_lens_upper_bound_np",
        ),
        "_get_logprobs_tensors": (
            *("self", "sampled", "num_sampled", "logits", "cu_num_logits", "cu_num_logits_np"),
            *("expanded_idx_mapping", "logprobs_dims"),
        ),
    },
)
SPECULATOR = PatchTarget(
    f"{_WORKER}.spec_decode.speculator",
    "DraftModelSpeculator",
    {
        "compute_draft_logits": ("self", "hidden_states", "spec_step_idx"),
        "sample_draft": (
            *("self", "hidden_states", "sample_src_positions", "idx_mapping", "temperature"),
            *("seeds", "draft_step", "draft_logits", "spec_step_idx", "num_steps"),
        ),
    },
)
LM_HEAD_TARGETS = (
    PatchTarget(
        "vllm.model_executor.layers.logits_processor",
        "LogitsProcessor",
        {"_apply_head": ("self", "lm_head", "hidden_states", "embedding_bias")},
    ),
    RUNNER._replace(signatures={"on_target_weights_replaced": ("self",)}),
)
SAMPLING_PARAMS = PatchTarget("vllm.sampling_params", "SamplingParams", {})

# The public fields of `SamplingParams`. The plugin would silently ignore a new sampling stage.
_KNOWN_SAMPLING_PARAMETERS = {
    # Passed to the serveops ops.
    *("temperature", "top_k", "top_p", "min_p", "seed", "logprobs", "logprob_token_ids"),
    # Applied by vLLM's processors, before the serveops ops.
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens", "logit_bias"),
    *("allowed_token_ids", "bad_words", "thinking_token_budget", "structured_outputs"),
    "extra_args",
    # Need an engine option under which the plugin falls back.
    *("watermarking", "trace_decode_token_ids"),
    # Not read by the sampler.
    *("n", "stop", "stop_token_ids", "ignore_eos", "max_tokens", "repetition_detection"),
    *("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start", "flat_logprobs"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens", "output_kind"),
    *("include_stop_str_in_output", "stream_interval", "skip_clone", "output_text_buffer_length"),
    *("skip_reading_prefix_cache", "routed_experts_prompt_start"),
}


def get_version() -> str:
    return metadata.version("vllm")


def is_tested_release() -> bool:
    """Whether the installed vLLM is a release that the plugin was tested with.

    A development build carries the previous release's number, so it counts as untested.
    """
    return _get_release() in TESTED_RELEASES and "dev" not in get_version()


def get_sampler_incompatibility() -> str | None:
    """Returns why the installed vLLM must keep its sampler, based on its version and source."""
    if _get_release() < TESTED_RELEASES[0]:
        oldest_release = ".".join(map(str, TESTED_RELEASES[0]))
        return (
            f"the V2 model runner of vLLM {oldest_release} or later is required, "
            f"got {get_version()}"
        )
    return (
        find_incompatibility(RUNNER, SAMPLER, REJECTION_SAMPLER, SAMPLING_PARAMS)
        or _find_unknown_sampling_parameters()
    )


def _get_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", get_version())[:2]))


def _find_unknown_sampling_parameters() -> str | None:
    fields = [
        ast.unparse(statement.target)
        for statement in SAMPLING_PARAMS.parse_statements()
        if isinstance(statement, ast.AnnAssign)
    ]
    if not fields:
        return f"{SAMPLING_PARAMS.module} does not define the fields of SamplingParams"
    unknown_names = [
        name for name in fields if name[0] != "_" and name not in _KNOWN_SAMPLING_PARAMETERS
    ]
    return (
        f"SamplingParams has unknown parameters: {', '.join(unknown_names)}"
        if unknown_names
        else None
    )
