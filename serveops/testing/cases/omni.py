"""The cases of `mrope_positions` for the Omni models."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from serveops import MRopeConfig
from serveops.testing.case import Arguments, Case, format_fault, make_case_factory, make_cu_seqlens
from serveops.testing.prompts import OmniMedia, encode_prompt, get_token_types, pad_prompts
from serveops.testing.random_inputs import generate_batch, generate_size

_CHUNKED = MRopeConfig(tokens_per_second=25, omni="qwen2.5")
_FRACTIONAL = MRopeConfig(tokens_per_second=13, omni="qwen3")
_FAMILIES = (_CHUNKED, _FRACTIONAL)
_make_case = make_case_factory("mrope_positions")


def list_omni_cases() -> Iterator[Case]:
    yield from _list_worked_examples()
    for config in _FAMILIES:
        yield from _list_batch_cases(config)
        yield from _generate_output_cases(config)
    yield from _list_invalid_cases()


def _make_prompt_case(
    name: str, prompt: str, config: MRopeConfig = _CHUNKED, **arguments: Any
) -> Case:
    return _make_case(f"omni {name}", input_ids=encode_prompt(prompt), config=config, **arguments)


def _make_video_arguments(
    grid: list[int], seconds: float, audio_length: int | None = None
) -> dict[str, Any]:
    audio_arguments = (
        {"audio_seqlens": [audio_length], "use_audio_in_video": True} if audio_length else {}
    )
    return {"video_grid_thw": [grid], "second_per_grid_ts": [float(seconds)], **audio_arguments}


def _make_expected_results(
    time_positions: list[float],
    height_positions: list[float],
    width_positions: list[float],
    delta: float,
) -> list[Any]:
    return [[time_positions, height_positions, width_positions], [[delta]]]


def _list_worked_examples() -> Iterator[Case]:
    expected = _make_expected_results([0, 20, 41, 62, 83, 104, 125], [0] * 7, [0] * 7, 119)
    yield _make_prompt_case(
        "temporal position rounding",
        "V" * 7,
        **_make_video_arguments([7, 2, 2], 2 / 2.4),
        expected=expected,
    )
    expected = _make_expected_results([0, 1, 7.5, 8.5], [0, 1, 1, 8.5], [0, 1, 1, 8.5], 5.5)
    yield _make_prompt_case(
        "fractional positions",
        "SVVE",
        _FRACTIONAL,
        **_make_video_arguments([2, 2, 2], 0.5),
        expected=expected,
    )
    positions: list[float] = [0, 1, 2, 3, 4]
    expected = _make_expected_results(positions, positions, positions, 0)
    yield _make_prompt_case("audio", "TBAAF", audio_seqlens=[0, 8, 0], expected=expected)
    yield _make_prompt_case("audio without audio_seqlens", "TBAAF", _FRACTIONAL, expected=expected)
    yield _make_prompt_case(
        "audio from mm_token_type_ids",
        "TTTTT",
        mm_token_type_ids=[0, 0, 3, 3, 0],
        expected=expected,
    )

    low_rate_config = replace(_CHUNKED, tokens_per_second=1)
    spatial_positions: list[float] = [0, 0, 1, 1, 2, 1, 3, 4, 4, 5]
    expected = _make_expected_results(
        [0, 0, 1, 1, 2, 3, 3, 4, 4, 5], spatial_positions, spatial_positions, -4
    )
    yield _make_prompt_case(
        "interleaved chunks",
        "SBVAAVAFET",
        low_rate_config,
        **_make_video_arguments([2, 2, 2], 2, 12),
        expected=expected,
    )
    # Text continues from the audio's end, inside the video's width. The delta exceeds both.
    positions = [0, 0, 1, 1, 1, 1, 1, 2, 2]
    expected = _make_expected_results(positions, positions, [0, 0, 1, 2, 3, 4, 1, 2, 2], -4)
    yield _make_prompt_case(
        "video width exceeds audio length",
        "SBVVVVAFE",
        **_make_video_arguments([1, 2, 8], 1, 4),
        expected=expected,
    )
    positions = [*positions, 5, 6]
    expected = _make_expected_results(positions, positions, [0, 0, 1, 2, 3, 4, 1, 2, 2, 5, 6], -4)
    yield _make_prompt_case(
        "output after video width exceeds audio length",
        "SBVVVVAFEOO",
        **_make_video_arguments([1, 2, 8], 1, 4),
        expected=expected,
    )
    positions = [0, 1, *[2] * 10, 3, 4, 5, 11, 12]
    expected = _make_expected_results(
        positions, positions, [0, 1, *range(2, 11), 2, 3, 4, 5, 11, 12], -4
    )
    video_arguments = _make_video_arguments([1, 2, 18], 1, 8)
    yield _make_prompt_case(
        "qwen3 output", f"SB{'V' * 9}AFETOO", _FRACTIONAL, **video_arguments, expected=expected
    )
    spatial_positions = [0, 1, 2, 2, 3, 2, 4, 5, 6]
    expected = _make_expected_results(
        [0, 1, 2, 2, 3, 3.5, 4, 5, 6], spatial_positions, spatial_positions, -2
    )
    low_rate_config = replace(_FRACTIONAL, tokens_per_second=1)
    yield _make_prompt_case(
        "interleaving",
        "SBVAAVAFE",
        low_rate_config,
        **_make_video_arguments([2, 2, 2], 1.5, 24),
        expected=expected,
    )

    for seconds in (3.9999998, 4.0, 5.0, 30.0):
        media_inputs = OmniMedia(_CHUNKED)
        prompt = media_inputs.add_video([9, 2, 4], seconds, 3000)
        yield _make_prompt_case(f"frames {seconds} s apart", prompt, **media_inputs.get_arguments())
    for config in _FAMILIES:
        video_arguments = _make_video_arguments([3, 2, 2], 2.0**30, 10)
        yield _make_prompt_case(
            f"{config.omni} frames 2^30 s apart", "SBVVVAAFET", config, **video_arguments
        )
        yield _make_prompt_case(f"{config.omni} no tokens", "", config)
    yield _make_prompt_case(
        "empty float audio_seqlens", "TT", audio_seqlens=np.zeros(0, np.float32)
    )


def _generate_prompts(
    random: Random, config: MRopeConfig, prompt_count: int, scale: int
) -> tuple[list[str], Arguments]:
    media_inputs, merge_size, texts = OmniMedia(config), config.spatial_merge_size, []
    for _ in range(prompt_count):
        texts.append("T" * random.randint(0, scale**2))
        for kind in random.choices(
            ("image", "audio", "video", "video with audio"), k=random.randint(0, 3)
        ):
            grid = [random.randint(1, scale) * size for size in (1, merge_size, merge_size)]
            seconds = 2 / random.choice((0.1, 0.3, 1, 2, 2.4, 7.5, 29.97))
            audio_length = random.randint(3, 60 * scale)
            if kind == "image":
                texts[-1] += media_inputs.add_image(grid)
            elif kind == "audio":
                texts[-1] += media_inputs.add_audio(audio_length)
            else:
                texts[-1] += media_inputs.add_video(
                    grid, seconds, audio_length if kind == "video with audio" else 0
                )
            texts[-1] += "T" * random.randint(0, scale**2)
    return texts, {"config": config, **media_inputs.get_arguments()}


def _list_batch_cases(config: MRopeConfig) -> Iterator[Case]:
    texts, media_inputs = _generate_prompts(Random(0), config, 800, 1)
    yield _make_case(f"omni {config.omni} 800 prompts", **pad_prompts(texts), **media_inputs)
    for size_label, prompt_count, scale in (("small", 6, 3), ("long", 7, 17)):
        name = f"omni {config.omni} {size_label}"
        texts, media_inputs = _generate_prompts(Random(prompt_count), config, prompt_count, scale)
        yield _make_case(f"{name} padded", **pad_prompts(texts), **media_inputs)
        bounds = make_cu_seqlens(np.array([len(text) for text in ["", *texts]]))
        ids = encode_prompt("".join(texts) + "AT")[None]
        yield _make_case(f"{name} packed", input_ids=ids, cu_seqlens=bounds, **media_inputs)
    texts, media_inputs = _generate_prompts(Random(1), config, 9, 3)
    ids = encode_prompt("".join(texts)).repeat(3)
    for name in ("image_grid_thw", "video_grid_thw", "second_per_grid_ts", "audio_seqlens"):
        media_inputs[name] = np.insert(
            media_inputs[name], [0, 1, 1, len(media_inputs[name])], 0, axis=0
        )
    yield _make_case(
        f"omni {config.omni} masked tokens and zero media rows",
        input_ids=np.zeros_like(ids),
        mm_token_type_ids=get_token_types(ids),
        attention_mask=np.arange(len(ids)) % 3 == 1,
        **media_inputs,
    )


def _generate_output_cases(config: MRopeConfig) -> Iterator[Case]:
    """Prompts whose text continues below their largest position, with -1 for the output."""
    media_inputs = OmniMedia(config)
    suffixes = ("OOO", "T" + "O" * 9000, "OOT", "OTOO", "OPO", "")
    texts = ["OT" + media_inputs.add_video([2, 2, 40], 0.3, 8) + suffix for suffix in suffixes]
    # The second-last prompt has no end markers, and the last has only output tokens.
    texts += [
        media_inputs.add_video([1, 2, 40], 1, 8)[:-2] + "OOO",
        "OO",
    ]
    name, inputs = f"omni {config.omni} output", {"config": config, **media_inputs.get_arguments()}
    padded_inputs = pad_prompts(texts, side="right")
    yield _make_case(f"{name} padded", **padded_inputs, **inputs)
    token_types = get_token_types(padded_inputs["input_ids"])
    yield _make_case(
        f"{name} with token types", **padded_inputs, mm_token_type_ids=token_types, **inputs
    )
    bounds = make_cu_seqlens(np.array([len(text) for text in texts]))
    yield _make_case(
        f"{name} packed", input_ids=encode_prompt("".join(texts)), cu_seqlens=bounds, **inputs
    )


def _list_invalid_cases() -> Iterator[Case]:
    video_arguments = _make_video_arguments([2, 2, 2], 1)
    audio_arguments = _make_video_arguments([2, 2, 2], 1, 8)
    fault = format_fault(0, "kNoAudioLength", 2)
    yield _make_prompt_case(
        "use_audio_in_video without audio_seqlens",
        "SBVVAAFE",
        **video_arguments,
        use_audio_in_video=True,
        fault=fault,
    )
    fault = format_fault(0, "kNoVideoGrid", 1)
    yield _make_prompt_case("20 video runs without grids", "TV" * 20, fault=fault)
    fault = format_fault(0, "kMixedRun", 2)
    yield _make_prompt_case(
        "audio in video without use_audio_in_video",
        "SBVVAAFE",
        **video_arguments,
        audio_seqlens=[8],
        fault=fault,
    )
    yield _make_prompt_case(
        "image in video", "TSIVVE", **video_arguments, image_grid_thw=[[1, 2, 2]], fault=fault
    )
    yield _make_prompt_case(
        "too many video tokens", "SVVVE", **video_arguments, fault=format_fault(0, "kVideoRun", 0)
    )
    yield _make_prompt_case(
        "too few audio tokens", "SBVVAFE", **audio_arguments, fault=format_fault(0, "kAudioRun", 0)
    )
    fault = format_fault(2, "kAudioUnused", 3)
    yield _make_prompt_case("unused audio_seqlens", "BAF", audio_seqlens=[4, 0, 8, 4], fault=fault)
    fault = format_fault(1, "kAudioLength", -4)
    yield _make_prompt_case("negative audio_seqlens", "BAF", audio_seqlens=[4, -4], fault=fault)
    fault = format_fault(0, "kSeconds", "nan")
    yield _make_prompt_case(
        "nan seconds", "SVVE", _FRACTIONAL, **_make_video_arguments([2, 2, 2], np.nan), fault=fault
    )
    fault = format_fault(0, "kOmniTokenType", 4)
    yield _make_prompt_case("invalid token type", "TTT", mm_token_type_ids=[0, 4, 0], fault=fault)
    fault = format_fault(1, "kBoundary", 1)
    yield _make_prompt_case(
        "decreasing cu_seqlens", "SVVE", **video_arguments, cu_seqlens=[0, 3, 1, 4], fault=fault
    )

    argument_error = (ValueError, "need an Omni model's config")
    yield _make_prompt_case(
        "audio_seqlens without an Omni config",
        "T",
        MRopeConfig(),
        audio_seqlens=[4],
        argument_error=argument_error,
    )
    yield _make_prompt_case(
        "use_audio_in_video without an Omni config",
        "T",
        MRopeConfig(),
        use_audio_in_video=True,
        argument_error=argument_error,
    )
    argument_error = (ValueError, "video_second_per_grid")
    yield _make_prompt_case(
        "video without second_per_grid_ts",
        "SVE",
        video_grid_thw=[[1, 2, 2]],
        argument_error=argument_error,
    )
    yield _make_prompt_case(
        "float audio_seqlens",
        "BAF",
        audio_seqlens=[4.0],
        argument_error=(TypeError, "audio_seqlens"),
    )


def generate_omni_arguments(random: Random) -> Arguments:
    config = replace(
        random.choice(_FAMILIES),
        spatial_merge_size=random.randint(1, 3),
        tokens_per_second=random.choice((2, 12.5, 13, 25)),
        seconds_per_chunk=random.choice((0.5, 2)),
        audio_window=random.choice((50, 7)),
    )
    texts, media_inputs = _generate_prompts(
        random, config, random.randint(1, 4), random.choice((2, 3, 9))
    )
    texts[0] = "T" * generate_size(random) + texts[0]
    texts = [text + "O" * random.choice((0, 0, 1, 5)) for text in texts]
    token_arguments = generate_batch(random, texts)
    return {**token_arguments, **media_inputs}


SUITES = ()  # These cases are part of the suite in positions.py.
