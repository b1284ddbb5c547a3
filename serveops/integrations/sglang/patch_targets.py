"""The SGLang signatures and fields that the plugin needs. Imports neither SGLang nor torch."""

import ast
import re
from importlib import metadata

from serveops.integrations.common.signature_check import PatchTarget, find_incompatibility

TESTED_RELEASES = ((1, 0),)

REGISTRY = PatchTarget(
    "sglang.srt.layers.sampler", None, {"register_sampler_backend": ("backend", "factory")}
)
SAMPLER = PatchTarget(
    REGISTRY.module,
    "Sampler",
    {
        "__init__": ("self",),
        "forward": (
            *("self", "logits_output", "sampling_info", "return_logprob", "top_logprobs_nums"),
            *("token_ids_logprobs", "positions", "logprob_logits"),
        ),
        "_sync_token_ids_across_tp": ("self", "batch_next_token_ids", "sampling_info"),
        "_build_sampling_mask_output": (
            *("self", "batch_next_token_ids", "sampling_mask_capture", "support_capture_indices"),
        ),
    },
)
LOGPROB_PROCESSOR = PatchTarget(
    "sglang.srt.layers.logprob_processor",
    "OutputLogprobProcessor",
    {
        "compute_logprobs": (
            *("self", "logprobs", "top_logprobs_nums", "token_ids_logprobs"),
            "batch_next_token_ids",
        )
    },
)
VERIFIER = PatchTarget(
    "sglang.srt.speculative.eagle_utils",
    None,
    {
        "eagle_sample": (
            *("verify_input", "batch", "logits_output", "logits", "sampling_info", "watermark"),
            *("uno_target_max_top_k", "simulated_acc_len", "simulated_acc_len_rng"),
            *("sparse_bonus_argmax", "local_keys"),
        ),
        "_verify_outputs": ("rows", "bs", "depth", "device", "packed", "init"),
    },
)
SEED_POOL = PatchTarget(
    "sglang.srt.sampling.sampling_params_pool", None, {"_any_row_with_seed": ("has_seed", "top_ks")}
)
SAMPLING_ROWS = PatchTarget(SEED_POOL.module, "SamplingRows", {})

# The per-request state of a step. The plugin would silently ignore a new filter.
_KNOWN_SAMPLING_FIELDS = {
    # Passed to the serveops ops.
    *("temperatures", "top_ks", "top_ps", "min_ps", "sampling_seeds", "facts"),
    # Applied by SGLang before its sampler.
    *("penalties", "logit_bias", "watermark"),
}


def get_version() -> str:
    return metadata.version("sglang")


def is_tested_release() -> bool:
    release = tuple(map(int, re.findall(r"\d+", get_version())[:2]))
    return release in TESTED_RELEASES and "dev" not in get_version()


def get_sampler_incompatibility() -> str | None:
    """Returns why the installed SGLang must keep its sampler, as far as its source shows."""
    if reason := find_incompatibility(REGISTRY, SAMPLER, LOGPROB_PROCESSOR, SAMPLING_ROWS):
        return reason
    fields = {
        ast.unparse(statement.target)
        for statement in SAMPLING_ROWS.parse_statements()
        if isinstance(statement, ast.AnnAssign)
    }
    if changed_fields := sorted(fields ^ _KNOWN_SAMPLING_FIELDS):
        return f"SamplingRows has added or removed the fields {', '.join(changed_fields)}"
    return None


def get_verification_incompatibility() -> str | None:
    return find_incompatibility(VERIFIER, SEED_POOL)
