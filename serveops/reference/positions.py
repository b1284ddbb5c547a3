from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from serveops.reference import faults
from serveops.reference import omni as omni_rules
from serveops.reference.checks import MAX_INT32, Checks

_TEXT, _IMAGE, _VIDEO, _AUDIO = 0, 1, 2, 3
# Each media kind's name, as it appears in the names of error codes.
_NAMES = {_IMAGE: "Image", _VIDEO: "Video", _AUDIO: "Audio"}
_MISSING_ROW_CODES = {_IMAGE: "kNoImageGrid", _VIDEO: "kNoVideoGrid", _AUDIO: "kNoAudioLength"}
_VISION_START_ID, _VISION_END_ID = 151652, 151653
_MAX_TIME_STEP = 2**36


class _InvalidValueError(Exception):
    """Stops writing positions at the first invalid value. Any positions are a valid fallback."""

    def __init__(self, row: int, code: str, value: object) -> None:
        super().__init__(row, faults.format_error(code, value))


@dataclass
class _Grid:
    """`blocks` equal blocks of `shape`, whose frames are `interval` apart."""

    row: int
    blocks: int
    shape: tuple[int, int, int]
    interval: Any = None

    @property
    def block_tokens(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    def get_frame_times(self, frames: np.ndarray) -> np.ndarray:
        if self.interval is None:
            return frames
        with np.errstate(all="ignore"):
            times: np.ndarray = frames.astype(self.interval.dtype) * self.interval
        return times

    def compute_positions(self) -> np.ndarray:
        frames, rows, columns = np.indices(self.shape).reshape(3, -1)
        return np.stack([self.get_frame_times(frames).astype(np.int64), rows, columns])


def _read_grid(
    kind: int, row: int, sizes: list[int], spatial_merge_size: int, temporal_merge_size: int = 1
) -> _Grid:
    merge_sizes = (
        temporal_merge_size if sizes[0] > 1 else 1,
        spatial_merge_size,
        spatial_merge_size,
    )
    frame_count, height, width = (
        size // merge_size for size, merge_size in zip(sizes, merge_sizes, strict=True)
    )
    invalid_sizes = [
        size
        for size, merge_size in zip(sizes, merge_sizes, strict=True)
        if size % merge_size or not 0 < size <= MAX_INT32
    ]
    if invalid_sizes or frame_count * height * width > MAX_INT32:
        raise _InvalidValueError(
            row, f"k{_NAMES[kind]}Grid", invalid_sizes[0] if invalid_sizes else max(sizes)
        )
    return _Grid(row, 1, (frame_count, height, width))


def _read_grid_rows(checks: Checks, name: str, grids: np.ndarray | None) -> list[list[int]]:
    if grids is None or grids.shape in ((0,), (0, 3)):
        return []
    if grids.shape[1:] != (3,):
        checks.reject_shape(name, grids, "shape [N, 3]")
    if len(grids) > 2**25:
        checks.reject_shape(name, grids, "at most 2^25 rows")
    return list(checks.read_ints(name, grids).tolist())


def _make_image_queue(rows: list[list[int]], merge_size: int) -> deque[_Grid]:
    return deque(
        _read_grid(_IMAGE, row, sizes, merge_size) for row, sizes in enumerate(rows) if any(sizes)
    )


def _write_prompt(
    prompt_index: int,
    token_indices: np.ndarray,
    kinds: np.ndarray,
    queues: dict[int, deque[_Grid]],
    out: np.ndarray,
    missing_row_codes: dict[int, str] = _MISSING_ROW_CODES,
) -> int:
    """Writes `out[:, token_indices]`, the prompt's unmasked tokens. Returns the final cursor."""
    run_ends = np.append(np.flatnonzero(kinds[1:] != kinds[:-1]) + 1, len(kinds))
    cursor = offset = 0
    while offset < len(kinds):
        kind = int(kinds[offset])
        run_length = int(run_ends[run_ends.searchsorted(offset, side="right")]) - offset
        if kind == _TEXT:
            block = np.arange(run_length)[None]
        elif kind not in (_IMAGE, _VIDEO):
            raise _InvalidValueError(prompt_index, "kTokenType", kind)
        elif not queues[kind]:
            raise _InvalidValueError(prompt_index, missing_row_codes[kind], token_indices[offset])
        else:
            grid = queues[kind][0]
            if run_length < grid.block_tokens:
                raise _InvalidValueError(prompt_index, f"k{_NAMES[kind]}Truncated", grid.row)
            block = grid.compute_positions()
            grid.blocks -= 1
            if grid.blocks == 0:
                queues[kind].popleft()
        out[:, token_indices[offset : offset + block.shape[1]]] = cursor + block
        cursor += int(block.max()) + 1
        offset += block.shape[1]
    return cursor


def _check_time(row: int, seconds: Any, last_time: Any) -> None:
    if not (seconds >= 0 and last_time < _MAX_TIME_STEP):
        raise _InvalidValueError(row, "kSeconds", seconds)


def _read_audio_rows(checks: Checks, lengths: np.ndarray | None) -> list[int]:
    if lengths is None or not len(column := checks.read_column("audio_seqlens", lengths, None)):
        return []
    if len(column) > 2**25:
        checks.reject_shape("audio_seqlens", lengths, "at most 2^25 rows")
    return list(checks.read_ints("audio_seqlens", column).tolist())


# For each media kind, the (row index, item) pairs of the rows that are not padding.
_OmniQueues = dict[int, deque[tuple[int, omni_rules.Item]]]


def _make_omni_queues(
    rule: omni_rules.Rule,
    image_grids: list[list[int]],
    video_grids: list[list[int]],
    seconds: np.ndarray,
    audio_lengths: list[int],
    merge_size: int,
) -> _OmniQueues:
    """Returns the queue of items for each media kind.

    If `video_grids` and `audio_lengths` are both empty, audio counts as text and has no queue.
    """
    queues: _OmniQueues = {_IMAGE: deque(), _VIDEO: deque()}
    for kind, rows in ((_IMAGE, image_grids), (_VIDEO, video_grids)):
        for row, sizes in enumerate(rows):
            if any(sizes):
                grid_seconds = seconds[row] if kind == _VIDEO else np.float32(1)
                item = omni_rules.Item(
                    *_read_grid(kind, row, sizes, merge_size).shape, grid_seconds
                )
                _check_time(row, grid_seconds, rule.get_frame_times(item, item.frames - 1))
                queues[kind].append((row, item))
    if video_grids or audio_lengths:
        queues[_AUDIO] = deque()
    for row, length in enumerate(audio_lengths):
        if not 0 <= length <= MAX_INT32:
            raise _InvalidValueError(row, "kAudioLength", length)
        if token_count := rule.count_audio_tokens(length):
            queues[_AUDIO].append((row, omni_rules.Item(audio=token_count)))
    return queues


def _take_item(
    prompt_index: int,
    token_index: int,
    run_kinds: np.ndarray,
    queues: _OmniQueues,
    audio_in_video: bool,
) -> omni_rules.Item:
    """Dequeues the item for the run of placeholders that starts at `token_index`."""
    kinds = np.unique(run_kinds).tolist()
    if len(kinds) > 1 and not (audio_in_video and kinds == [_VIDEO, _AUDIO]):
        raise _InvalidValueError(prompt_index, "kMixedRun", token_index)
    item = omni_rules.Item()
    for kind in kinds:
        if not queues[kind]:
            raise _InvalidValueError(prompt_index, _MISSING_ROW_CODES[kind], token_index)
        row, queued_item = queues[kind].popleft()
        if queued_item.tokens != np.count_nonzero(run_kinds == kind):
            raise _InvalidValueError(prompt_index, f"k{_NAMES[kind]}Run", row)
        item = item._replace(audio=queued_item.audio) if kind == _AUDIO else queued_item
    return item


def _write_omni_prompts(
    rule: omni_rules.Rule,
    prompts: list[tuple[int, int, np.ndarray]],
    all_kinds: np.ndarray,
    ids: np.ndarray,
    queues: _OmniQueues,
    audio_in_video: bool,
    positions: np.ndarray,
    deltas: np.ndarray,
) -> None:
    """Writes the `positions` and `deltas` of `prompts`.

    Each entry of `prompts` is (prompt index, start offset, indices of the unmasked tokens).
    """
    for prompt_index, start, token_indices in prompts:
        kinds = all_kinds[start + token_indices]
        if len(unknown_kinds := kinds[(kinds < _TEXT) | (kinds > _AUDIO)]):
            raise _InvalidValueError(prompt_index, "kOmniTokenType", unknown_kinds[0])
    for prompt_index, start, token_indices in prompts:
        kinds = all_kinds[start + token_indices]
        run_bounds = np.flatnonzero(
            np.diff(np.isin(kinds, list(queues)), prepend=False, append=False)
        )
        items = [
            _take_item(prompt_index, token_indices[begin], kinds[begin:end], queues, audio_in_video)
            for begin, end in run_bounds.reshape(-1, 2)
        ]
        text_lengths = np.diff([0, *run_bounds, len(kinds)])[::2].tolist()
        # Trailing ids of -1 are placeholders for the prompt's output tokens.
        is_padding = ids[start + token_indices[len(token_indices) - text_lengths[-1] :]] == -1
        output_count = int(is_padding[::-1].cumprod().sum())
        text_lengths[-1] -= output_count
        prompt_len = len(token_indices) - output_count
        prompt_positions = rule.compute_prompt_positions(text_lengths, [*items, omni_rules.Item()])
        positions[:, start + token_indices[:prompt_len]] = prompt_positions
        deltas[prompt_index] = (
            prompt_positions.max(initial=-1) + rule.dtype(1) - rule.dtype(prompt_len)
        )
        output_indices = np.arange(prompt_len, len(token_indices)).astype(rule.dtype)
        positions[:, start + token_indices[prompt_len:]] = output_indices + deltas[prompt_index]
    for kind, queue in queues.items():
        if queue:
            unused_token_count = sum(item.tokens for _, item in queue)
            raise _InvalidValueError(queue[0][0], f"k{_NAMES[kind]}Unused", unused_token_count)


def _check_ids(checks: Checks, input_ids: np.ndarray, max_rank: int, shape: str) -> np.ndarray:
    checks.expect_rank("input_ids", input_ids, 1, max_rank, shape)
    if input_ids.size >= 2**32:
        checks.reject_shape("input_ids", input_ids, "fewer than 2^32 tokens")
    return checks.read_ints("input_ids", input_ids).ravel()


def mrope_positions(
    input_ids: np.ndarray,
    image_grid_thw: np.ndarray | None,
    video_grid_thw: np.ndarray | None,
    second_per_grid_ts: np.ndarray | None,
    attention_mask: np.ndarray | None,
    mm_token_type_ids: np.ndarray | None,
    cu_seqlens: np.ndarray | None,
    image_token_id: int,
    video_token_id: int,
    spatial_merge_size: int,
    temporal_merge_size: int,
    tokens_per_second: float | None,
    split_video_frames: bool,
    double_time: bool,
    audio_seqlens: np.ndarray | None,
    use_audio_in_video: bool,
    omni: int,
    audio_token_id: int,
    positions_per_chunk: int,
    audio_window: int,
) -> tuple[np.ndarray, np.ndarray]:
    checks = Checks("mrope_positions")
    ids = _check_ids(checks, input_ids, 2, "[L] or [B, L]")
    image_grids = _read_grid_rows(checks, "image_grid_thw", image_grid_thw)
    video_grids = _read_grid_rows(checks, "video_grid_thw", video_grid_thw)
    seconds = np.ones(len(video_grids), np.float32)
    if second_per_grid_ts is not None:
        seconds = checks.read_column("second_per_grid_ts", second_per_grid_ts, len(video_grids))
    if not omni and (audio_seqlens is not None or use_audio_in_video):
        audio_argument = "use_audio_in_video=True" if audio_seqlens is None else "audio_seqlens"
        checks.reject_argument(
            "audio_seqlens and use_audio_in_video need an Omni model's config; "
            f"MRopeConfig.from_hf reads one. Got {audio_argument} with another config"
        )
    if omni and len(ids) > MAX_INT32:
        checks.reject_shape("input_ids", input_ids, "fewer than 2^31 tokens")
    audio_lengths = _read_audio_rows(checks, audio_seqlens)
    placeholder_masks = [
        ids == image_token_id,
        ids == video_token_id,
        (ids == audio_token_id) & bool(omni),
    ]
    kinds = np.select(placeholder_masks, [_IMAGE, _VIDEO, _AUDIO], _TEXT)
    if mm_token_type_ids is not None:
        kinds = checks.read_ints("mm_token_type_ids", mm_token_type_ids).ravel()
    is_unmasked = np.ones(len(ids), bool)
    if attention_mask is not None:
        is_integral = attention_mask.dtype.kind in "biu"
        checks.expect_dtype(
            "attention_mask", attention_mask, is_integral, "bool or an integer type"
        )
        is_unmasked = attention_mask.ravel() != 0
    for name, array in (
        ("attention_mask", attention_mask),
        ("mm_token_type_ids", mm_token_type_ids),
    ):
        if array is not None and array.shape != input_ids.shape:
            checks.reject_shape(name, array, f"the shape of input_ids, {list(input_ids.shape)}")
    bounds = np.arange((len(input_ids) if input_ids.ndim == 2 else 1) + 1) * input_ids.shape[-1]
    if cu_seqlens is not None:
        bounds = checks.read_cu_seqlens("cu_seqlens", cu_seqlens)
        if input_ids.shape[:-1] not in ((), (1,)):
            checks.reject_shape(
                "input_ids", input_ids, "shape [L] or [1, L] when cu_seqlens is given"
            )

    def read_video(row: int) -> _Grid:
        grid = _read_grid(_VIDEO, row, video_grids[row], spatial_merge_size, temporal_merge_size)
        if split_video_frames:
            grid.blocks, grid.shape = grid.shape[0], (1, *grid.shape[1:])
        if tokens_per_second is not None:
            precision = np.float64 if double_time else np.float32
            with np.errstate(all="ignore"):
                grid.interval = precision(seconds[row]) * precision(tokens_per_second)
            _check_time(row, seconds[row], grid.get_frame_times(np.array(grid.shape[0] - 1)))
        return grid

    rule = omni_rules.Rule(omni, tokens_per_second or 0, positions_per_chunk, audio_window)
    positions = np.zeros((3, len(ids)), rule.dtype)
    deltas = np.zeros((len(bounds) - 1, 1), rule.dtype)
    starts, ends, invalid_span = faults.clamp_spans(bounds, len(ids))
    faults.report_rows(checks.op, invalid_span)
    prompts = (
        (prompt_index, start, np.flatnonzero(is_unmasked[start:end]))
        for prompt_index, (start, end) in enumerate(zip(starts, ends, strict=True))
    )
    try:
        if omni:
            omni_queues = _make_omni_queues(
                rule, image_grids, video_grids, seconds, audio_lengths, spatial_merge_size
            )
            _write_omni_prompts(
                rule, list(prompts), kinds, ids, omni_queues, use_audio_in_video, positions, deltas
            )
        else:
            queues = {
                _IMAGE: _make_image_queue(image_grids, spatial_merge_size),
                _VIDEO: deque(
                    read_video(row) for row, sizes in enumerate(video_grids) if any(sizes)
                ),
            }
            for prompt_index, start, token_indices in prompts:
                out = positions[:, start:]
                cursor = _write_prompt(
                    prompt_index, token_indices, kinds[start + token_indices], queues, out
                )
                deltas[prompt_index] = cursor - len(token_indices)
            for kind, queue in queues.items():
                if unused_token_count := sum(grid.blocks * grid.block_tokens for grid in queue):
                    raise _InvalidValueError(
                        queue[0].row, f"k{_NAMES[kind]}Unused", unused_token_count
                    )
    except _InvalidValueError as error:
        faults.report_fault(checks.op, *error.args)
    return positions.reshape(3, *input_ids.shape), deltas


def get_position_ids(
    out: np.ndarray, input_ids: np.ndarray, image_grid_thw: np.ndarray | None
) -> None:
    checks = Checks("get_position_ids")
    checks.read_ints("out", out)
    checks.expect_rank("out", out, 2, 2, "[L, 3]")
    ids = _check_ids(checks, input_ids, 1, "[L]")
    if out.shape != (len(ids), 3):
        checks.reject_shape("out", out, f"shape [{len(ids)}, 3]")
    checks.expect_dtype(
        "out", out, out.itemsize == 8 or len(ids) <= MAX_INT32, "int64 past 2^31 tokens"
    )
    checks.expect_writable_array("out", out)
    image_grids = _read_grid_rows(checks, "image_grid_thw", image_grid_thw)

    token_indices = np.arange(len(ids))
    is_marker = (ids == _VISION_START_ID) | (ids == _VISION_END_ID)
    last_marker = np.maximum.accumulate(np.where(is_marker, token_indices, -1))
    open_after = (last_marker >= 0) & (ids[last_marker] == _VISION_START_ID)
    open_before = np.concatenate([[False], open_after])
    kinds = np.where(open_before[:-1] & open_after, _IMAGE, _TEXT)
    try:
        _write_prompt(
            0,
            token_indices,
            kinds,
            {_IMAGE: _make_image_queue(image_grids, 2)},
            out.T,
            {_IMAGE: "kNoMarkedGrid"},
        )
    except _InvalidValueError as error:
        faults.report_fault(checks.op, *error.args)
    if open_before[-1]:
        faults.report_fault(checks.op, 0, faults.format_error("kUnclosedVision", len(ids)))
