"""How each model family lays out M-RoPE positions."""

from __future__ import annotations

from dataclasses import FrozenInstanceError, dataclass, field
from typing import Any, Literal

from serveops.arguments.scalars import to_float, to_int
from serveops.mrope.hf_config import read_settings

# The values of the native op's `omni` argument.
OMNI_FAMILY_CODES = {None: 0, "qwen2.5": 1, "qwen3": 2}


@dataclass(frozen=True)
class MRopeConfig:
    """The settings of `mrope_positions`. The defaults are Qwen2-VL's.

    Attributes:
        image_token_id, video_token_id: The placeholders' ids.
        spatial_merge_size: Divides a grid's height and width.
        temporal_merge_size: Divides the frames of a video that has more than one.
        tokens_per_second: Time positions per second of video. None gives one step per frame.
        split_video_frames: Whether each frame is a block of its own, between timestamps.
        time_precision: How frame times round: "float32" as in transformers, "float64" as in vLLM.
        omni: "qwen2.5" or "qwen3" for the rule of that Omni model. It uses the next 3 fields.
        audio_token_id: The audio placeholder's id.
        seconds_per_chunk: The duration of the chunks in which Qwen2.5-Omni interleaves video
            and audio.
        audio_window: The `n_window` of Qwen3-Omni's audio encoder.
        model_type: The family that `from_hf` found. None for a config that was built by hand.
    """

    image_token_id: int = 151655
    video_token_id: int = 151656
    spatial_merge_size: int = 2
    temporal_merge_size: int = 1
    tokens_per_second: float | None = None
    split_video_frames: bool = False
    time_precision: Literal["float32", "float64"] = "float32"
    omni: Literal["qwen2.5", "qwen3"] | None = None
    audio_token_id: int = 151646
    seconds_per_chunk: float = 2.0
    audio_window: int = 50
    model_type: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        def set_field(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in ("image_token_id", "video_token_id", "audio_token_id"):
            set_field(name, to_int("MRopeConfig", name, getattr(self, name)))
        for name in ("spatial_merge_size", "temporal_merge_size", "audio_window"):
            set_field(name, size := to_int("MRopeConfig", name, getattr(self, name)))
            if not 1 <= size < 2**31:
                raise ValueError(f"MRopeConfig: {name} must be in [1, 2^31), got {size}")
        if self.tokens_per_second is not None:
            rate = to_float("MRopeConfig", "tokens_per_second", self.tokens_per_second)
            set_field("tokens_per_second", rate)
            if not 0 <= rate < 2**36:
                raise ValueError(f"MRopeConfig: tokens_per_second must be in [0, 2^36), got {rate}")
        set_field("split_video_frames", bool(self.split_video_frames))
        if self.time_precision not in ("float32", "float64"):
            raise ValueError(
                'MRopeConfig: time_precision must be "float32" or "float64", '
                f"got {self.time_precision!r}"
            )
        set_field(
            "seconds_per_chunk",
            to_float("MRopeConfig", "seconds_per_chunk", self.seconds_per_chunk),
        )
        if self.omni is not None:
            self._check_omni()

    def _check_omni(self) -> None:
        if self.omni not in ("qwen2.5", "qwen3"):
            raise ValueError(f'MRopeConfig: omni must be "qwen2.5" or "qwen3", got {self.omni!r}')
        frame_settings = (self.temporal_merge_size, self.split_video_frames, self.time_precision)
        if self.tokens_per_second is None or frame_settings != (1, False, "float32"):
            raise ValueError(
                "MRopeConfig: omni needs tokens_per_second, and the defaults of "
                "temporal_merge_size, split_video_frames and time_precision; got "
                f"{self.tokens_per_second} and {frame_settings}"
            )
        positions_per_chunk = self.tokens_per_second * self.seconds_per_chunk
        if self.omni == "qwen2.5" and not 1 <= positions_per_chunk < 2**31:
            raise ValueError(
                "MRopeConfig: tokens_per_second * seconds_per_chunk must be in [1, 2^31), "
                f"got {positions_per_chunk}"
            )

    @classmethod
    def from_hf(cls, config: Any) -> MRopeConfig:
        """The settings of a model: from its transformers config, the dict in its `config.json`, or
        the path of that file or of its directory. An Omni thinker's config is accepted too.

        >>> config = {"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 2}}
        >>> MRopeConfig.from_hf(config).tokens_per_second
        2.0
        """
        return cls(**read_settings(config))


def _set_field_once(config: MRopeConfig, name: str, value: object) -> None:
    if name in vars(config) or name not in config.__dataclass_fields__:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
    vars(config)[name] = value


# Paddle's tracer copies a dataclass by assigning each field of a blank one.
MRopeConfig.__setattr__ = _set_field_once  # type: ignore[assignment,method-assign]
