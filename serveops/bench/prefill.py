"""What `serveops.integrations.transformers.patch` saves in a Qwen2.5-VL prefill. Prints JSON.

The model has random bfloat16 weights. Patched and unpatched calls alternate, each timed by the
wall clock from an idle device to an idle device, so that drift affects both equally.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from serveops.builder.torch_libraries import get_best_device
from serveops.core.broken_pipe import exit_on_broken_pipe
from serveops.integrations.transformers import patch, unpatch
from serveops.testing import prompts

MODELS: dict[str, dict[str, dict[str, Any]]] = {
    "7b": {
        "text": {
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
        },
        "vision": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
    },
    "tiny": {
        "text": {
            "hidden_size": 128,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
        },
        "vision": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1},
    },
}
# Prompts in the batch, then the image grids and the video grids of each. A patch is 14 pixels.
WORKLOADS: dict[str, tuple[int, list[list[int]], list[list[int]]]] = {
    "1 prompt, one 448x448 image": (1, [[1, 32, 32]], []),
    "1 prompt, a 16-frame 224x224 video": (1, [], [[8, 16, 16]]),
    "16 prompts, two 224x224 images each": (16, [[1, 16, 16]] * 2, []),
}
MIN_PAIR_COUNT = 3


def build_model(model_size: str, device: str) -> Any:
    text_config, vision_config = MODELS[model_size]["text"], MODELS[model_size]["vision"]
    rope_parameters = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text_config, "rope_parameters": rope_parameters},
        vision_config={
            **vision_config,
            "out_hidden_size": text_config["hidden_size"],
            "tokens_per_second": 2,
        },
    )
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    return model.eval()


def build_inputs(workload: str, device: str) -> dict[str, torch.Tensor]:
    prompt_count, image_grids, video_grids = WORKLOADS[workload]
    media = "".join(
        [*map(prompts.format_image, image_grids), *map(prompts.format_video, video_grids)]
    )
    arrays = prompts.pad_prompts(
        ["T" * 16 + media + "T" * (16 + row) for row in range(prompt_count)]
    )
    arrays["mm_token_type_ids"] = prompts.get_token_types(arrays["input_ids"])
    inputs = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    for grids, grid_name, pixel_name in (
        (image_grids * prompt_count, "image_grid_thw", "pixel_values"),
        (video_grids * prompt_count, "video_grid_thw", "pixel_values_videos"),
    ):
        if grids:
            inputs[grid_name] = torch.tensor(grids, device=device)
            shape = (int(np.prod(grids, axis=1).sum()), 3 * 2 * 14 * 14)
            inputs[pixel_name] = torch.randn(shape, dtype=torch.bfloat16, device=device)
    return inputs


def compare_patch_times(model: Any, call: Callable[[], object], seconds: float) -> dict[str, Any]:
    """Returns the median times of `call` without and with the patch, and the savings' quartiles."""
    synchronize = partial(torch.get_device_module(model.device).synchronize, model.device)

    def time_call_ms(set_patch_state: Callable[[Any], object]) -> float:
        set_patch_state(model)
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        return (time.perf_counter() - start) * 1e3

    time_call_ms(unpatch), time_call_ms(patch)  # Warm-up.
    unpatched_ms: list[float] = []
    patched_ms: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(unpatched_ms) < MIN_PAIR_COUNT or time.perf_counter() < deadline:
        variants = [(unpatched_ms, unpatch), (patched_ms, patch)]
        for times, set_patch_state in variants if len(unpatched_ms) % 2 else reversed(variants):
            times.append(time_call_ms(set_patch_state))
    saved_ms_quartiles = np.percentile(np.subtract(unpatched_ms, patched_ms), [25, 50, 75])
    return {
        "pairs": len(unpatched_ms),
        "transformers_ms": round(statistics.median(unpatched_ms), 3),
        "patched_ms": round(statistics.median(patched_ms), 3),
        "saved_ms_quartiles": saved_ms_quartiles.round(3).tolist(),
    }


@torch.inference_mode()
def measure_workload(model: Any, workload: str, seconds: float) -> dict[str, Any]:
    inputs = build_inputs(workload, model.device)
    return {
        "workload": workload,
        "tokens": int(inputs["attention_mask"].sum()),
        "positions": compare_patch_times(
            model, lambda: model.model.get_rope_index(**inputs), seconds / 10
        ),
        "prefill": compare_patch_times(model, lambda: model(**inputs, logits_to_keep=1), seconds),
    }


@exit_on_broken_pipe()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m serveops.bench.prefill", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="7b", help="7b needs about 20 GB")
    parser.add_argument("--device", default=get_best_device())
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing for each workload")
    options = parser.parse_args(argv)
    device = torch.device(options.device)
    if device.type == "cpu" and options.model != "tiny":
        parser.error(f"the {options.model} model needs an accelerator; on a CPU, use --model tiny")
    model = build_model(options.model, options.device)
    report = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "model": f"Qwen2.5-VL {options.model}",
        "parameters": model.num_parameters(),
        "attention": model.config._attn_implementation,
        "results": [measure_workload(model, workload, options.seconds) for workload in WORKLOADS],
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
