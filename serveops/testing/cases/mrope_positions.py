from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from serveops import MRopeConfig
from serveops.testing.case import (
    Arguments,
    Case,
    Suite,
    format_fault,
    make_case_factory,
    make_cu_seqlens,
)
from serveops.testing.cases.gather import list_invalid_cu_seqlens
from serveops.testing.cases.omni import generate_omni_arguments, list_omni_cases
from serveops.testing.prompts import (
    encode_prompt,
    format_image,
    format_video,
    get_token_types,
    pad_prompts,
)
from serveops.testing.random_inputs import generate_batch, generate_grid, generate_size

_TIMED = MRopeConfig(tokens_per_second=2)
_SPLIT = MRopeConfig(split_video_frames=True)
_TRUNCATED = format_fault(0, "kImageTruncated", 0)
_make_case = make_case_factory("mrope_positions")


def _list_mrope_cases() -> Iterator[Case]:
    yield from _list_worked_examples()
    yield from _list_batch_cases()
    yield from _list_invalid_cases()
    yield from list_omni_cases()


def _make_prompt_case(
    name: str, prompt: str, image_grids: Any = None, video_grids: Any = None, **arguments: Any
) -> Case:
    return _make_case(
        name,
        input_ids=encode_prompt(prompt),
        image_grid_thw=image_grids,
        video_grid_thw=video_grids,
        **arguments,
    )


def _parse_expected_digits(
    time_positions: str, height_positions: str, width_positions: str, delta: int
) -> list[Any]:
    return [
        [
            [int(digit) for digit in axis]
            for axis in (time_positions, height_positions, width_positions)
        ],
        [[delta]],
    ]


def _list_worked_examples() -> Iterator[Case]:
    yield _make_prompt_case(
        "image",
        "TSIIIIET",
        [[1, 4, 4]],
        expected=_parse_expected_digits("01222245", "01223345", "01232345", -2),
    )
    yield _make_prompt_case(
        "one token", "TSIE", [[1, 2, 2]], expected=_parse_expected_digits("0123", "0123", "0123", 0)
    )
    expected = _parse_expected_digits("0111456689", "0123456689", "0111456789", 0)
    yield _make_prompt_case(
        "3 x 1 grid then 1 x 2 grid", "SIIIESIIET", [[1, 6, 2], [1, 2, 4]], expected=expected
    )
    expected = _parse_expected_digits("011335567", "011111167", "012121267", -1)
    yield _make_prompt_case(
        "video", "SVVVVVVET", None, [[3, 2, 4]], config=_TIMED, expected=expected
    )
    video_arguments: dict[str, Any] = {
        "prompt": "SVVVVE",
        "video_grids": [[4, 2, 2]],
        "config": _TIMED,
    }
    expected = _parse_expected_digits("012456", "011116", "011116", 1)
    yield _make_prompt_case(
        "fractional seconds", **video_arguments, second_per_grid_ts=[0.75], expected=expected
    )
    expected = _parse_expected_digits("012467", "011117", "011117", 2)
    yield _make_prompt_case(
        "float32 time", **video_arguments, second_per_grid_ts=[2 / 2.4], expected=expected
    )
    video_arguments["config"] = replace(_TIMED, time_precision="float64")
    expected = _parse_expected_digits("012456", "011116", "011116", 1)
    yield _make_prompt_case(
        "float64 time", **video_arguments, second_per_grid_ts=[2 / 2.4], expected=expected
    )
    yield _make_prompt_case(
        "model_type that ignores second_per_grid_ts",
        "VVV",
        video_grids=[[3, 2, 2]],
        config=MRopeConfig.from_hf({"model_type": "qwen2_vl"}),
        second_per_grid_ts=[2.0],
        expected=_parse_expected_digits("012", "000", "000", 0),
    )
    yield _make_prompt_case(
        "empty second_per_grid_ts", "TT", second_per_grid_ts=np.zeros(0, np.float32)
    )
    expected = _parse_expected_digits("0122456779", "0122456779", "0123456789", 0)
    yield _make_prompt_case(
        "split frames", "TSVVETSVVE", None, [[2, 2, 4]], config=_SPLIT, expected=expected
    )
    expected = _parse_expected_digits("01234", "01134", "01134", 0)
    merged_config = MRopeConfig(temporal_merge_size=2)
    yield _make_prompt_case(
        "merged frames",
        "SVVEV",
        None,
        [[4, 2, 2], [1, 2, 2]],
        config=merged_config,
        expected=expected,
    )
    expected = _parse_expected_digits("00012", "00012", "00012", 0)
    yield _make_prompt_case(
        "masked", "PPTTT", attention_mask=[False, False, True, True, True], expected=expected
    )
    expected = _parse_expected_digits("00023", "00023", "00123", 0)
    yield _make_prompt_case(
        "mask in a block", "IIITT", [[1, 2, 4]], attention_mask=[1, 0, 7, 1, 1], expected=expected
    )
    yield _make_prompt_case(
        "adjacent images", "IIIIII", [[1, 4, 4], [0, 0, 0], [1, 4, 2], [0, 0, 0]]
    )
    yield _make_prompt_case(
        "mm_token_type_ids overrides input_ids",
        "IITT",
        None,
        [[2, 2, 2]],
        mm_token_type_ids=[0, 2, 2, 0],
    )
    yield _make_prompt_case("empty float grids", "TT", np.zeros(0, np.float32), np.zeros((0, 3)))
    yield _make_prompt_case("no tokens", "", [])


def _generate_prompts(
    prompt_count: int, max_text_length: int, scale: int, config: MRopeConfig
) -> tuple[list[str], dict[str, Any]]:
    """Prompts with text runs below `max_text_length` and grid sizes below 2 * `scale`."""
    random = np.random.default_rng(prompt_count)
    image_grids, video_grids, prompts = [], [], []
    for _ in range(prompt_count):
        prompt = "T" * random.integers(max_text_length)
        for is_video in random.integers(2, size=random.integers(4)):
            grid = [2 * int(size) for size in random.integers(1, scale, size=3)]
            if is_video:
                video_grids.append(grid)
            else:
                image_grids.append(grid := [1, *grid[1:]])
            prompt += (
                format_video(grid, config) if is_video else format_image(grid)
            ) + "T" * random.integers(max_text_length)
        prompts.append(prompt)
    seconds = random.uniform(0, 3, len(video_grids)).astype(np.float32)
    media_inputs = {"image_grid_thw": image_grids, "video_grid_thw": video_grids}
    time_arguments = {} if config.tokens_per_second is None else {"second_per_grid_ts": seconds}
    return prompts, {"config": config, **media_inputs, **time_arguments}


def _list_batch_cases() -> Iterator[Case]:
    for name, prompt_count, max_text_length, scale, config in (
        ("short prompts", 5, 9, 3, _TIMED),
        ("multiple tiles", 4, 300, 8, _SPLIT),
        ("long prompts", 6, 4000, 16, _TIMED),
        ("700 prompts", 700, 3, 3, MRopeConfig(temporal_merge_size=2)),
    ):
        prompts, media_inputs = _generate_prompts(prompt_count, max_text_length, scale, config)
        yield _make_case(f"{name} padded", **pad_prompts(prompts), **media_inputs)
        ids = encode_prompt("".join(prompts) + "IT")
        bounds = make_cu_seqlens(np.array([len(prompt_text) for prompt_text in prompts]))
        yield _make_case(f"{name} packed", input_ids=ids, cu_seqlens=bounds, **media_inputs)
    prompts, media_inputs = _generate_prompts(5, 9, 3, _SPLIT)
    padded_inputs = pad_prompts(prompts, side="right")
    yield _make_case(
        "token types",
        **padded_inputs,
        **media_inputs,
        mm_token_type_ids=get_token_types(padded_inputs["input_ids"]),
    )
    for dtype in ("uint8", "int16"):
        mask = padded_inputs["attention_mask"].astype(dtype)
        yield _make_case(
            f"{dtype} mask",
            input_ids=padded_inputs["input_ids"],
            attention_mask=mask,
            **media_inputs,
        )
    yield _make_case("70000 prompts", input_ids=np.full((70_000, 2), 7))
    expected = [[[[0, 1, 0, 1, 2]]] * 3, [[0], [0]]]
    yield _make_case("one packed row", input_ids=[[7] * 5], cu_seqlens=[0, 2, 5], expected=expected)
    yield _make_prompt_case("empty prompts", "TTT", cu_seqlens=[0, 0, 2, 2, 2, 3, 3])
    yield _make_prompt_case("no prompts", "TI", cu_seqlens=[0])
    yield _make_case("empty batch", input_ids=np.zeros((0, 4), np.int64))
    yield _make_case("no columns", input_ids=np.zeros((3, 0), np.int64))


def _list_invalid_cases() -> Iterator[Case]:
    fault = format_fault(0, "kNoImageGrid", 4)
    yield _make_prompt_case("too few grids", "SIESIE", [[1, 2, 2]], fault=fault)
    fault = format_fault(0, "kNoVideoGrid", 2)
    yield _make_prompt_case("no grids", "TSVE", fault=fault)
    fault = format_fault(1, "kImageUnused", 5)
    yield _make_prompt_case(
        "unused image grids", "SIE", [[1, 2, 2], [1, 4, 4], [1, 2, 2]], fault=fault
    )
    yield _make_prompt_case("image interrupted by text", "SIITIIE", [[1, 4, 4]], fault=_TRUNCATED)
    yield _make_prompt_case(
        "image token id in the text before an image", "TITSIIIIE", [[1, 4, 4]], fault=_TRUNCATED
    )
    yield _make_prompt_case(
        "image truncated by the end of input_ids", "SII", [[1, 4, 4]], fault=_TRUNCATED
    )
    yield _make_prompt_case(
        "image truncated by a prompt boundary",
        "IIII",
        [[1, 4, 4]],
        cu_seqlens=[0, 2, 4],
        fault=_TRUNCATED,
    )
    yield _make_prompt_case(
        "grid exceeds the token count", "SIIE", [[1, 2**16, 2**16]], fault=_TRUNCATED
    )
    for size in (3, -2, 0, 2**32 + 2):
        fault = format_fault(0, "kImageGrid", size)
        yield _make_prompt_case(f"grid size {size}", "SIE", [[1, size, 2]], fault=fault)
    fault = format_fault(0, "kVideoGrid", 2**30)
    yield _make_prompt_case("overflowing grid", "SVE", None, [[2**30, 2**30, 2**30]], fault=fault)
    for seconds in (-1.0, np.nan, np.inf, 1e30):
        fault = format_fault(0, "kSeconds", f"{seconds:g}")
        time_arguments: dict[str, Any] = {"config": _TIMED, "second_per_grid_ts": [seconds]}
        yield _make_prompt_case(
            f"seconds {seconds}", "SVVE", None, [[2, 2, 2]], **time_arguments, fault=fault
        )
    fault = format_fault(0, "kTokenType", 3)
    yield _make_prompt_case("invalid token type", "TTT", mm_token_type_ids=[0, 3, 0], fault=fault)
    for name, bounds, fault in list_invalid_cu_seqlens():
        yield _make_prompt_case(name, "TTTTT", cu_seqlens=bounds, fault=fault)

    yield _make_prompt_case(
        "one-dimensional grid", "SIE", [1, 2, 2], argument_error=(ValueError, "[N, 3]")
    )
    yield _make_prompt_case(
        "float grid", "SIE", [[1.0, 2, 2]], argument_error=(TypeError, "image_grid_thw")
    )
    yield _make_prompt_case(
        "float mask", "T", attention_mask=[1.0], argument_error=(TypeError, "attention_mask")
    )
    yield _make_prompt_case(
        "attention_mask shape mismatch",
        "TT",
        attention_mask=[1],
        argument_error=(ValueError, "shape of input_ids"),
    )
    time_arguments = {"config": _TIMED, "second_per_grid_ts": [1.0]}
    yield _make_prompt_case(
        "too many second_per_grid_ts rows",
        "T",
        **time_arguments,
        argument_error=(ValueError, "0 rows"),
    )
    video_arguments: dict[str, Any] = {
        "prompt": "VVV",
        "video_grids": [[3, 2, 2]],
        "second_per_grid_ts": [2.0],
    }
    expected = [[[0, 4, 8], [0, 0, 0], [0, 0, 0]], [[6]]]
    yield _make_prompt_case(
        "seconds with tokens_per_second", **video_arguments, config=_TIMED, expected=expected
    )
    missing_rate_error = (ValueError, "MRopeConfig.from_hf")
    yield _make_prompt_case(
        "second_per_grid_ts without config", **video_arguments, argument_error=missing_rate_error
    )
    yield _make_prompt_case(
        "seconds without tokens_per_second",
        **video_arguments,
        config=MRopeConfig(5),
        argument_error=missing_rate_error,
    )
    yield _make_prompt_case(
        "invalid config type", "T", config={}, argument_error=(TypeError, "from_hf")
    )
    argument_error = (ValueError, "[L] or [1, L] when")
    yield _make_case(
        "packed batch", input_ids=[[7], [7]], cu_seqlens=[0, 2], argument_error=argument_error
    )


def _generate_mrope_arguments(random: Random) -> Arguments:
    if random.random() < 0.4:
        return generate_omni_arguments(random)
    config = MRopeConfig(
        spatial_merge_size=(merge_size := random.randint(1, 3)),
        temporal_merge_size=random.randint(1, 2),
        tokens_per_second=random.choice((None, 2, 25, 0.3)),
        split_video_frames=random.random() < 0.3,
        time_precision=random.choice(("float32", "float64")),
        model_type="qwen2_vl",  # Accepts second_per_grid_ts without tokens_per_second.
    )
    texts, image_grids, video_grids = [""] * random.randint(1, 4), [], []
    for _ in range(random.randint(0, 9)):
        texts[-1] += "T" * generate_size(random)
        if random.random() < 0.5:
            image_grids.append(generate_grid(random, 1, merge_size))
            texts[-1] += format_image(image_grids[-1], merge_size)
        else:
            video_grids.append(generate_grid(random, random.choice((1, 2, 6)), merge_size))
            texts[-1] += format_video(video_grids[-1], config)
        texts += [""] * (random.random() < 0.3)
    token_arguments = generate_batch(random, texts)
    return {
        **token_arguments,
        "config": config,
        "image_grid_thw": np.array(image_grids, np.int64).reshape(-1, 3),
        "video_grid_thw": np.array(video_grids, np.int64).reshape(-1, 3),
        "second_per_grid_ts": np.array(
            [random.randint(0, 40) / 12 for _ in video_grids], np.float32
        ),
    }


SUITES = (
    Suite(
        "mrope_positions",
        _list_mrope_cases,
        _generate_mrope_arguments,
        per_row=("cu_seqlens", "second_per_grid_ts", "audio_seqlens"),
        from_host=("image_grid_thw", "video_grid_thw"),
        any_fallback_output=True,
    ),
)
