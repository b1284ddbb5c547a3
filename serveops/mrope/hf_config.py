"""Reads the M-RoPE settings of a model from its transformers config."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_CALLER = "MRopeConfig.from_hf"
_MANUAL_CONFIG_HINT = "if its rule is one that MRopeConfig can state, build an MRopeConfig by hand"


def _make_split_frame_settings(image_token_id: int, video_token_id: int) -> dict[str, Any]:
    return {
        "image_token_id": image_token_id,
        "video_token_id": video_token_id,
        "split_video_frames": True,
    }


def _make_omni_settings(rule: str) -> dict[str, Any]:
    return {"omni": rule, "tokens_per_second": 25}


_ERNIE = {"image_token_id": 100295, "video_token_id": 103367, "temporal_merge_size": 2}

# By model_type: how the family differs from Qwen2-VL, with the values that it assumes where a
# config.json leaves one out.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2_vl": {},
    "paddleocr_vl": {"image_token_id": 100295, "video_token_id": 100296},
    "qwen2_5_vl": {"tokens_per_second": 4},
    "Keye": {"tokens_per_second": 2},
    "KeyeVL1_5": _make_split_frame_settings(151655, 151656),
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_vl_moe", "cosmos3_omni"], _make_split_frame_settings(151655, 151656)
    ),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _make_split_frame_settings(248056, 248057)),
    **dict.fromkeys(
        ["qwen4", "qwen4_exp", "qwen4_moe"], _make_split_frame_settings(248056, 248057)
    ),
    **dict.fromkeys(["glm4v", "glm46v"], _make_split_frame_settings(151343, 151344)),
    "glm4v_moe": _make_split_frame_settings(151363, 151364),
    "glm_ocr": _make_split_frame_settings(59280, 59281),
    "cohere_compass": _make_split_frame_settings(255031, 255032),
    "cosmos3_edge": _make_split_frame_settings(19, 18),
    **dict.fromkeys(["ernie4_5_vl_moe", "ernie4_5_moe_vl"], _ERNIE),
    **dict.fromkeys(["qwen2_5_omni", "qwen2_5_omni_thinker"], _make_omni_settings("qwen2.5")),
    **dict.fromkeys(["qwen3_omni_moe", "qwen3_omni_moe_thinker"], _make_omni_settings("qwen3")),
}
UNSUPPORTED_MODEL_TYPES = ("glm_image", "hunyuan_vl", "hy_v4_vl", "minicpmv4_7")

# A config that has one of these and no vision_config describes only an encoder or a decoder.
_SUBCONFIG_FIELDS = (
    *("spatial_merge_size", "temporal_merge_size", "tokens_per_second", "patch_size", "depth"),
    *("in_chans", "in_channels", "spatial_patch_size", "temporal_patch_size", "num_heads"),
    *("window_size", "fullatt_block_indexes", "out_hidden_size", "deepstack_visual_indexes"),
    *("embed_dim", "hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size"),
)


def read_settings(config: Any) -> dict[str, Any]:
    """Returns the arguments of `MRopeConfig` for `config`: a config object, a dict or a path."""
    if isinstance(config, (str, os.PathLike)):
        config = _load_config(Path(config).expanduser())
    model_type = _find_family(config)
    family = FAMILIES[model_type]
    config = _get_field(config, "thinker_config") or config
    vision_config = _get_field(config, "vision_config")
    if vision_config is None and _get_field(config, *_SUBCONFIG_FIELDS) is not None:
        raise ValueError(
            f"{_CALLER}: this {model_type} config has no vision_config, so it is only a part of a "
            "model's; pass the whole config, or build an MRopeConfig by hand"
        )
    # Qwen2.5-Omni's checkpoints use the `_index` names, and ERNIE's original ones `im_patch_id`.
    settings = {
        "model_type": model_type,
        "image_token_id": _get_field(config, "image_token_id", "image_token_index", "im_patch_id"),
        "video_token_id": _get_field(config, "video_token_id", "video_token_index", "im_patch_id"),
        "spatial_merge_size": _get_field(vision_config, "spatial_merge_size"),
    }
    if "temporal_merge_size" in family:
        temporal_merge_size = _get_field(vision_config, "temporal_merge_size")
        settings["temporal_merge_size"] = temporal_merge_size or _get_field(
            config, "temporal_conv_size"
        )
    if "omni" in family:
        settings["tokens_per_second"] = _get_field(config, "position_id_per_seconds")
        settings["audio_token_id"] = _get_field(config, "audio_token_id", "audio_token_index")
        if family["omni"] == "qwen3":
            settings["audio_window"] = _get_field(_get_field(config, "audio_config"), "n_window")
        else:
            settings["seconds_per_chunk"] = _get_field(config, "seconds_per_chunk")
    elif "tokens_per_second" in family:
        settings["tokens_per_second"] = _get_field(vision_config, "tokens_per_second")
    return family | {name: value for name, value in settings.items() if value is not None}


def _load_config(path: Path) -> Any:
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        raise FileNotFoundError(
            f"{_CALLER}: there is no {file}; for a model on the Hub, pass "
            "transformers.AutoConfig.from_pretrained(name)"
        )
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{_CALLER}: {file} is not JSON: {error}") from None


def _find_family(config: Any) -> str:
    """Returns the supported model_type of `config` or of one of its base classes.

    A fine-tune's config may subclass its base model's with a different model_type.
    """
    model_type = _get_field(config, "model_type")
    for name in (model_type, *(vars(base).get("model_type") for base in type(config).__mro__)):
        if name in UNSUPPORTED_MODEL_TYPES:
            raise ValueError(
                f"{_CALLER}: model_type {name!r} uses an unsupported position algorithm, which "
                "MRopeConfig cannot represent"
            )
        if isinstance(name, str) and name in FAMILIES:
            return name
    raise ValueError(
        f"{_CALLER}: config must be a model's whole config, with a model_type of "
        f"{', '.join(FAMILIES)}, got {model_type!r}; for a fine-tune, set model_type to its base "
        f"model's, or, {_MANUAL_CONFIG_HINT}"
    )


def _get_field(config: Any, *names: str) -> Any:
    values = (
        config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
        for name in names
    )
    return next((value for value in values if value is not None), None)
