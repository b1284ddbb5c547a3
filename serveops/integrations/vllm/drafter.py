"""Samples a draft model's tokens with the target's noise. Importing this imports vLLM.

vLLM's drafters take an argmax, which predicts a sampled token poorly. Gumbel noise depends only on
the seed, the position and the token id, so a drafter that adds the same noise to similar logits
usually selects the target's token. Verification is unchanged, and so is the text.
"""

import functools
from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

import serveops
from serveops.integrations.common.vllm_worker import warn_of_fallback
from serveops.integrations.vllm.patch_targets import SPECULATOR

# These methods condition each draft on the previous drafts, and sample it in `sample_draft`.
_AUTOREGRESSIVE_METHODS = ("draft_model", "eagle", "eagle3", "mtp")


def install_draft_sampler(speculator: Any, sampler: Any) -> None:
    """Replaces `speculator.sample_draft` if its method is in `_AUTOREGRESSIVE_METHODS`.

    Must run before graph capture.
    """
    if not isinstance(speculator, DraftModelSpeculator):
        return
    if speculator.method not in _AUTOREGRESSIVE_METHODS:
        return
    if speculator.speculative_config.use_local_argmax_reduction:
        warn_of_fallback("greedy drafts", "use_local_argmax_reduction does not gather the logits")
    elif cause := SPECULATOR.get_incompatibility_reason():
        warn_of_fallback("greedy drafts", cause)
    else:
        tables = sampler.enable_device_tables()
        speculator.sample_draft = functools.partial(_sample_draft, speculator, tables)


def uninstall_draft_sampler(speculator: Any) -> None:
    if has_draft_sampler(speculator):
        del speculator.sample_draft


def has_draft_sampler(speculator: Any) -> bool:
    return speculator is not None and "sample_draft" in vars(speculator)


def _sample_draft(
    speculator: Any,
    tables: dict[str, torch.Tensor],
    hidden_states: torch.Tensor,
    sample_src_positions: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seeds: torch.Tensor,
    draft_step: torch.Tensor,
    draft_logits: None,
    spec_step_idx: int = 0,
    num_steps: int = 1,
) -> torch.Tensor:
    """Samples each request's next draft with the target's seed, position and filters.

    Every input tensor has a fixed address, so a graph can capture this function.
    """
    tokens = serveops.sample(
        # A model with a reduced vocabulary scatters logits to target ids, which the noise hashes.
        speculator.compute_draft_logits(hidden_states, spec_step_idx),
        seeds,
        sample_src_positions,
        temperature=temperature,
        top_k=tables["top_k"],
        top_p=tables["top_p"],
        min_p=tables["min_p"],
        rows=idx_mapping,
    )
    # A padding row or a row with a NaN gives -1, and the drafter's embedding indexes with it.
    return tokens.clamp_min_(0)
