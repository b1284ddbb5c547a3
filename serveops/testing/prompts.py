"""Writes multimodal prompts from a short notation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from serveops import MRopeConfig
from serveops.mrope.config import OMNI_FAMILY_CODES
from serveops.reference.omni import Rule

_IDS = {"T": 7, "P": 0, "O": -1, "S": 151652, "E": 151653, "B": 151647, "F": 151648}


def encode_prompt(prompt: str, config: MRopeConfig = MRopeConfig()) -> np.ndarray:
    """Returns the token ids of `prompt`, which has one letter for each token.

    T is text, P is padding and O is the -1 of future output. I, V and A are the image, video and
    audio placeholders. S and E start and end an image or a video, and B and F an audio clip.
    """
    ids = _IDS | {
        "I": config.image_token_id,
        "V": config.video_token_id,
        "A": config.audio_token_id,
    }
    return np.array([ids[letter] for letter in prompt], np.int64)


def format_image(grid: Sequence[int], merge_size: int = 2) -> str:
    grid_frame_count, height, width = grid
    return f"S{'I' * (grid_frame_count * height * width // merge_size**2)}E"


def format_video(grid: Sequence[int], config: MRopeConfig = MRopeConfig()) -> str:
    grid_frame_count, height, width = grid
    frame_count = (
        grid_frame_count // config.temporal_merge_size if grid_frame_count > 1 else grid_frame_count
    )
    frame_tokens = "V" * (height * width // config.spatial_merge_size**2)
    return (
        f"TS{frame_tokens}E" * frame_count
        if config.split_video_frames
        else f"S{frame_tokens * frame_count}E"
    )


def pad_prompts(
    prompts: Sequence[str], config: MRopeConfig = MRopeConfig(), side: str = "left"
) -> dict[str, np.ndarray]:
    """Returns `input_ids` and `attention_mask` for `prompts`, padded on `side`."""
    max_length = max(map(len, prompts))
    rows = [
        text.rjust(max_length, "P") if side == "left" else text.ljust(max_length, "P")
        for text in prompts
    ]
    return {
        "input_ids": np.stack([encode_prompt(row, config) for row in rows]),
        "attention_mask": np.array([[letter != "P" for letter in row] for row in rows], np.int64),
    }


def get_token_types(ids: np.ndarray, config: MRopeConfig = MRopeConfig()) -> np.ndarray:
    placeholders = (config.image_token_id, config.video_token_id, config.audio_token_id)
    return np.select([ids == placeholder for placeholder in placeholders], [1, 2, 3], 0)


class OmniMedia:
    """Writes the items of Omni prompts, and collects the arguments that describe them."""

    def __init__(self, config: MRopeConfig) -> None:
        self.config = config
        self.images: list[Sequence[int]] = []
        self.videos: list[Sequence[int]] = []
        self.seconds: list[float] = []
        self.lengths: list[int] = []
        self.audio_in_video = False

    def add_image(self, grid: Sequence[int]) -> str:
        self.images.append(grid)
        return format_image(grid, self.config.spatial_merge_size)

    def add_audio(self, audio_length: int) -> str:
        self.lengths.append(audio_length)
        rule = Rule(OMNI_FAMILY_CODES[self.config.omni], 0, 1, self.config.audio_window)
        return f"B{'A' * rule.count_audio_tokens(audio_length)}F"

    def add_video(self, grid: Sequence[int], seconds: float, audio_length: int = 0) -> str:
        self.videos.append(grid)
        self.seconds.append(seconds)
        video_prompt = format_video(grid, self.config)
        if not audio_length:
            return video_prompt
        self.audio_in_video = True
        letters = np.array(list(video_prompt[1:-1] + self.add_audio(audio_length)[1:-1]))
        rate, video_token_count = self.config.tokens_per_second or 0, len(video_prompt) - 2
        frame_times = np.arange(grid[0]).repeat(video_token_count // grid[0]) * seconds * rate
        times = np.concatenate([frame_times, np.arange(len(letters) - video_token_count)])
        if self.config.omni == "qwen2.5":
            times //= rate * self.config.seconds_per_chunk
        return f"SB{''.join(letters[times.argsort(kind='stable')])}FE"

    def get_arguments(self) -> dict[str, Any]:
        return {
            "image_grid_thw": np.array(self.images, np.int64).reshape(-1, 3),
            "video_grid_thw": np.array(self.videos, np.int64).reshape(-1, 3),
            "second_per_grid_ts": np.array(self.seconds, np.float32),
            "audio_seqlens": np.array(self.lengths, np.int64),
            "use_audio_in_video": self.audio_in_video,
        }
