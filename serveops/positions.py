"""M-RoPE positions for vision-language prompts."""

from typing import NamedTuple

from serveops.arguments.scalars import to_optional_tensor
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import make_value_error, mark_paddle_api
from serveops.mrope.config import OMNI_FAMILY_CODES, MRopeConfig


class MRopePositions(NamedTuple):
    """Both are int64, or float32 for Qwen3-Omni.

    Attributes:
        positions: `[3, *input_ids.shape]`: the time, height and width of each token.
        deltas: `[B, 1]`: what each prompt's generated tokens add to their index.
    """

    positions: Tensor
    deltas: Tensor


@mark_paddle_api
def mrope_positions(
    input_ids: Tensor,
    config: MRopeConfig = MRopeConfig(),
    *,
    image_grid_thw: Tensor | None = None,
    video_grid_thw: Tensor | None = None,
    second_per_grid_ts: Tensor | None = None,
    attention_mask: Tensor | None = None,
    mm_token_type_ids: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    audio_seqlens: Tensor | None = None,
    use_audio_in_video: bool = False,
) -> MRopePositions:
    """The time, height and width position of every token, as int64, or float32 for Qwen3-Omni.

    `[B, L]` ids give positions `[3, B, L]`. `[L]` ids give `[3, L]`. With `cu_seqlens`, `[L]` or
    `[1, L]` ids are B packed prompts (tokens past its end get 0). `deltas` is `[B, 1]`; a generated
    token's position is its index among the unmasked tokens plus its prompt's delta.

    Placeholders are found by id or, if given, by `mm_token_type_ids` (0 text, 1 image, 2 video, 3
    audio). Image grids and video grids are two `[N, 3]` queues, consumed in order across the batch;
    an all-zero row is padding. A grid is a block of `T*H*W` tokens, after the config's merges.

    `attention_mask` and `mm_token_type_ids` have the shape of the ids, `cu_seqlens` is `[B + 1]`,
    and `second_per_grid_ts` has one value for each row of `video_grid_thw`.

    Masked tokens get 0. For the rest, a cursor `c` starts at 0 in each prompt:

    - a text token gets `(c, c, c)`; then `c += 1`;
    - token `j` of a block gets `(c + tau(j // (H*W)), c + (j // W) % H, c + j % W)`; after the
      block, `c += max(tau(T-1) + 1, H, W)`;
    - `tau(k) = k`, but for video with `tokens_per_second` it is
      `trunc(k * (s * tokens_per_second))`, with `s` that video's float32 `second_per_grid_ts`.

    Seconds need a config with `tokens_per_second`, or one from `MRopeConfig.from_hf`, which knows
    whether its family uses them.

    The Omni models have a third queue, `audio_seqlens`: each clip's number of feature frames, with
    0 as padding. With `use_audio_in_video`, a run of both video and audio placeholders is one video
    with its sound. docs/positions.md has their rules.

    For every model, ids of -1 at the end of a prompt get the positions of generated tokens, and
    leave the delta unchanged.

    Invalid input values: placeholders and grids that do not match, sizes that a merge does not
    divide, negative or non-finite seconds, other token types. Fallback output: any positions.

    >>> ids = np.array([7, 151652, 151655, 151655, 151655, 151655, 151653, 7])
    >>> mrope_positions(ids, image_grid_thw=[[1, 4, 4]]).positions
    array([[0, 1, 2, 2, 2, 2, 4, 5],
           [0, 1, 2, 2, 3, 3, 4, 5],
           [0, 1, 2, 3, 2, 3, 4, 5]])
    """
    op = "mrope_positions"
    backend = get_backend(op, "input_ids", input_ids)
    if not isinstance(config, MRopeConfig):
        raise TypeError(
            f"{op}: config must be an MRopeConfig, got {type(config).__name__}; "
            "MRopeConfig.from_hf reads a transformers config"
        )
    if second_per_grid_ts is not None and config.tokens_per_second is None:
        _check_seconds_are_unused(config, video_grid_thw, second_per_grid_ts)
    omni, positions_per_chunk = 0, 1
    if config.omni is not None:
        omni, positions_per_chunk = _get_omni_settings(config, video_grid_thw, second_per_grid_ts)
    to_device = backend.to_device  # Seven calls of `to_optional_tensor` would slow this op.
    results = backend.ops.mrope_positions(
        input_ids,
        None
        if image_grid_thw is None
        else to_device(op, "image_grid_thw", image_grid_thw, input_ids),
        None
        if video_grid_thw is None
        else to_device(op, "video_grid_thw", video_grid_thw, input_ids),
        None
        if second_per_grid_ts is None
        else to_device(op, "second_per_grid_ts", second_per_grid_ts, input_ids, "float32"),
        None
        if attention_mask is None
        else to_device(op, "attention_mask", attention_mask, input_ids),
        None
        if mm_token_type_ids is None
        else to_device(op, "mm_token_type_ids", mm_token_type_ids, input_ids),
        None if cu_seqlens is None else to_device(op, "cu_seqlens", cu_seqlens, input_ids),
        config.image_token_id,
        config.video_token_id,
        config.spatial_merge_size,
        config.temporal_merge_size,
        config.tokens_per_second,
        config.split_video_frames,
        config.time_precision == "float64",
        None if audio_seqlens is None else to_device(op, "audio_seqlens", audio_seqlens, input_ids),
        bool(use_audio_in_video),
        omni,
        config.audio_token_id,
        positions_per_chunk,
        config.audio_window,
    )
    return MRopePositions(*results)


def _is_empty(rows: Tensor) -> bool:
    if isinstance(rows, (list, tuple)):
        return len(rows) == 0
    return rows is None or 0 in tuple(getattr(rows, "shape", ()))


def _check_seconds_are_unused(config: MRopeConfig, video_grids: Tensor, seconds: Tensor) -> None:
    """Raises unless the config's family is known to ignore `second_per_grid_ts`."""
    may_need_seconds = config.model_type is None and not config.split_video_frames
    if may_need_seconds and not _is_empty(video_grids) and not _is_empty(seconds):
        raise make_value_error(
            "mrope_positions: second_per_grid_ts would be ignored, since the config has no "
            "tokens_per_second; pass config=MRopeConfig.from_hf(model.config), or leave it out"
        )


def _get_omni_settings(
    config: MRopeConfig, video_grids: Tensor, seconds: Tensor
) -> tuple[int, int]:
    """Returns the native op's `omni` and `positions_per_chunk`."""
    if seconds is None and not _is_empty(video_grids):
        raise make_value_error(
            "mrope_positions: an Omni model's videos need second_per_grid_ts, which its processor "
            "calls video_second_per_grid"
        )
    positions_per_chunk = (config.tokens_per_second or 0) * config.seconds_per_chunk
    return OMNI_FAMILY_CODES[config.omni], int(
        positions_per_chunk
    ) if config.omni == "qwen2.5" else 1


@mark_paddle_api
def get_position_ids(out: Tensor, input_ids: Tensor, image_grid_thw: Tensor | None) -> Tensor:
    """Qwen2-VL positions as TGI-style servers ask for them: writes and returns `out`, `[L, 3]`.

    Every token strictly between a vision start (151652) and its end (151653) is a placeholder,
    whatever its id. There is one queue of grids, whose surplus rows are ignored; the merge is 2
    and each frame is one step. A text-only prompt needs no grids. `out` is int32 or int64.

    Invalid input values: as for `mrope_positions`, and a vision start that is never closed.

    >>> ids = np.array([7, 151652, 0, 0, 151653])
    >>> get_position_ids(np.empty((5, 3), np.int32), ids, [[1, 2, 4]]).tolist()
    [[0, 0, 0], [1, 1, 1], [2, 2, 2], [2, 2, 3], [4, 4, 4]]
    """
    op = "get_position_ids"
    backend = get_backend(op, "out", out)
    backend.ops.get_position_ids(
        out,
        backend.to_device(op, "input_ids", input_ids, out),
        to_optional_tensor(backend, op, "image_grid_thw", image_grid_thw, out),
    )
    return out
