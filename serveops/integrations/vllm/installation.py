"""Replaces and restores the samplers of a model runner. Importing this imports vLLM."""

from typing import Any

from vllm.v1.worker.gpu.sample.sampler import Sampler as UpstreamSampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import (
    RejectionSampler as UpstreamRejectionSampler,
)

from serveops.integrations.vllm.drafter import install_draft_sampler, uninstall_draft_sampler
from serveops.integrations.vllm.rejection_sampler import RejectionSampler
from serveops.integrations.vllm.sampler import Sampler


def get_unsupported_feature(runner: Any) -> str | None:
    """Returns an engine option that needs vLLM's own sampler.

    No request parameter needs it, so other requests never change a seeded request's tokens.
    """
    sampler, rejection_sampler = runner.sampler, runner.rejection_sampler
    if type(sampler) is not UpstreamSampler:
        return type(sampler).__name__
    features = {
        "use_fp64_gumbel": sampler.use_fp64_gumbel,
        "enable_trace_replay": sampler.trace_replay_state is not None,
    }
    if rejection_sampler is not None:
        if type(rejection_sampler) is not UpstreamRejectionSampler:
            return type(rejection_sampler).__name__
        method = runner.speculative_config.rejection_sample_method
        features |= {
            f"rejection_sample_method={method}": method != "standard",
            "enable_adaptive_verification": rejection_sampler.enable_adaptive_verification,
            "draft_sample_method=probabilistic": runner.speculator.draft_logits is not None,
        }
    return next((name for name, is_used in features.items() if is_used), None)


def install_sampler(runner: Any) -> None:
    """Converts the samplers of `runner` in place, because the runner shares their tables.

    No request may be running.
    """
    Sampler.convert_in_place(runner.sampler)
    if runner.rejection_sampler is not None:
        runner.rejection_sampler.__class__ = RejectionSampler
        install_draft_sampler(runner.speculator, runner.sampler)


def uninstall_sampler(runner: Any) -> None:
    """Reverses `install_sampler`, if it was called."""
    if not isinstance(runner.sampler, Sampler):
        return
    runner.sampler.__class__ = UpstreamSampler
    if runner.rejection_sampler is not None:
        runner.rejection_sampler.__class__ = UpstreamRejectionSampler
        uninstall_draft_sampler(runner.speculator)
