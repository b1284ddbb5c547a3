"""The vllm-ascend signatures that the plugin needs. Importing this imports no engine."""

from serveops import VocabShard
from serveops.integrations.common.signature_check import PatchTarget, find_incompatibility

# The method that masks the ids has the first name from vllm-ascend 0.26 on, and the second in 0.23.
EMBEDDINGS = [
    PatchTarget(
        "vllm_ascend.ops.vocab_parallel_embedding",
        "AscendVocabParallelEmbedding",
        {method: ("self", "input_", *VocabShard._fields)},
    )
    for method in ("_mask_input_for_vocab_range", "_get_masked_input_and_mask")
]
# The V1 model runner's sampler, and its base class.
V1_SAMPLER = PatchTarget(
    "vllm_ascend.sample.sampler",
    "AscendSampler",
    {"apply_penalties": ("logits", "sampling_metadata", "output_token_ids")},
)
V1_BASE_SAMPLER = PatchTarget(
    "vllm.v1.sample.sampler",
    "Sampler",
    {
        "sample": ("self", "logits", "sampling_metadata", "logprobs_mode_override"),
        "gather_logprobs": ("logprobs", "num_logprobs", "token_ids"),
    },
)


def get_embedding_target() -> PatchTarget:
    """Returns the target that matches the installed release, or else the newest one."""
    matches = (target for target in EMBEDDINGS if not target.get_incompatibility_reason())
    return next(matches, EMBEDDINGS[0])


def get_v1_sampler_incompatibility() -> str | None:
    return find_incompatibility(V1_SAMPLER, V1_BASE_SAMPLER)
