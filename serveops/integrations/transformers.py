"""Makes a transformers vision-language model compute its M-RoPE positions with serveops."""

import inspect
import re
from typing import Any

from serveops import MRopeConfig, check, mrope_positions
from serveops.backends.frameworks import Tensor, is_torch
from serveops.integrations.seeded_sampler import SeededSampler as SeededSampler

OLDEST_VERSION = "5.3"
_VIDEO_FIX_VERSION = "5.27"
# The Omni talkers' model_type by config class, since Qwen3-Omni's talker config has none.
_TALKERS = {"Qwen2_5OmniTalkerConfig": "qwen2_5_omni", "Qwen3OmniMoeTalkerConfig": "qwen3_omni_moe"}
_RENAMED_PARAMETERS = {"second_per_grids": "second_per_grid_ts"}
_SUPPORTED_PARAMETERS = frozenset(inspect.signature(mrope_positions).parameters) - {
    "config",
    "cu_seqlens",
}


def _parse_release(version: str) -> list[int]:
    return [int(component) for component in re.findall(r"\d+", version)[:2]]


def is_supported_version(version: str) -> bool:
    return _parse_release(version) >= _parse_release(OLDEST_VERSION)


def patch[Model](model: Model, config: MRopeConfig | None = None) -> Model:
    """Replaces this one model's `get_rope_index`, for forward and `generate`. Returns the model.

    The model may be inside a wrapper, such as PEFT's or `torch.compile`'s. Input that
    `mrope_positions` rejects falls back to the original method, and raises if that fails too. So
    each call synchronises the device. `config` is for a model that `MRopeConfig.from_hf` does not
    read.
    """
    import transformers

    if not is_supported_version(transformers.__version__):
        raise RuntimeError(
            f"patch: needs transformers {OLDEST_VERSION} or newer, got {transformers.__version__}"
        )
    if not isinstance(config, MRopeConfig | None):
        raise TypeError(f"patch: config must be an MRopeConfig, got {type(config).__name__}")
    has_fixed_video = _parse_release(transformers.__version__) >= _parse_release(_VIDEO_FIX_VERSION)
    replacements = {}
    for target in _find_patch_targets("patch", model):
        settings = config or _read_config(target)
        patch_class = _OmniRopeIndex if settings.omni else _RopeIndex
        replacements[target] = patch_class(target, settings, has_fixed_video)
        if config is None:
            _check_method_origin(target)
    for target, replacement in replacements.items():
        target.get_rope_index = replacement
    return model


def unpatch[Model](model: Model) -> Model:
    """Restores the original `get_rope_index`, if the model was patched. Returns the model."""
    for target in _find_patch_targets("unpatch", model):
        if isinstance(target.get_rope_index, _RopeIndex):
            del target.get_rope_index
    return model


def _find_patch_targets(caller: str, model: Any) -> list[Any]:
    modules = model.modules() if hasattr(model, "modules") else ()
    targets = [module for module in modules if hasattr(type(module), "get_rope_index")]
    if not targets:
        raise TypeError(
            f"{caller}: model must be a transformers model with M-RoPE positions, such as "
            f"Qwen2-VL, got {type(model).__name__}"
        )
    return targets


def _check_method_origin(target: Any) -> None:
    """Rejects a `get_rope_index` from a subclass or a library, which no config describes."""
    method = target.get_rope_index
    if not isinstance(method, _RopeIndex) and not method.__module__.startswith("transformers."):
        raise TypeError(
            f"patch: {type(target).__name__}.get_rope_index is from {method.__module__}, not from "
            "transformers, so its rule is unknown; to replace it, pass an MRopeConfig"
        )


def _read_config(target: Any) -> MRopeConfig:
    family = _TALKERS.get(type(target.config).__name__)
    if family is None:
        return MRopeConfig.from_hf(target.config)
    # An Omni model's talker computes positions for the same prompt, from its own config.
    vision_config = {"spatial_merge_size": target.spatial_merge_size}
    return MRopeConfig.from_hf(
        target.config.to_dict() | {"model_type": family, "vision_config": vision_config}
    )


class _RopeIndex:
    """Replaces `get_rope_index`. An instance holds no reference to the model, so copying,
    pickling and freeing the model still work."""

    LEADING_PARAMETERS: tuple[str, ...] = ("input_ids", "mm_token_type_ids")

    def __init__(self, target: Any, config: MRopeConfig, has_fixed_video: bool) -> None:
        self.config, self.has_fixed_video = config, has_fixed_video
        # The families order their arguments differently.
        parameters = inspect.signature(type(target).get_rope_index).parameters.values()
        self.names = [
            parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD
        ][1:]
        if tuple(self.names[: len(self.LEADING_PARAMETERS)]) != self.LEADING_PARAMETERS:
            raise TypeError(
                f"patch: {type(target).__name__}.get_rope_index must start with "
                f"({', '.join(self.LEADING_PARAMETERS)}), as in transformers' own models, "
                f"got {self.names}"
            )
        # A shallow copy of `target` that keeps the original method.
        self.unpatched = object.__new__(type(target))
        vars(self.unpatched).update(vars(target))
        vars(self.unpatched).pop("get_rope_index", None)

    def __call__(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        keywords.update(zip(self.names, arguments, strict=False))
        inputs = {
            _RENAMED_PARAMETERS.get(name, name): keywords[name]
            for name in self.names
            if keywords.get(name) is not None
        }
        if not inputs.keys() <= _SUPPORTED_PARAMETERS or self._needs_fallback(inputs):
            return self._call_original(keywords)
        try:
            return self._compute_positions(**inputs)
        except (TypeError, ValueError) as error:
            if not all(line.startswith("mrope_positions:") for line in str(error).splitlines()):
                raise
            # transformers accepts more inputs, such as a grid whose placeholders are all masked.
            try:
                return self._call_original(keywords)
            except Exception:
                raise error from None

    def _call_original(self, keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
        positions, deltas = self.unpatched.get_rope_index(**keywords)
        return positions, deltas

    def _needs_fallback(self, inputs: dict[str, Any]) -> bool:
        """Whether `inputs` has a `second_per_grid_ts` that is not a float32 tensor.

        Qwen2.5-VL rounds frame times in that argument's dtype.
        """
        seconds = inputs.get("second_per_grid_ts")
        is_float32 = str(getattr(seconds, "dtype", None)) == "torch.float32"
        return self.has_fixed_video and seconds is not None and not is_float32

    def _compute_positions(self, input_ids: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        inputs = {
            name: value.to(input_ids.device) if is_torch(value) else value
            for name, value in inputs.items()
        }
        mask: Tensor = inputs.get("attention_mask")
        if is_torch(mask) and mask.is_floating_point():
            inputs["attention_mask"] = mask.bool()
        positions, deltas = mrope_positions(input_ids, self.config, **inputs)
        if not input_ids.is_cpu:
            check()
        return positions if positions.is_floating_point() else positions.to(input_ids.dtype), deltas


class _OmniRopeIndex(_RopeIndex):
    LEADING_PARAMETERS = (
        *("input_ids", "image_grid_thw", "video_grid_thw", "attention_mask"),
        *("use_audio_in_video", "audio_seqlens", "second_per_grids"),
    )

    def _needs_fallback(self, inputs: dict[str, Any]) -> bool:
        """Whether there are no grids, for which transformers has a separate path, or the start
        markers disagree with the grids. transformers treats an item that it cannot find by its
        marker as text, such as a silent video among videos with audio."""
        grid_counts = [len(inputs.get(name, ())) for name in ("image_grid_thw", "video_grid_thw")]
        if not any(grid_counts) or "input_ids" not in inputs:
            return True
        ids, model_config = inputs["input_ids"], self.unpatched.config
        audio_count = len(inputs.get("audio_seqlens", ()))
        first_video_id = self.config.video_token_id
        if inputs.get("use_audio_in_video"):
            first_video_id = model_config.audio_start_token_id
        ids_after_start = ids[:, 1:].where(ids[:, :-1] == model_config.vision_start_token_id, -1)
        return bool(
            ((ids_after_start == self.config.image_token_id).sum() != grid_counts[0])
            | ((ids_after_start == first_video_id).sum() != grid_counts[1])
            | ((ids == model_config.audio_start_token_id).sum() != audio_count)
        )

    def _compute_positions(self, input_ids: Tensor, **inputs: Any) -> tuple[Tensor, Tensor]:
        if "attention_mask" in inputs:
            import torch

            mask = torch.as_tensor(inputs["attention_mask"], device=input_ids.device)
            inputs["attention_mask"] = mask == 1
        positions, deltas = super()._compute_positions(input_ids, **inputs)
        if "attention_mask" in inputs and self.config.omni == "qwen2.5":
            positions.masked_fill_(~inputs["attention_mask"], 1)
        return positions, deltas
