"""`MRopeConfig.from_hf` on dicts, objects and files, without transformers."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

from serveops import MRopeConfig, mrope_positions
from serveops.mrope.hf_config import FAMILIES, UNSUPPORTED_MODEL_TYPES
from tests.support.snippets import ROOT

VISION = {"model_type": "qwen2_5_vl", "depth": 32, "tokens_per_second": 2}
FULL_CONFIG = {
    "model_type": "qwen2_5_vl",
    "image_token_id": 5,
    "hidden_size": 8,
    "vision_config": VISION,
}
EXPECTED = MRopeConfig(image_token_id=5, tokens_per_second=2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_hf_reads_path_in_any_encoding(encoding, tmp_path):
    file = tmp_path / "config.json"
    file.write_text(
        json.dumps(FULL_CONFIG | {"name": "通义"}, ensure_ascii=False), encoding=encoding
    )
    for path in (file, tmp_path, str(file), str(tmp_path)):
        assert MRopeConfig.from_hf(path) == EXPECTED


def test_from_hf_names_missing_or_invalid_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no .*config\.json.*from_pretrained"):
        MRopeConfig.from_hf(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(ValueError, match=r"config\.json is not JSON.*line 1"):
        MRopeConfig.from_hf(tmp_path)


def test_from_hf_uses_base_class_of_config_subclass():
    base_class = type("Base", (SimpleNamespace,), {"model_type": "qwen2_5_vl"})
    subclass = type("Tuned", (base_class,), {"model_type": "my_model"})
    assert MRopeConfig.from_hf(subclass(image_token_id=5, vision_config=VISION)) == EXPECTED


def test_from_hf_gives_keye_the_qwen2_5_vl_rule():
    assert MRopeConfig.from_hf(FULL_CONFIG | {"model_type": "Keye"}) == EXPECTED


def test_from_hf_splits_keye_vl_1_5_video_into_frames():
    config = MRopeConfig.from_hf(FULL_CONFIG | {"model_type": "KeyeVL1_5", "video_token_id": 6})
    ids = np.array([1, 6, 6, 1, 6, 6, 1])
    positions, _ = mrope_positions(ids, config, video_grid_thw=[[2, 4, 2]])
    assert positions.tolist() == [[0, 1, 1, 3, 4, 4, 6], list(range(7)), [0, 1, 1, 3, 4, 4, 6]]


@pytest.mark.parametrize(
    "subconfig",
    [
        VISION,
        SimpleNamespace(**VISION),
        {"model_type": "qwen2_5_vl", "tokens_per_second": 2},
        {"model_type": "qwen2_5_vl", "hidden_size": 8, "image_token_id": 5},
        {"model_type": "qwen3_vl", "spatial_merge_size": 1},
        {"model_type": "qwen2_vl", "in_chans": 3, "spatial_patch_size": 14},
        {"model_type": "qwen2_5_vl_text"},
    ],
)
def test_from_hf_rejects_subconfig(subconfig):
    with pytest.raises(ValueError, match=r"whole config.*by hand"):
        MRopeConfig.from_hf(subconfig)


@pytest.mark.parametrize("model_type", [*UNSUPPORTED_MODEL_TYPES, "llava", None, ["qwen2_vl"]])
def test_from_hf_error_names_model_type_and_gives_hint(model_type):
    with pytest.raises(ValueError, match=f"{re.escape(repr(model_type))}.*MRopeConfig"):
        MRopeConfig.from_hf(FULL_CONFIG | {"model_type": model_type})


@pytest.mark.parametrize(
    "settings",
    [
        {"omni": "qwen4", "tokens_per_second": 1},
        {"omni": "qwen3"},
        {"omni": "qwen3", "tokens_per_second": 1, "time_precision": "float64"},
        {"omni": "qwen2.5", "tokens_per_second": 1, "seconds_per_chunk": 0.5},
    ],
)
def test_config_rejects_invalid_omni_settings(settings):
    with pytest.raises(ValueError, match=r"MRopeConfig: .*(omni|seconds_per_chunk)"):
        MRopeConfig(**settings)


def describe_video_rule(config):
    if config.omni:
        return f'`omni="{config.omni}"`'
    if config.split_video_frames:
        return "Each frame is a block, between timestamps"
    if config.temporal_merge_size > 1:
        return "Frames merge in pairs"
    return "Time from `second_per_grid_ts`" if config.tokens_per_second else "One time step a frame"


def test_documented_model_table_matches_families():
    rows = {}
    for name in FAMILIES:
        rows.setdefault(describe_video_rule(MRopeConfig.from_hf({"model_type": name})), []).append(
            name
        )
    rows["Unsupported: serveops lacks the rule"] = UNSUPPORTED_MODEL_TYPES
    table = "| Rule for video | `model_type` |\n|---|---|\n" + "".join(
        f"| {rule} | `{'`, `'.join(names)}` |\n" for rule, names in rows.items()
    )
    assert f"\n\n{table}\n" in (ROOT / "docs/positions.md").read_text(), f"It should be:\n{table}"
