"""Compares the sampler's kernels with the reference, on the NPU of a starting worker."""

from collections.abc import Iterator

import numpy as np

from serveops.integrations.common.startup_check import find_reference_mismatch
from serveops.testing.case import Case, make_case_factory, make_seeded_ints
from serveops.testing.devices import TorchDevice
from serveops.testing.sampling_inputs import make_normal_logits, to_float32

# This shape has several tiles and buckets, so that each op launches all its kernels.
_ROW_COUNT, _VOCAB_SIZE = 12, 20_012


def find_npu_failure(*ops: str) -> str | None:
    """Returns the first mismatch, or the reason why the kernels cannot be built or loaded."""
    cases = (case for case in _generate_cases() if case.op in ops)
    failure = find_reference_mismatch(lambda: TorchDevice("npu"), cases)
    return failure and f"on this NPU, {failure}"


def _generate_cases() -> Iterator[Case]:
    logits = make_normal_logits(_ROW_COUNT, _VOCAB_SIZE)
    logits[::3] = logits[::3].round()
    logits[1, ::2], logits[2, -1] = -np.inf, np.nan
    yield make_case_factory("sample")(
        "at start",
        logits=logits,
        seeds=make_seeded_ints(-(2**62), 2**62, _ROW_COUNT),
        steps=np.arange(_ROW_COUNT),
        temperature=to_float32([0, 1, 1, 0.7, 2, 1] * 2),
        top_k=np.array([0, 0, 0, 50, 9000, 0] * 2, np.int32),
        top_p=to_float32([1] * 6 + [0.9] * 6),
        min_p=to_float32([0, 0, 0, 0, 0, 0.01] * 2),
    )
    yield make_case_factory("top_logprobs")(
        "at start", logits=logits, tokens=make_seeded_ints(0, _VOCAB_SIZE, _ROW_COUNT), k=20
    )
    yield make_case_factory("sampling_mask")(
        "at start", logits=logits, max_ids=50, top_k=50, top_p=0.9
    )
    yield make_case_factory("batch_gather")(
        "at start", x=logits, indices=make_seeded_ints(0, _VOCAB_SIZE, _ROW_COUNT, 21)
    )
    # The penalties are powers of two, so that a quotient's rounding cannot cause a fallback.
    yield make_case_factory("apply_penalties_")(
        "at start",
        logits=logits,
        token_ids=make_seeded_ints(0, 700, _ROW_COUNT, 1500) * 28,
        prompt_lens=make_seeded_ints(0, 700, _ROW_COUNT),
        total_lens=make_seeded_ints(700, 1501, _ROW_COUNT),
        repetition=to_float32([1, 2, 0.5] * 4),
        frequency=to_float32([0, 0.25] * 6),
        presence=to_float32([0, 0, 1, -0.5] * 3),
    )
