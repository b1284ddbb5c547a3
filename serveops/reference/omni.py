"""The positions of one prompt of an Omni model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

QWEN2_5, QWEN3 = 1, 2


class Item(NamedTuple):
    """One run of placeholders. `frames` is 0 for an audio clip without video."""

    frames: int = 0
    height: int = 1
    width: int = 1
    seconds: Any = np.float32(1)
    audio: int = 0

    @property
    def tokens(self) -> int:
        return self.frames * self.height * self.width + self.audio

    @property
    def markers(self) -> int:
        return (self.frames > 0) + (self.audio > 0)


@dataclass(frozen=True)
class Rule:
    family: int
    rate: float
    positions_per_chunk: int
    audio_window: int

    @property
    def dtype(self) -> Any:
        return np.float32 if self.family == QWEN3 else np.int64

    def count_audio_tokens(self, feature_count: int) -> int:
        if self.family == QWEN2_5:
            return -(-feature_count // 2) // 2
        block_count, remainder = divmod(feature_count, 2 * self.audio_window)
        return 13 * block_count + -(-remainder // 8)

    def get_frame_times(self, item: Item, frames: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.float32(frames) * item.seconds * np.float32(self.rate)

    def compute_item_positions(self, item: Item, origin: Any) -> np.ndarray:
        frames, rows, columns = np.indices((item.frames, item.height, item.width)).reshape(3, -1)
        offsets = [
            axis.astype(self.dtype) for axis in (self.get_frame_times(item, frames), rows, columns)
        ]
        audio_offsets = np.arange(item.audio).astype(self.dtype)
        positions: np.ndarray = np.hstack([offsets, [audio_offsets] * 3]) + origin
        sort_keys = positions[0]
        if self.family == QWEN2_5:
            # transformers advances the chunk index by at most 1 for each token.
            index = np.arange(len(frames))
            chunks = np.minimum.accumulate(offsets[0] // self.positions_per_chunk - index) + index
            sort_keys = np.concatenate([chunks, audio_offsets // self.positions_per_chunk])
        return positions[:, sort_keys.argsort(kind="stable")]

    def compute_prompt_positions(self, text_lengths: list[int], items: list[Item]) -> np.ndarray:
        """Returns the positions of one prompt.

        `items[i]` follows `text_lengths[i]` tokens of text. The last item may be empty.
        """
        dtype, step = self.dtype, int(self.family == QWEN3)
        segments, cursor, marker_count = [np.zeros((3, 0), dtype)], dtype(0), 0
        for text_length, item in zip(text_lengths, items, strict=True):
            end_marker_count = min(marker_count, text_length)
            start_marker_count = min(item.markers, text_length - end_marker_count)
            if end_marker_count:
                segments.append(
                    np.tile((np.arange(end_marker_count) * step).astype(dtype) + cursor, (3, 1))
                )
                cursor = segments[-1][0, -1] + dtype(1)
            for offsets in (
                np.arange(text_length - end_marker_count - start_marker_count),
                np.arange(start_marker_count) * step,
            ):
                if len(offsets):
                    segments.append(np.tile(offsets.astype(dtype) + cursor, (3, 1)))
                    cursor = cursor + dtype(offsets[-1] + 1)
            if marker_count := item.markers:
                segments.append(self.compute_item_positions(item, cursor))
                cursor = segments[-1][:, -1].max() + dtype(1)
        return np.hstack(segments)
