import copy
import pickle

import pytest
import torch
import transformers

import serveops
from serveops.integrations.transformers import patch, unpatch
from tests.support.snippets import read_snippet
from tests.support.vision_models import (
    END,
    IMAGE,
    KINDS,
    MODEL_TYPES,
    START,
    add_pixel_values,
    count_op_calls,
    generate_with_logits,
    make_random_batch,
    make_tiny_model,
    mark_known_image_failure,
)

pytestmark = pytest.mark.filterwarnings("ignore:serveops found an invalid input")


def list_supported_media():
    for model_type in MODEL_TYPES:
        if model_type == "paddleocr_vl":  # PaddleOCR-VL has no video encoder.
            yield model_type, ("image",)
        elif model_type.startswith("glm"):  # GLM cannot embed images and video in one batch.
            yield from ((model_type, (kind,)) for kind in KINDS)
        else:
            yield model_type, KINDS


@pytest.mark.parametrize(("model_type", "kinds"), list(list_supported_media()), ids=str)
def test_patch_preserves_forward_and_generate_outputs(model_type, kinds, device, request):
    mark_known_image_failure(request, model_type)
    model = make_tiny_model(model_type, device)
    patched_model = patch(copy.deepcopy(model))
    inputs = add_pixel_values(model, make_random_batch(model, seed=1, kinds=kinds))
    for run_model in (
        lambda model: model(**inputs).logits,
        lambda model: generate_with_logits(model, inputs),
    ):
        result, call_count = count_op_calls(lambda run_model=run_model: run_model(patched_model))
        assert call_count == 1
        torch.testing.assert_close(result, run_model(model), rtol=1e-4, atol=1e-4)


def test_documented_patch_example_preserves_tokens(device):
    model = make_tiny_model("qwen2_vl", device)
    inputs = add_pixel_values(model, make_random_batch(model, seed=6, kinds=["image"]))
    namespace = {"model": model, "inputs": inputs}
    _, call_count = count_op_calls(
        lambda: exec(read_snippet("transformers.md", "M-RoPE positions", "python"), namespace)
    )
    assert call_count == 1
    assert torch.equal(namespace["tokens"], model.generate(**inputs, max_new_tokens=8))


def test_patch_preserves_beam_search_outputs(device):
    model = make_tiny_model("qwen2_vl", device)
    inputs = add_pixel_values(model, make_random_batch(model, seed=2, kinds=["image"]))
    expected = generate_with_logits(model, inputs, num_beams=2)
    torch.testing.assert_close(generate_with_logits(patch(model), inputs, num_beams=2), expected)


def test_patch_gives_correct_video_positions_in_any_version(device):
    model = patch(make_tiny_model("qwen2_5_vl", device))
    token_types = torch.tensor([[0, 2, 2, 2, 0]], device=device.device)
    positions, deltas = model.model.get_rope_index(
        token_types, token_types, None, torch.tensor([[3, 2, 2]]), torch.tensor([0.5])
    )
    # 25 positions a second, and half a second a frame.
    assert positions[0].tolist() == [[0, 1, 13, 26, 27]]
    assert deltas.tolist() == [[23]]


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int32, torch.bfloat16], ids=str)
def test_patch_accepts_positional_and_unknown_arguments(mask_dtype, device):
    model = make_tiny_model("qwen2_vl", device)
    batch = make_random_batch(model, seed=3, kinds=["image"])
    ids, token_types = batch["input_ids"], batch["mm_token_type_ids"].int()
    arguments = (
        ids,
        token_types,
        batch["image_grid_thw"],
        None,
        batch["attention_mask"].to(mask_dtype),
    )
    unknown_keywords = {"second_per_grid_ts": "not Qwen2-VL's", "use_cache": True}
    expected = model.model.get_rope_index(*arguments, **unknown_keywords)
    torch.testing.assert_close(
        patch(model).model.get_rope_index(*arguments, **unknown_keywords), expected
    )


def test_patch_raises_op_error_when_fallback_fails(device):
    model = patch(make_tiny_model("qwen2_vl", device))
    batch = make_random_batch(model, seed=4)
    with pytest.raises(ValueError, match="mrope_positions"):
        model.model.get_rope_index(**batch | {"image_grid_thw": batch["image_grid_thw"][:-1]})


@pytest.mark.parametrize("model_type", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v"])
def test_patch_accepts_masked_dummy_image(model_type, device):
    model = make_tiny_model(model_type, device)
    ids = torch.tensor([[5, 6, START, *[IMAGE] * 4, END], [7] * 8], device=device.device)
    batch = {
        "input_ids": ids,
        "attention_mask": (ids < IMAGE).long(),
        "mm_token_type_ids": (ids == IMAGE).int(),
        "image_grid_thw": ids.new_tensor([[1, 4, 4]]),
    }
    inputs = add_pixel_values(model, batch)
    expected = model(**inputs).logits
    torch.testing.assert_close(patch(model)(**inputs).logits, expected, rtol=0, atol=0)
    serveops.check()


NONCANONICAL_INPUTS = {
    "unused image grids": ("image_grid_thw", lambda grids: grids.repeat(2, 1)),
    "unused video grids": ("video_grid_thw", lambda grids: grids.repeat(2, 1)),
    "odd grid sizes": ("image_grid_thw", lambda grids: grids + grids.new_tensor([0, 1, 1])),
    "int16 grids": ("image_grid_thw", torch.Tensor.short),
    "unused seconds": ("second_per_grid_ts", lambda seconds: seconds.repeat(2)),
    "negative seconds": ("second_per_grid_ts", torch.neg),
    "bfloat16 seconds": ("second_per_grid_ts", torch.Tensor.bfloat16),
    "float64 seconds": ("second_per_grid_ts", torch.Tensor.double),
    "a list of seconds": ("second_per_grid_ts", torch.Tensor.tolist),
    "uint8 token types": ("mm_token_type_ids", torch.Tensor.byte),
    "float token types": ("mm_token_type_ids", torch.Tensor.float),
}


@pytest.mark.skipif(
    "video" not in KINDS, reason="Video positions are wrong before transformers 5.27."
)
@pytest.mark.parametrize("input_name", NONCANONICAL_INPUTS)
def test_patch_matches_model_for_noncanonical_inputs(input_name, device):
    model = make_tiny_model("qwen2_5_vl", device)
    batch, (name, mutate) = make_random_batch(model, seed=4), NONCANONICAL_INPUTS[input_name]
    batch[name] = mutate(batch[name])
    expected = model.model.get_rope_index(**batch)
    torch.testing.assert_close(patch(model).model.get_rope_index(**batch), expected)


def test_patch_affects_one_model_until_unpatch(device):
    model, other_model = make_tiny_model("qwen2_vl", device), make_tiny_model("qwen2_vl", device)
    batch = make_random_batch(model, seed=5, kinds=["image"])

    def count_calls(model):
        return count_op_calls(lambda: model.model.get_rope_index(**batch))[1]

    patch(patch(torch.nn.ModuleDict({"wrapped": model})))
    assert (count_calls(model), count_calls(other_model)) == (1, 0)
    assert count_calls(copy.deepcopy(model)) == count_calls(pickle.loads(pickle.dumps(model))) == 1
    assert count_calls(unpatch(model)) == count_calls(unpatch(model)) == 0


def test_patch_rejects_old_transformers_version(device, monkeypatch):
    model = make_tiny_model("qwen2_vl", device)
    monkeypatch.setattr("transformers.__version__", "5.2.0")
    with pytest.raises(RuntimeError, match=r"5\.3 or newer, got 5\.2\.0"):
        patch(model)


def test_patch_rejects_unsupported_models(device):
    with pytest.raises(TypeError, match="got Linear"):
        patch(torch.nn.Linear(1, 1))
    model = make_tiny_model("qwen2_vl", device)
    model.model.config = transformers.AutoConfig.for_model("glm_image")
    with pytest.raises(ValueError, match="'glm_image' uses an unsupported"):
        patch(model)


def test_patch_accepts_config_subclass_and_manual_config(device):
    class TunedConfig(transformers.Qwen2VLConfig):
        model_type = "tuned"

    model = make_tiny_model("qwen2_vl", device, merge_size=3)
    batch = make_random_batch(model, seed=7)
    expected = model.model.get_rope_index(**batch)
    subclass_config = TunedConfig(vision_config={"spatial_merge_size": 3})
    manual_config = serveops.MRopeConfig(spatial_merge_size=3)
    for model_config, config in (
        (subclass_config, None),
        (transformers.PreTrainedConfig(), manual_config),
    ):
        model.model.config = model_config
        result, call_count = count_op_calls(
            lambda config=config: patch(model, config).model.get_rope_index(**batch)
        )
        assert call_count == 1
        torch.testing.assert_close(result, expected)
    with pytest.raises(TypeError, match="config must be an MRopeConfig"):
        patch(model, subclass_config)


@pytest.mark.parametrize("is_class_method", [True, False])
def test_patch_replaces_custom_method_only_with_config(is_class_method, device):
    def get_custom_rope_index(self, input_ids, mm_token_type_ids): ...

    model = make_tiny_model("qwen2_vl", device).model
    if is_class_method:
        model.__class__ = type("Tuned", (type(model),), {"get_rope_index": get_custom_rope_index})
    else:
        model.get_rope_index = get_custom_rope_index.__get__(model)
    with pytest.raises(TypeError, match=r"not from transformers.*pass an MRopeConfig"):
        patch(model)
    assert model.get_rope_index.__func__ is get_custom_rope_index
    ids = torch.zeros(1, 2, dtype=torch.int64, device=device.device)
    positions, _ = patch(model, serveops.MRopeConfig()).get_rope_index(ids, ids)
    assert positions.tolist() == [[[0, 1]]] * 3


def test_patch_rejects_remote_code_signature(device):
    class RemoteModel(torch.nn.Module):
        config = make_tiny_model("paddleocr_vl", device).config

        def get_rope_index(self, input_ids, image_grid_thw): ...

    with pytest.raises(TypeError, match=r"RemoteModel\.get_rope_index must start with"):
        patch(RemoteModel())
