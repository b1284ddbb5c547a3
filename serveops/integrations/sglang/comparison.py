"""Compares the plugin's sampler with an untested SGLang's. Importing this imports SGLang."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import Sampler as UpstreamSampler
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts
from sglang.srt.sampling.sampling_params import TOP_K_ALL

from serveops.integrations.sglang import patch_targets
from serveops.integrations.sglang.sampler import Sampler


class Request(NamedTuple):
    temperature: float = 1.0
    top_k: int = TOP_K_ALL
    top_p: float = 1.0
    min_p: float = 0.0


# Each kept token has a probability over 0.05, so that _ROW_COUNT rows miss one in under 1e-20 runs.
_PROBABILITIES, _ROW_COUNT = (0.2, 0.4, 0.1, 0.3), 1024
# The combinations keep other tokens under any other order of the stages.
_REQUESTS = (
    Request(),
    Request(top_k=1),
    Request(top_k=2, top_p=0.5),
    Request(top_p=0.5, min_p=0.6),
    Request(temperature=0.5, top_p=0.8),
)


def make_sampling_info(
    requests: Sequence[Request], vocab_size: int, device: str, seeds: Sequence[int] | None = None
) -> SamplingBatchInfo:
    """Returns the `SamplingBatchInfo` of a batch with one row for each of `requests`."""
    temperatures, top_ks, top_ps, min_ps = zip(*requests, strict=True)
    return SamplingBatchInfo(
        vocab_size=vocab_size,
        device=device,
        temperatures=torch.tensor(temperatures, dtype=torch.float32, device=device)[:, None],
        top_ks=torch.tensor(top_ks, dtype=torch.int32, device=device),
        top_ps=torch.tensor(top_ps, dtype=torch.float32, device=device),
        min_ps=torch.tensor(min_ps, dtype=torch.float32, device=device),
        sampling_seeds=None if seeds is None else torch.tensor(seeds, device=device),
        facts=SamplingFacts.from_top_ks(
            min(top_ks), max(top_ks), need_top_p=min(top_ps) < 1, need_min_p=max(min_ps) > 0
        ),
    )


def compare_samplers(device: str) -> None:
    """Raises `AssertionError` if the two samplers differ in tokens or log-probabilities."""
    for request in _REQUESTS:
        expected, actual = (
            _sample_logprobs(sampler, request, device) for sampler in (UpstreamSampler(), Sampler())
        )
        if expected.keys() != actual.keys() or any(
            abs(expected[token] - actual[token]) > 1e-3 for token in expected
        ):
            raise AssertionError(
                f"SGLang {patch_targets.get_version()} is untested, and for {request} it samples "
                f"tokens with the log-probabilities {expected}, not {actual}"
            )


def _sample_logprobs(sampler: UpstreamSampler, request: Request, device: str) -> dict[int, float]:
    """Returns the log-probability that `sampler` reports for each token that it samples."""
    logits = torch.tensor(_PROBABILITIES, device=device).log().repeat(_ROW_COUNT, 1)
    output = LogitsProcessorOutput(next_token_logits=logits)
    sampling_info = make_sampling_info([request] * _ROW_COUNT, len(_PROBABILITIES), device)
    positions = torch.zeros(_ROW_COUNT, dtype=torch.int64, device=device)
    tokens = sampler(output, sampling_info, True, [0] * _ROW_COUNT, [None] * _ROW_COUNT, positions)
    return dict(zip(tokens.tolist(), output.next_token_logprobs.tolist(), strict=True))
