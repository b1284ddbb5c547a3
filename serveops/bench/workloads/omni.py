"""Workloads for the positions of the Omni models."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import serveops
from serveops import MRopeConfig
from serveops.bench.workload import Baseline, Workload, scale_size
from serveops.testing import prompts

# Maps a family's class name prefix in transformers to its name and its checkpoints' settings.
_FAMILIES = {
    "Qwen2_5Omni": ("Qwen2.5-Omni", MRopeConfig(tokens_per_second=25, omni="qwen2.5")),
    "Qwen3OmniMoe": ("Qwen3-Omni", MRopeConfig(tokens_per_second=13, omni="qwen3")),
}
_FEATURES_PER_SECOND = 100


def _format_clip(media: prompts.OmniMedia, seconds: int, has_audio: bool) -> str:
    """Adds a video of `seconds` seconds to `media`, and returns its prompt text.

    Each second is two frames of 504 x 392 pixels, which give 252 tokens.
    """
    return media.add_video([seconds, 28, 36], 1.0, has_audio * seconds * _FEATURES_PER_SECOND)


def _format_speech(media: prompts.OmniMedia) -> str:
    return media.add_audio(10 * _FEATURES_PER_SECOND)


def _format_clip_and_speech(media: prompts.OmniMedia) -> str:
    return _format_clip(media, 10, has_audio=True) + _format_speech(media)


def _create_arguments(
    config: MRopeConfig, batch_size: int, format_media: Callable[[prompts.OmniMedia], str]
) -> tuple[Any, ...]:
    media = prompts.OmniMedia(config)
    ids = np.stack(
        [
            prompts.encode_prompt("T" * 30 + format_media(media) + "T" * 20)
            for _ in range(batch_size)
        ]
    )
    media_arguments = media.get_arguments()
    arrays = (
        media_arguments[name] for name in ("video_grid_thw", "second_per_grid_ts", "audio_seqlens")
    )
    tensors = [torch.tensor(array) if len(array) else None for array in arrays]
    return torch.tensor(ids), torch.ones(ids.shape, dtype=torch.int64), *tensors


def _call_serveops(
    config: MRopeConfig,
    has_audio: bool,
    ids: Any,
    mask: Any,
    video_grids: Any,
    seconds: Any,
    audio_lengths: Any,
) -> Any:
    return serveops.mrope_positions(
        ids,
        config,
        video_grid_thw=video_grids,
        second_per_grid_ts=seconds,
        attention_mask=mask,
        audio_seqlens=audio_lengths,
        use_audio_in_video=has_audio,
    )


@cache
def _create_thinker(class_prefix: str) -> Any:
    import transformers

    config = getattr(transformers, f"{class_prefix}ThinkerConfig")(
        text_config={"num_hidden_layers": 1},
        vision_config={"depth": 1},
        audio_config={"encoder_layers": 1},
        vision_start_token_id=151652,
        position_id_per_seconds=int(_FAMILIES[class_prefix][1].tokens_per_second or 0),
    )
    with torch.device("meta"):
        return getattr(transformers, f"{class_prefix}ThinkerForConditionalGeneration")(config)


def _call_transformers(
    class_prefix: str,
    has_audio: bool,
    ids: Any,
    mask: Any,
    video_grids: Any,
    seconds: Any,
    audio_lengths: Any,
) -> Any:
    return _create_thinker(class_prefix).get_rope_index(
        ids, None, video_grids, mask, has_audio, audio_lengths, seconds
    )


def generate_workloads(scale: float) -> Iterator[Workload]:
    format_minute = partial(_format_clip, seconds=scale_size(60, scale))
    for class_prefix, (family, config) in _FAMILIES.items():
        for name, batch_size, format_media, has_audio in (
            ("10 s of audio", 1, _format_speech, False),
            ("60 s of video", 1, partial(format_minute, has_audio=False), False),
            ("60 s of video with audio", 1, partial(format_minute, has_audio=True), True),
            ("8 x 10 s of video with audio", scale_size(8, scale), _format_clip_and_speech, True),
        ):
            yield Workload(
                "mrope_positions",
                f"{family}, {name}",
                partial(_create_arguments, config, batch_size, format_media),
                partial(_call_serveops, config, has_audio),
                [
                    Baseline(
                        "transformers",
                        partial(_call_transformers, class_prefix, has_audio),
                        is_capturable=False,
                    )
                ],
                reads_per_write=2 / 3,
            )
