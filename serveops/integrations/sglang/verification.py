"""Verifies SGLang's draft chains and trees. Importing this imports SGLang.

Each node's token is sampled as if there were no drafts, and a draft is accepted if it equals its
parent's token. That keeps the target's distribution, and a seeded request's text.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.layers.dp_attention import is_dp_attention_enabled
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative import eagle_utils
from torch import Tensor

from serveops.integrations.sglang import patch_targets
from serveops.integrations.sglang.sampler import sample_tokens


def install_hooks() -> None:
    """Hooks SGLang's `eagle_sample` and replaces its `_any_row_with_seed`.

    `HookRegistry` also patches the modules that have imported a target by name.
    """
    verifier = f"{patch_targets.VERIFIER.module}.eagle_sample"
    seed_predicate = f"{patch_targets.SEED_POOL.module}._any_row_with_seed"
    HookRegistry.register(verifier, verify_drafts, HookType.AROUND)
    HookRegistry.register(seed_predicate, has_seeded_row, HookType.REPLACE)
    HookRegistry.apply_hooks()


def has_seeded_row(has_seed: np.ndarray, top_ks: np.ndarray) -> bool:
    """Whether any row has a seed and is not greedy (`top_ks` > 1).

    SGLang's version ignores seeds under speculation, because its verification changes seeded text.
    """
    return bool((has_seed & (top_ks > 1)).any())


def verify_drafts(
    eagle_sample: Callable[..., Any],
    verify_input: Any,
    batch: Any,
    logits_output: Any,
    logits: Tensor,
    sampling_info: Any,
    **options: Any,
) -> Any:
    """Returns the results of `eagle_sample`: node tokens, accepted lengths and accepted paths."""
    # SGLang's post-verify CUDA graphs pass no positions. Their requests are never seeded.
    if (
        batch.forward_mode.is_idle()
        or sampling_info.facts.all_greedy
        or verify_input.positions is None
    ):
        return eagle_sample(verify_input, batch, logits_output, logits, sampling_info, **options)
    layout = logits_output.next_token_logits_layout
    if layout is not None and layout.kind == "vocab":
        logits = logits_output.gather_vocab_shard()

    shape = request_count, node_count = len(batch.seq_lens), verify_input.draft_token_num
    rows = torch.arange(len(logits), device=logits.device) // node_count
    tokens = sample_tokens(logits, sampling_info, verify_input.positions, rows)
    # As in SGLang: ranks that accepted different drafts would block in their next collective.
    group = get_parallel().attn_tp_group if is_dp_attention_enabled() else get_parallel().tp_group
    if group.world_size > 1:
        group.broadcast(tokens, src=0)

    predictions, paths, draft_counts, _ = eagle_utils._verify_outputs(
        rows=len(logits),
        bs=request_count,
        depth=verify_input.max_tree_depth,
        device=batch.device,
        packed=False,
    )
    predictions, paths, draft_counts = eagle_utils.verify_tree_greedy_func(
        predicts=predictions,
        accept_index=paths,
        accept_token_num=draft_counts,
        candidates=verify_input.draft_token.reshape(shape),
        retrieve_index=verify_input.retrieve_index,
        retrieve_next_token=verify_input.retrieve_next_token,
        retrieve_next_sibling=verify_input.retrieve_next_sibling,
        target_predict=tokens.view(shape),
    )
    return predictions, draft_counts + 1, paths
