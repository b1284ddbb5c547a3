"""Workloads for M-RoPE positions."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import serveops
from serveops.bench.baselines.numpy_positions import compute_prompt_positions
from serveops.bench.workload import Baseline, Workload, scale_size
from serveops.testing import prompts


def _create_arguments(
    batch_size: int, prompt_length: int, image_grids: list[list[int]], video_grids: list[list[int]]
) -> tuple[torch.Tensor, ...]:
    media = [*map(prompts.format_image, image_grids), *map(prompts.format_video, video_grids)]
    text = "T" * ((prompt_length - sum(map(len, media))) // (len(media) + 1))
    ids = np.tile(
        prompts.encode_prompt((text + text.join(media)).ljust(prompt_length, "T")), (batch_size, 1)
    )
    grids = (
        np.array(rows * batch_size, np.int64).reshape(-1, 3) for rows in (image_grids, video_grids)
    )
    return tuple(torch.tensor(array) for array in (ids, *grids, prompts.get_token_types(ids)))


def _call_serveops(ids: Any, image_grids: Any, video_grids: Any, token_types: Any) -> Any:
    return serveops.mrope_positions(ids, image_grid_thw=image_grids, video_grid_thw=video_grids)


@cache
def _create_model() -> Any:
    from transformers import Qwen2VLConfig, Qwen2VLModel

    with torch.device("meta"):
        sizes = {"text_config": {"num_hidden_layers": 1}, "vision_config": {"depth": 1}}
        return Qwen2VLModel(Qwen2VLConfig(**sizes))


def _call_transformers(ids: Any, image_grids: Any, video_grids: Any, token_types: Any) -> Any:
    return _create_model().get_rope_index(
        input_ids=ids,
        mm_token_type_ids=token_types,
        image_grid_thw=image_grids,
        video_grid_thw=video_grids,
    )


def _call_numpy(ids: Any, image_grids: Any, video_grids: Any, token_types: Any) -> Any:
    positions, deltas = compute_prompt_positions(ids.cpu().numpy(), image_grids, video_grids)
    return tuple(
        torch.from_numpy(array).to(ids.device)
        for array in (positions.reshape(3, *ids.shape), deltas)
    )


def generate_workloads(scale: float) -> Iterator[Workload]:
    baselines = [
        Baseline("transformers", _call_transformers, is_capturable=False),
        Baseline("NumPy", _call_numpy, is_capturable=False),
    ]
    image_grid = [1, 48, 48]
    for name, batch_size, prompt_length, image_grids, video_grids, is_edge_case in (
        ("1 image in 1k", 1, 1024, [image_grid], [], False),
        ("8 images in 8k", 1, 8192, [image_grid] * 8, [], False),
        ("32 x 4k, 4 images each", 32, 4096, [image_grid] * 4, [], False),
        ("128k of video", 1, 131_072, [], [[60, 68, 128]], False),
        ("16 images in 17k", 1, 17_001, [image_grid] * 16, [], True),
        ("65536 x 4", 65_536, 4, [], [], True),
    ):
        arguments = partial(
            _create_arguments,
            scale_size(batch_size, scale),
            prompt_length,
            image_grids,
            video_grids,
        )
        yield Workload(
            "mrope_positions",
            name,
            arguments,
            _call_serveops,
            baselines,
            reads_per_write=1 / 3,
            is_edge_case=is_edge_case,
        )

    def create_prompt() -> tuple[torch.Tensor, ...]:
        ids, image_grids, _, _ = _create_arguments(1, 8192, [image_grid] * 8, [])
        return ids.new_empty(8192, 3), ids[0], image_grids

    yield Workload(
        "get_position_ids",
        "8 images in 8k",
        create_prompt,
        serveops.get_position_ids,
        reads_per_write=1 / 3,
    )
