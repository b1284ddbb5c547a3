"""Seeded sampling for transformers' `generate`, as its last logits processor."""

import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import serveops
from serveops.arguments.per_row import Ints, OptionalInts, OptionalReals
from serveops.backends.frameworks import Tensor

# `_lock` and `_processor_lists` are global, so that a sampler can be copied and pickled.
_lock = threading.Lock()
# For each sampler, the processor list of the last `generate` call that used it.
_processor_lists: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()


class SeededSampler:
    """Samples each row's token with `serveops.sample`, and leaves only that token a finite score.

    Pass it last in `logits_processor`, with `do_sample=False`. `seeds` has one seed for each
    prompt. Each setting is a scalar, one value for each prompt, or None for off. The filters apply
    in transformers' order: temperature, top-k, top-p, min-p.

    Like a `torch.Generator`, it has state: a row's step is the number of tokens that it has sampled
    in all calls so far. So it never reuses noise, and a new sampler with the same seeds repeats the
    text. Neither the other rows nor the padding change a row's noise.

    It raises `ValueError` for a watermark or another processor after it, and `RuntimeError` if
    another `generate` call is using it.
    """

    def __init__(
        self,
        seeds: Ints,
        *,
        temperature: OptionalReals = 1.0,
        top_k: OptionalInts = 0,
        top_p: OptionalReals = 1.0,
        min_p: OptionalReals = 0.0,
    ) -> None:
        seeds = seeds.tolist() if hasattr(seeds, "tolist") else seeds
        self.seeds = [seeds] if isinstance(seeds, int) else list(seeds)
        self.settings: dict[str, Any] = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
        }
        self._steps: Tensor | int = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        import torch

        # transformers passes a processor only ids and scores. Other state is read from its frames.
        frames = list(_iterate_transformers_frames(sys._getframe()))
        loop_locals = next((frame.f_locals for frame in frames if _is_sample_loop(frame)), {})
        _check_decoding_mode(frames)
        _check_later_processors(frames, loop_locals.get("do_sample", False))
        if len(scores) != len(self.seeds):
            raise ValueError(
                f"SeededSampler: needs one seed for each of the {len(scores)} rows, got "
                f"{len(self.seeds)}"
            )
        all_rows = torch.ones(len(scores), dtype=torch.bool, device=scores.device)
        is_unfinished = loop_locals.get("unfinished_sequences", all_rows).to(all_rows)
        # `generate` pads a finished row if the model has an end token. It also discards a whole
        # step that it ran after all rows had finished. Neither case advances a row's step.
        is_kept = is_unfinished | (
            is_unfinished.any() & (not loop_locals.get("has_eos_stopping_criteria"))
        )
        with _lock:
            self._claim_for_call(loop_locals.get("logits_processor"))
            steps = torch.as_tensor(self._steps, device=scores.device)
            self._steps = steps + is_kept

        tokens = serveops.sample(
            scores, self.seeds, steps, filter_order="min_p_last", **self.settings
        )
        if (tokens < 0).any():
            serveops.check()
            # A grammar allows no token in a finished row.
            if (is_invalid := (tokens < 0) & is_unfinished).any():
                raise ValueError(
                    f"SeededSampler: row {int(is_invalid.nonzero()[0])} has a score of NaN or "
                    "+inf, or no token that the processors before it allow"
                )
            tokens = tokens.clamp(min=0)
        return scores.new_full(scores.shape, float("-inf")).scatter_(1, tokens[:, None], 0.0)

    def _claim_for_call(self, processors: Any) -> None:
        """Raises if a `generate` call other than the one of `processors` is using this sampler."""
        reference = _processor_lists.get(self)
        previous_processors = reference() if reference else None
        if (
            previous_processors is not None
            and previous_processors is not processors
            and _is_generating(previous_processors)
        ):
            raise RuntimeError(
                "SeededSampler: another generate call is using this sampler, so the text would "
                "depend on their timing; create one sampler for each concurrent call"
            )
        if processors is not None:
            _processor_lists[self] = weakref.ref(processors)


def _iterate_transformers_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("transformers."):
            yield frame
        frame = frame.f_back


def _is_sample_loop(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_sample"


def _is_generating(processors: Any) -> bool:
    """Whether a running `generate` call uses the list `processors`.

    A traceback can keep `processors` alive after its call, so this searches the stacks.
    """
    return any(
        _is_sample_loop(frame) and frame.f_locals.get("logits_processor") is processors
        for top_frame in sys._current_frames().values()
        for frame in _iterate_transformers_frames(top_frame)
    )


def _check_decoding_mode(frames: list[FrameType]) -> None:
    for frame in frames:
        if (method := frame.f_code.co_name) in ("_assisted_decoding", "_beam_search"):
            raise ValueError(
                "SeededSampler: does not support assisted decoding or beam search, "
                f"got a call from {method}"
            )


def _check_later_processors(frames: list[FrameType], do_sample: bool) -> None:
    """Rejects a later processor: its input has one finite score, so it cannot change the token."""
    for frame in frames:
        if _is_sample_loop(frame):
            break
        if frame.f_code.co_qualname != "LogitsProcessorList.__call__":
            continue
        processors, current_processor = frame.f_locals["self"], frame.f_locals["processor"]
        for processor in processors[processors.index(current_processor) + 1 :]:
            name = getattr(processor, "__name__", type(processor).__name__)
            # With `do_sample`, `generate` appends warpers, which the sampler's settings replace.
            if name == "LogitNormalization" or (do_sample and name.endswith("LogitsWarper")):
                continue
            hint = "put it before the sampler in logits_processor"
            if "Watermark" in name:
                hint = (
                    "in place of watermarking_config, put watermarking_config.construct_processor("
                    "vocab_size, device) before the sampler in logits_processor"
                )
            raise ValueError(
                f"SeededSampler: {name} runs after the token is sampled, so it would have no "
                f"effect; {hint}"
            )
