"""Omni model positions against transformers' `get_rope_index`, bit for bit."""

import copy

import pytest
import torch

import serveops
from serveops import MRopeConfig
from serveops.integrations.transformers import patch
from tests.support.omni_models import (
    AUDIO,
    MEDIA,
    OMNI_TYPES,
    add_media_features,
    get_omni_class,
    make_omni_config,
    make_random_omni_batch,
    make_tiny_thinker,
)
from tests.support.vision_models import (
    END,
    IMAGE,
    START,
    VIDEO,
    compute_reference_positions,
    count_op_calls,
    generate_with_logits,
    make_model_without_layers,
)

pytestmark = pytest.mark.parametrize("model_type", OMNI_TYPES)
EXACT = {"rtol": 0, "atol": 0}


def make_thinker_without_layers(model_type, **settings):
    config = make_omni_config(model_type, **settings).thinker_config
    return make_model_without_layers(get_omni_class(model_type, "Thinker"), config)


def assert_positions_match_model(model, batch):
    keywords = dict(batch)
    ids, keywords["second_per_grid_ts"] = (
        keywords.pop("input_ids"),
        keywords.pop("second_per_grids", None),
    )
    positions, deltas = model.get_rope_index(**batch)
    expected = (positions * batch["attention_mask"], deltas)
    config = MRopeConfig.from_hf(model.config)
    torch.testing.assert_close(serveops.mrope_positions(ids, config, **keywords), expected, **EXACT)
    torch.testing.assert_close(
        compute_reference_positions(ids, config, keywords), expected, **EXACT
    )


@pytest.mark.parametrize("media", MEDIA)
@pytest.mark.parametrize(
    "settings",
    [{}, {"merge_size": 3, "tokens_per_second": 13, "seconds_per_chunk": 1, "audio_window": 30}],
    ids=len,
)
def test_mrope_positions_matches_transformers(model_type, media, settings, device):
    model = make_thinker_without_layers(model_type, **settings)
    for seed in range(6):
        assert_positions_match_model(
            model, make_random_omni_batch(model.config, seed, MEDIA[media], device)
        )


def test_mrope_positions_ignores_order_of_video_and_audio_ids(model_type, device):
    model = make_thinker_without_layers(model_type)
    batch = make_random_omni_batch(model.config, 0, ["video with audio"], device)
    is_video_or_audio = (batch["input_ids"] == VIDEO) | (batch["input_ids"] == AUDIO)
    original_ids = batch["input_ids"].clone()
    for row, is_selected in zip(batch["input_ids"], is_video_or_audio, strict=True):
        run_indices = (~is_selected).cumsum(0)[is_selected]
        row[is_selected] = row[is_selected][(run_indices * 1000 + row[is_selected]).argsort()]
    assert not torch.equal(batch["input_ids"], original_ids)
    assert_positions_match_model(model, batch)


def test_from_hf_reads_whole_config_and_thinker_config_alike(model_type, tmp_path):
    config = make_omni_config(
        model_type, merge_size=3, tokens_per_second=13, seconds_per_chunk=1, audio_window=30
    )
    config.save_pretrained(tmp_path)
    rule = {"omni": "qwen2.5", "seconds_per_chunk": 1}
    if model_type == "qwen3_omni_moe":
        rule = {"omni": "qwen3", "audio_window": 30}
    expected = MRopeConfig(IMAGE, VIDEO, 3, tokens_per_second=13, audio_token_id=AUDIO, **rule)
    for source in (config, config.thinker_config, config.thinker_config.to_dict(), tmp_path):
        assert MRopeConfig.from_hf(source) == expected
    with pytest.raises(ValueError, match="whole config"):
        MRopeConfig.from_hf(config.talker_config)


def test_patch_preserves_thinker_outputs(model_type, device):
    model = make_tiny_thinker(model_type, device)
    patched_model = patch(copy.deepcopy(model))
    batch = make_random_omni_batch(
        model.config, 2, MEDIA["all, video with audio"], device, max_size=2
    )
    inputs = add_media_features(batch)
    for run_model in (
        lambda model: model(**inputs).logits,
        lambda model: generate_with_logits(model, inputs),
    ):
        result, call_count = count_op_calls(lambda run_model=run_model: run_model(patched_model))
        assert call_count == 1
        torch.testing.assert_close(result, run_model(model), rtol=1e-4, atol=1e-4)


def test_patch_replaces_thinker_and_talker_of_whole_model(model_type, device):
    config = make_omni_config(model_type, merge_size=3, tokens_per_second=13)
    model = make_model_without_layers(get_omni_class(model_type, ""), config)
    model.thinker = make_model_without_layers(
        get_omni_class(model_type, "Thinker"), config.thinker_config
    )
    model.talker = make_model_without_layers(
        get_omni_class(model_type, "Talker"), config.talker_config
    )
    batch = make_random_omni_batch(config.thinker_config, 1, ["image", "video"], device)
    expected = model.thinker.get_rope_index(**batch)
    for submodel in patch(model).children():
        result, call_count = count_op_calls(
            lambda submodel=submodel: submodel.get_rope_index(**batch)
        )
        assert call_count == 1
        torch.testing.assert_close(result, expected, **EXACT)


def test_patch_accepts_all_input_of_unpatched_model(model_type, device):
    model, patched_model = (
        make_thinker_without_layers(model_type),
        patch(make_thinker_without_layers(model_type)),
    )
    ids = torch.tensor([[5, 6, START, *[IMAGE] * 4, END], [7] * 8], device=device.device)
    grids = ids.new_tensor([[1, 4, 4]])
    audio_batch = make_random_omni_batch(model.config, 3, MEDIA["all, video with audio"], device)
    for batch in (
        {"input_ids": ids, "image_grid_thw": grids, "attention_mask": (ids < IMAGE).long()},
        {"input_ids": ids, "image_grid_thw": grids, "attention_mask": 2 - (ids != 6).long()},
        {
            "input_ids": ids.where(ids != START, 9),
            "image_grid_thw": grids,
            "attention_mask": ids > 0,
        },
        {"input_ids": ids[:1], "attention_mask": (ids[:1] == 5).long()},
        audio_batch | {"second_per_grids": audio_batch["second_per_grids"].bfloat16()},
        audio_batch | {"attention_mask": audio_batch["attention_mask"].cpu().numpy()},
        audio_batch | {"audio_seqlens": audio_batch["audio_seqlens"].repeat(2)},
    ):
        expected = model.get_rope_index(**batch)
        torch.testing.assert_close(patched_model.get_rope_index(**batch), expected, **EXACT)
