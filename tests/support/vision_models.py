"""Tiny transformers models of every M-RoPE family, and random batches for them."""

import copy
import functools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version

import serveops
from serveops import MRopeConfig
from serveops.testing import prompts

MODEL_TYPES = [
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "glm4v",
    "glm4v_moe",
    "ernie4_5_vl_moe",
    "paddleocr_vl",
    "glm_ocr",
]
# The other families put each frame in a separate block.
WHOLE_VIDEOS = ("qwen2_vl", "qwen2_5_vl", "ernie4_5_vl_moe", "paddleocr_vl")
VERSION = Version(transformers.__version__).release
# Before 5.27, transformers' video positions are wrong, so only images are compared.
KINDS = ("image", "video") if VERSION >= (5, 27) else ("image",)

IMAGE, VIDEO, START, END, VIDEO_START, VIDEO_END = range(100, 106)
PATCH = 2
# The default of 0.02 leaves attention so flat that wrong positions give the same logits.
INITIALIZER_RANGE = 0.2


def mark_known_image_failure(request, model_type):
    """Marks the test as an expected failure if transformers is wrong for `model_type`.

    Before 5.5.4, transformers scales a Qwen2.5-VL image's time by `tokens_per_second`.
    """
    if model_type == "qwen2_5_vl" and VERSION < (5, 5, 4):
        request.applymarker(pytest.mark.xfail(raises=AssertionError, strict=True))


def make_tiny_subconfigs(model_type, merge_size):
    """Returns the text and vision settings of a tiny model. Each family ignores unknown keys."""
    text_config = {
        **dict.fromkeys(["hidden_size", "intermediate_size"], 64),
        **dict.fromkeys(["num_attention_heads", "linear_num_value_heads"], 2),
        **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads"], 1),
        **dict.fromkeys(["head_dim", "linear_key_head_dim", "linear_value_head_dim"], 32),
        **dict.fromkeys(["bos_token_id", "eos_token_id"]),
        "pad_token_id": 0,
        "vocab_size": 128,
        "num_hidden_layers": 2,
        "initializer_range": INITIALIZER_RANGE,
        "partial_rotary_factor": 1.0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e2, "mrope_section": [6, 6, 4]},
    }
    if model_type.startswith("qwen3_5"):
        text_config["layer_types"] = ["linear_attention", "full_attention"]
    if model_type.startswith("ernie"):
        text_config |= {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [16, 16]}
    elif model_type.endswith("moe"):
        text_config |= {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
        text_config |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    vision_config = {
        **dict.fromkeys(["hidden_size", "embed_dim", "out_hidden_size", "intermediate_size"], 64),
        **dict.fromkeys(["num_heads", "num_attention_heads"], 2),
        **dict.fromkeys(["depth", "num_hidden_layers"], 1),
        **dict.fromkeys(["deepstack_visual_indexes", "fullatt_block_indexes"], (0,)),
        **dict.fromkeys(["image_size", "num_position_embeddings"], 16),
        "patch_size": PATCH,
        "temporal_patch_size": 1,
        "spatial_merge_size": merge_size,
        "tokens_per_second": 25,
        "initializer_range": INITIALIZER_RANGE,
    }
    return text_config, vision_config


def make_tiny_config(model_type, merge_size=2):
    text_config, vision_config = make_tiny_subconfigs(model_type, merge_size)
    return transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config,
        vision_config=vision_config,
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
        video_start_token_id=VIDEO_START,
        video_end_token_id=VIDEO_END,
    )


@functools.cache
def _build_cached_model(model_type, merge_size):
    torch.manual_seed(0)
    config = make_tiny_config(model_type, merge_size)
    return transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )


def make_tiny_model(model_type, device, merge_size=2):
    return (
        copy.deepcopy(_build_cached_model(model_type, merge_size))
        .to(device.device)
        .eval()
        .requires_grad_(False)
    )


def make_model_without_layers(model_class, config):
    """Returns a model with no layers, since `get_rope_index` needs none."""
    model = model_class.__new__(model_class)
    torch.nn.Module.__init__(model)
    vision_config = getattr(config, "vision_config", config)
    model.config, model.spatial_merge_size = (
        config,
        getattr(vision_config, "spatial_merge_size", None),
    )
    return model


def compute_reference_positions(ids, config, keywords):
    """Returns the positions of `ids` from the NumPy reference of `mrope_positions`."""
    arrays = {
        name: value.cpu().numpy() for name, value in keywords.items() if torch.is_tensor(value)
    }
    results = serveops.mrope_positions(ids.cpu().numpy(), config, **keywords | arrays)
    return tuple(torch.from_numpy(result).to(ids.device) for result in results)


def count_op_calls(function):
    """The result of `function`, and the number of its calls to `mrope_positions`."""
    target = "serveops.integrations.transformers.mrope_positions"
    with mock.patch(target, wraps=serveops.mrope_positions) as op:
        return function(), op.call_count


def generate_with_logits(model, inputs, **settings):
    result = model.generate(
        **inputs, max_new_tokens=3, return_dict_in_generate=True, output_logits=True, **settings
    )
    return result.sequences, result.logits


def make_random_batch(model, seed, *, kinds=KINDS, side="left", device=None):
    """Returns the outputs of the family's processor, without pixels. One prompt is text only."""
    random = np.random.default_rng(seed)
    model_type, merge_size = model.config.model_type, model.config.vision_config.spatial_merge_size
    # Defined independently of MRopeConfig.from_hf, which is under test.
    layout = MRopeConfig(
        IMAGE,
        VIDEO,
        spatial_merge_size=merge_size,
        temporal_merge_size=2 if model_type.startswith("ernie") else 1,
        split_video_frames=model_type not in WHOLE_VIDEOS,
    )
    grids = {"image": [], "video": []}

    def make_text():
        return "T" * random.integers(0, 9)

    def make_item(kind):
        frame_count = random.integers(2, 8) * layout.temporal_merge_size if kind == "video" else 1
        grids[kind].append(grid := [frame_count, *(random.integers(2, 5, 2) * merge_size)])
        return (
            prompts.format_video(grid, layout)
            if kind == "video"
            else prompts.format_image(grid, merge_size)
        )

    rows = [
        random.permutation(kinds),
        [],
        *(random.choice(kinds, random.integers(1, 4)) for _ in range(2)),
    ]
    texts = [
        "".join(make_text() + make_item(kind) for kind in row) + make_text() + "T" for row in rows
    ]
    batch = prompts.pad_prompts(texts, layout, side)
    ids = batch["input_ids"]
    batch["mm_token_type_ids"] = prompts.get_token_types(ids, layout)
    is_text, is_start, is_end = (ids == token for token in prompts.encode_prompt("TSE"))
    ids[is_text], ids[is_start], ids[is_end] = random.integers(1, IMAGE, is_text.sum()), START, END
    batch |= {f"{kind}_grid_thw": np.array(grid) for kind, grid in grids.items() if grid}
    if grids["video"] and model_type == "qwen2_5_vl":
        frame_rates = random.choice([0.5, 2, 2.4, 3, 7.5, 29.97], len(grids["video"]))
        batch["second_per_grid_ts"] = (2 / frame_rates).astype(np.float32)
    torch_device = model.device if device is None else device.device
    return {name: torch.from_numpy(array).to(torch_device) for name, array in batch.items()}


def add_pixel_values(model, batch):
    """Returns `batch` with the other inputs of the model's forward."""
    model_type, inputs = model.config.model_type, dict(batch)
    generator = torch.Generator().manual_seed(0)
    patch = (3, PATCH, PATCH) if model_type == "paddleocr_vl" else (3 * PATCH * PATCH,)
    for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if (grids := batch.get(f"{kind}_grid_thw")) is not None:
            pixels = torch.randn(int(grids.prod(1).sum()), *patch, generator=generator)
            inputs[name] = pixels.to(model.device)
    if model_type.startswith("glm"):  # In GLM, only token types distinguish video from images.
        inputs["input_ids"] = batch["input_ids"].masked_fill(batch["input_ids"] == VIDEO, IMAGE)
    if model_type.startswith("ernie"):
        inputs["moe_mm_token_type_ids"] = batch["mm_token_type_ids"]
    return inputs
