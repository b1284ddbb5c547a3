"""M-RoPE positions as serving engines compute them: in NumPy, a run of tokens at a time."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from serveops import MRopeConfig


def compute_prompt_positions(
    ids: Iterable[np.ndarray],
    image_grids: Any,
    video_grids: Any,
    config: MRopeConfig = MRopeConfig(),
) -> tuple[np.ndarray, np.ndarray]:
    """Returns packed positions and deltas. The temporal position advances by 1 per frame."""
    queues = {
        config.image_token_id: iter(image_grids.tolist()),
        config.video_token_id: iter(video_grids.tolist()),
    }
    merge_size, prompt_positions, deltas = config.spatial_merge_size, [], []
    for prompt in ids:
        token_kinds = prompt * (
            (prompt == config.image_token_id) | (prompt == config.video_token_id)
        )
        boundaries = [0, *(np.flatnonzero(np.diff(token_kinds)) + 1).tolist(), len(token_kinds)]
        cursor, runs = 0, []
        for start, end in pairwise(boundaries):
            if token_kinds[start]:
                frame_count, height, width = next(queues[token_kinds[start]])
                runs.append(
                    np.indices((frame_count, height // merge_size, width // merge_size)).reshape(
                        3, -1
                    )
                    + cursor
                )
                cursor += max(frame_count, height // merge_size, width // merge_size)
            else:
                runs.append(
                    np.broadcast_to(np.arange(cursor, cursor + end - start), (3, end - start))
                )
                cursor += end - start
        prompt_positions.append(np.concatenate(runs, axis=1))
        deltas.append([cursor - len(prompt)])
    return np.concatenate(prompt_positions, axis=1), np.array(deltas)
