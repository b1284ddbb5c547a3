"""Tiny Omni models of transformers, and random batches for them."""

import numpy as np
import torch
import transformers

from serveops import MRopeConfig
from serveops.testing import prompts
from tests.support.vision_models import END, IMAGE, PATCH, START, VIDEO, make_tiny_subconfigs

# The class name prefix of each model_type.
OMNI_TYPES = {"qwen2_5_omni": "Qwen2_5Omni", "qwen3_omni_moe": "Qwen3OmniMoe"}
AUDIO, AUDIO_START, AUDIO_END = range(106, 109)
MEL_BINS = 8
# The media kinds of a batch. transformers cannot mix videos with and without audio.
MEDIA = {
    "audio": ["audio"],
    "video": ["video"],
    "audio in video": ["video with audio"],
    "all, video without audio": ["image", "audio", "video"],
    "all, video with audio": ["image", "audio", "video with audio"],
}


def make_omni_config(
    model_type, merge_size=2, tokens_per_second=25, seconds_per_chunk=2, audio_window=50
):
    text_config, vision_config = make_tiny_subconfigs(model_type, merge_size)
    audio_config = {
        **dict.fromkeys(["d_model", "encoder_ffn_dim", "downsample_hidden_size"], 16),
        **dict.fromkeys(["encoder_layers", "encoder_attention_heads"], 1),
        "num_mel_bins": MEL_BINS,
        "output_dim": text_config["hidden_size"],
        "n_window": audio_window,
    }
    suffix = "index" if model_type == "qwen2_5_omni" else "id"
    common_settings = {
        f"image_token_{suffix}": IMAGE,
        f"video_token_{suffix}": VIDEO,
        f"audio_token_{suffix}": AUDIO,
        "vision_start_token_id": START,
        "audio_start_token_id": AUDIO_START,
        "position_id_per_seconds": tokens_per_second,
        "seconds_per_chunk": seconds_per_chunk,
    }
    return transformers.AutoConfig.for_model(
        model_type,
        thinker_config={
            "text_config": text_config,
            "vision_config": vision_config,
            "audio_config": audio_config,
            **common_settings,
        },
        talker_config={"spatial_merge_size": merge_size, **common_settings},
    )


def get_omni_class(model_type, component):
    return getattr(transformers, f"{OMNI_TYPES[model_type]}{component}ForConditionalGeneration")


def make_tiny_thinker(model_type, device):
    torch.manual_seed(0)
    config = make_omni_config(model_type).thinker_config
    model = get_omni_class(model_type, "Thinker")._from_config(
        config, experts_implementation="eager"
    )
    return model.to(device.device).eval().requires_grad_(False)


def make_random_omni_batch(thinker_config, seed, kinds, device, max_size=7):
    """Returns random `get_rope_index` arguments with media `kinds`. One prompt is text only."""
    random = np.random.default_rng(seed)
    merge_size = thinker_config.vision_config.spatial_merge_size
    # Defined independently of MRopeConfig.from_hf, which is under test.
    layout = MRopeConfig(
        IMAGE,
        VIDEO,
        merge_size,
        tokens_per_second=thinker_config.position_id_per_seconds,
        omni="qwen3" if thinker_config.model_type.startswith("qwen3") else "qwen2.5",
        audio_token_id=AUDIO,
        audio_window=thinker_config.audio_config.n_window,
    )
    media = prompts.OmniMedia(layout)

    def make_text():
        return "T" * int(2 ** random.uniform(0, max_size) - 1)

    def make_item(kind):
        grid = [
            random.integers(1, max_size + 1),
            *(random.integers(1, max_size // 2 + 2, 2) * merge_size),
        ]
        length = random.integers(3, random.choice([4, 100]) * max_size)
        if kind in ("image", "audio"):
            return media.add_image([1, *grid[1:]]) if kind == "image" else media.add_audio(length)
        seconds = 2 / random.choice([0.11, 0.5, 0.7, 1, 2, 2.4, 3, 7.5, 29.97])
        return media.add_video(grid, seconds, length if kind == "video with audio" else 0)

    rows = [
        random.permutation(kinds),
        [],
        *(random.choice(kinds, random.integers(1, 5)) for _ in range(2)),
    ]
    texts = [
        "".join(make_text() + make_item(kind) for kind in row) + make_text() + "TT" for row in rows
    ]
    batch = prompts.pad_prompts(texts, layout, side=("left", "right")[seed % 2])
    ids = batch["input_ids"]
    is_text, *marker_masks = (ids == token for token in prompts.encode_prompt("TSEBF"))
    ids[is_text] = random.integers(1, IMAGE, is_text.sum())
    for is_selected, token in zip(marker_masks, (START, END, AUDIO_START, AUDIO_END), strict=True):
        ids[is_selected] = token
    batch |= media.get_arguments()
    batch["second_per_grids"] = batch.pop("second_per_grid_ts")
    use_audio_in_video = batch.pop("use_audio_in_video")
    tensors = {
        name: torch.tensor(array).to(device.device) for name, array in batch.items() if len(array)
    }
    return tensors | {"use_audio_in_video": use_audio_in_video}


def add_media_features(batch):
    """Returns `batch` with the other inputs of a thinker's forward."""
    inputs, generator = dict(batch), torch.Generator().manual_seed(0)

    def make_features(*shape):
        return torch.randn(*shape, generator=generator).to(batch["input_ids"].device)

    for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
        if (grids := batch.get(f"{kind}_grid_thw")) is not None:
            inputs[name] = make_features(int(grids.prod(1).sum()), 3 * PATCH * PATCH)
    inputs["video_second_per_grid"] = inputs.pop("second_per_grids")
    lengths = inputs.pop("audio_seqlens")
    frames = torch.arange(int(lengths.max()), device=lengths.device)
    inputs["input_features"] = make_features(len(lengths), MEL_BINS, len(frames))
    inputs["feature_attention_mask"] = (frames < lengths[:, None]).long()
    return inputs
