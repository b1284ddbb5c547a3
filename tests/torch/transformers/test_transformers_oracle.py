"""transformers' own `get_rope_index`, as a live oracle. Before 5.27 the batches hold no video."""

import importlib
from pathlib import Path

import pytest
import torch
import transformers

import serveops
from serveops import MRopeConfig
from serveops.integrations.transformers import patch
from tests.support.omni_models import OMNI_TYPES
from tests.support.vision_models import (
    IMAGE,
    VIDEO,
    add_pixel_values,
    compute_reference_positions,
    count_op_calls,
    make_model_without_layers,
    make_random_batch,
    make_tiny_model,
    mark_known_image_failure,
)

# Every model of the installed transformers that defines get_rope_index, so a new model fails.
MODELS_WITH_ROPE_INDEX = sorted(
    path.parent.name
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if b"def get_rope_index(" in path.read_bytes()
)
UNSUPPORTED = ("glm_image", "hunyuan_vl", "hy_v4_vl", "minicpmv4_7")
SUPPORTED = [name for name in MODELS_WITH_ROPE_INDEX if name not in UNSUPPORTED]
# test_transformers_omni.py compares the Omni models.
each_family = pytest.mark.parametrize(
    "model_type", [name for name in SUPPORTED if name not in OMNI_TYPES]
)


def make_family_model(model_type, merge_size):
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    (model_class,) = (
        value
        for value in vars(module).values()
        if isinstance(value, type) and "get_rope_index" in vars(value)
    )
    config = transformers.AutoConfig.for_model(
        model_type, image_token_id=IMAGE, video_token_id=VIDEO
    )
    config.vision_config.spatial_merge_size, config.vision_config.tokens_per_second = merge_size, 25
    return make_model_without_layers(model_class, config)


def test_get_rope_index_source_search_finds_known_models():
    assert {"qwen2_vl", "glm_image", *OMNI_TYPES} <= set(MODELS_WITH_ROPE_INDEX)


@pytest.mark.parametrize(
    "model_type", [name for name in MODELS_WITH_ROPE_INDEX if name in UNSUPPORTED]
)
def test_from_hf_names_unsupported_model_type(model_type):
    with pytest.raises(ValueError, match=f"'{model_type}' uses an unsupported"):
        MRopeConfig.from_hf(transformers.AutoConfig.for_model(model_type))


def compute_positions(config, batch):
    keywords = dict(batch)
    return serveops.mrope_positions(
        keywords.pop("input_ids"), MRopeConfig.from_hf(config), **keywords
    )


@each_family
@pytest.mark.parametrize("merge_size", [2, 3])
def test_mrope_positions_matches_transformers(model_type, merge_size, device, request):
    mark_known_image_failure(request, model_type)
    model = make_family_model(model_type, merge_size)
    patched_model = patch(make_family_model(model_type, merge_size))
    for seed in range(8):
        batch = make_random_batch(model, seed, side=("left", "right")[seed % 2], device=device)
        expected = model.get_rope_index(**batch)
        torch.testing.assert_close(tuple(compute_positions(model.config, batch)), expected)
        result, call_count = count_op_calls(
            lambda batch=batch: patched_model.get_rope_index(**batch)
        )
        assert call_count == 1
        torch.testing.assert_close(result, expected)
        del batch["mm_token_type_ids"]
        torch.testing.assert_close(tuple(compute_positions(model.config, batch)), expected)
        ids, config = batch.pop("input_ids"), MRopeConfig.from_hf(model.config)
        torch.testing.assert_close(compute_reference_positions(ids, config, batch), expected)


@each_family
def test_from_hf_reads_config_json_and_rejects_subconfigs(model_type, tmp_path):
    config = make_family_model(model_type, merge_size=3).config
    config.save_pretrained(tmp_path)
    assert MRopeConfig.from_hf(tmp_path) == MRopeConfig.from_hf(config)
    for subconfig in (config.vision_config, config.text_config):
        # Checkpoints often give a subconfig the model_type of the top-level config.
        for source in (subconfig, subconfig.to_dict() | {"model_type": model_type}):
            with pytest.raises(ValueError, match="whole config"):
                MRopeConfig.from_hf(source)


@pytest.mark.parametrize("model_type", SUPPORTED)
def test_from_hf_uses_transformers_defaults_for_missing_fields(model_type):
    defaults = transformers.AutoConfig.for_model(model_type)
    assert MRopeConfig.from_hf({"model_type": model_type}) == MRopeConfig.from_hf(defaults)


def test_from_hf_reads_temporal_merge_size():
    config = transformers.AutoConfig.for_model(
        "ernie4_5_vl_moe", vision_config={"temporal_merge_size": 4}
    )
    assert MRopeConfig.from_hf(config).temporal_merge_size == 4
    assert MRopeConfig.from_hf(config.to_dict()).temporal_merge_size == 4


def test_mrope_positions_reproduces_qwen2_vl_logits(device):
    model = make_tiny_model("qwen2_vl", device)
    batch = make_random_batch(model, seed=0, kinds=["image"])
    inputs, mask = add_pixel_values(model, batch), batch["attention_mask"]

    def compute_logits(position_ids):
        return model(**inputs, position_ids=position_ids).logits[mask.bool()]

    expected, positions = compute_logits(None), compute_positions(model.config, batch).positions
    torch.testing.assert_close(compute_logits(positions), expected, rtol=0, atol=0)
    text_positions = (mask.cumsum(1) - 1).clamp(min=0).expand(3, -1, -1)
    for wrong_positions in (text_positions, positions[[0, 2, 1]]):
        assert (compute_logits(wrong_positions) - expected).abs().max() > 0.5
