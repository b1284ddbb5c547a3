"""Decides in a starting scheduler what the plugin replaces. Importing this imports SGLang."""

import torch
from sglang.srt import runtime_context as context

import serveops
from serveops.integrations.common.startup_check import find_failure, gather_fallback_cause
from serveops.integrations.sglang import patch_targets

# The algorithms that verify through `eagle_sample` with the target's ordinary positions.
_TREE_ALGORITHMS = ("EAGLE", "EAGLE3", "FROZEN_KV_MTP", "STANDALONE", "NGRAM")


def find_sampler_fallback_cause() -> str | None:
    """Returns why this scheduler must keep SGLang's sampler. All ranks get a cause, or none."""
    cause = patch_targets.get_sampler_incompatibility() or find_failure(_check_sampler)
    return gather_fallback_cause(cause, context.get_parallel().tp_group)


def is_speculative() -> bool:
    return context.get_spec().speculative_algorithm is not None


def find_verification_fallback_cause() -> str | None:
    return patch_targets.get_verification_incompatibility() or find_failure(_check_verification)


def _check_sampler() -> None:
    device, execution = context.get_device().device, context.get_exec()
    if device not in ("cpu", "cuda"):
        raise AssertionError(f"there are no kernels for --device {device}")
    _reject_options(
        {
            "--enable-watermark": execution.features.enable_watermark,
            "--rl-on-policy-target": execution.deterministic.rl_on_policy_target is not None,
        }
    )
    serveops.load(torch.empty(0, device=device))
    if not patch_targets.is_tested_release():
        from serveops.integrations.sglang.comparison import compare_samplers

        compare_samplers(device)


def _check_verification() -> None:
    from sglang.srt.speculative.spec_utils import SIMULATE_ACC_LEN

    spec = context.get_spec()
    algorithm = spec.speculative_algorithm
    _reject_options(
        {
            f"--speculative-algorithm {algorithm}": algorithm.upper() not in _TREE_ALGORITHMS,
            "--speculative-use-rejection-sampling": spec.speculative_use_rejection_sampling,
            "--speculative-accept-threshold-single": spec.speculative_accept_threshold_single != 1,
            "--speculative-accept-threshold-acc": spec.speculative_accept_threshold_acc != 1,
            "SGLANG_SIMULATE_ACC_LEN": SIMULATE_ACC_LEN > 0,
        }
    )


def _reject_options(is_set_by_name: dict[str, bool]) -> None:
    if names := [name for name, is_set in is_set_by_name.items() if is_set]:
        raise AssertionError(f"{names[0]} is not supported")
