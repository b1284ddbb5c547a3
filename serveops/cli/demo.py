"""Runs one whole serving step on the best device present, checks it and times it."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

import serveops
from serveops.bench.timing import time_eager_calls
from serveops.cli import plain_step
from serveops.cli.device_choice import add_device_argument, select_devices
from serveops.core.op_table import OPS
from serveops.testing import prompts
from serveops.testing.devices import Device

_CONFIG = serveops.MRopeConfig()
_VOCABULARY, _HIDDEN, _RANKS = 152_064, 256, 8
_SHARD = serveops.VocabShard.of_rank(_VOCABULARY, 0, _RANKS)
_SHARD_SIZE = _VOCABULARY // _RANKS
_IMAGES, _VIDEOS = [[1, 32, 48], [1, 16, 16]], [[8, 20, 28]]
# A chunked prefill whose chunk ends inside its video, a whole prefill, and two decodes.
_TEXTS = (
    "T" * 9 + prompts.format_video(_VIDEOS[0]) + "T" * 17,
    "T" * 23 + prompts.format_image(_IMAGES[0]) + "T" * 40,
    "T" * 30 + prompts.format_image(_IMAGES[1]) + "T" * 112,
    "T" * 61,
)
_LENGTH, _BLOCK_SIZE, _CHUNK, _DRAFTS = 1280, 16, 512, 3


@dataclass(frozen=True)
class _Stage:
    op: str
    call: Callable[[], Any]
    plain_call: Callable[[], Any]
    summary: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser, "default: the best one present")


def _create_state(random: np.random.Generator) -> list[np.ndarray]:
    """Returns `token_ids`, `computed_lens`, `total_lens`, `max_lens` and `block_table`."""
    ids = np.full((len(_TEXTS), _LENGTH), -1)
    total_lens = np.array([len(text) for text in _TEXTS])
    for row, text in zip(ids, _TEXTS, strict=True):
        tokens = np.array(prompts.encode_prompt(text))
        # The text repeats every 20 tokens, so that `ngram_draft_` finds a match.
        text_ids = np.resize(random.integers(_SHARD_SIZE, size=20), len(text))
        row[: len(text)] = np.where(np.array(list(text)) == "T", text_ids, tokens)
    computed_lens = np.array([_CHUNK, 0, *total_lens[2:] - 1])
    block_table = random.permutation(ids.size // _BLOCK_SIZE).reshape(len(ids), -1)
    return [ids, computed_lens, total_lens, total_lens + np.array([99, 99, 99, 3]), block_table]


def _run_step(device: Device) -> list[_Stage]:
    random = np.random.default_rng(0)
    ids, computed_lens, total_lens, max_lens, block_table = map(
        device.to_tensor, _create_state(random)
    )
    weight = device.to_tensor(random.standard_normal((_SHARD_SIZE, _HIDDEN), np.float32))
    stages = []

    def add_stage(op: str, summary: Callable[[Any], str], *arguments: Any, **keywords: Any) -> Any:
        # Later stages change the state, so each stage keeps a snapshot and writes only to copies.
        snapshot = [
            value + 0 if value is ids or value is computed_lens or value is total_lens else value
            for value in arguments
        ]
        written_count = len(OPS[op].written)

        def call_on_copies(function: Callable[..., Any]) -> Any:
            return function(
                *(value + 0 for value in snapshot[:written_count]),
                *snapshot[written_count:],
                **keywords,
            )

        function, plain_function = getattr(serveops, op), partial(getattr(plain_step, op), device)
        if device.kind not in OPS[op].devices:
            return plain_function(*arguments, **keywords)
        result = function(*arguments, **keywords)
        stages.append(
            _Stage(
                op,
                partial(call_on_copies, function),
                partial(call_on_copies, plain_function),
                summary(result),
            )
        )
        return result

    add_stage(
        "mrope_positions",
        lambda result: f"at admission; deltas {device.to_numpy(result.deltas).ravel().tolist()}",
        ids,
        _CONFIG,
        image_grid_thw=device.to_tensor(np.array(_IMAGES)),
        video_grid_thw=device.to_tensor(np.array(_VIDEOS)),
    )
    sequences = ids, computed_lens, total_lens
    draft_lens = add_stage(
        "ngram_draft_", lambda result: f"{result.tolist()} drafts", *sequences, max_lens, k=_DRAFTS
    )
    step = add_stage(
        "pack_step",
        lambda result: f"{np.diff(device.to_numpy(result.cu_seqlens)).tolist()} tokens",
        *sequences,
        _CHUNK,
        block_table,
        block_size=_BLOCK_SIZE,
        capacity=2 * _CHUNK,
        draft_lens=draft_lens,
        width=_DRAFTS + 1,
    )
    hidden = add_stage(
        "vocab_parallel_embedding",
        lambda result: f"{device.to_numpy(result).any(1).sum()} rows from shard 1 of {_RANKS}",
        step.ids,
        weight,
        _SHARD,
    )
    hidden_states = add_stage(
        "batch_gather",
        lambda result: f"{device.to_numpy(result).any(1).sum()} states to sample from",
        hidden,
        step.logit_indices,
    )
    # Synthetic logits that favour the token 20 positions earlier, which is also the draft.
    # Top-p keeps only that token, so the plain code must sample it too.
    logits = (
        device.to_numpy(hidden_states)
        @ random.standard_normal((_HIDDEN, _SHARD_SIZE), np.float32)
        / 16
    )
    repeated_ids = device.to_numpy(ids)[
        device.to_numpy(step.logit_rows), device.to_numpy(step.logit_lens) - 20
    ]
    logits[np.arange(len(logits)), repeated_ids % _SHARD_SIZE] += 20
    sampled = add_stage(
        "sample",
        lambda result: "top-k 50, top-p 0.9",
        device.to_tensor(logits),
        0,
        step.logit_lens,
        temperature=0.8,
        top_k=50,
        top_p=0.9,
    )
    add_stage(
        "append_tokens_",
        lambda result: (
            f"{(device.to_numpy(result.tokens) >= 0).sum(1).tolist()} new tokens, "
            f"{np.count_nonzero(device.to_numpy(result.finish))} request done"
        ),
        *sequences,
        sampled,
        step.kv_lens,
        max_lens,
    )
    return stages


def _convert_to_arrays(device: Device, results: Any) -> list[np.ndarray]:
    return [
        device.to_numpy(result) for result in (results if isinstance(results, tuple) else [results])
    ]


def _matches_reference(device: Device, stage: _Stage, reference: _Stage) -> bool:
    expected = _convert_to_arrays(Device(), reference.call())
    results = [_convert_to_arrays(device, call()) for call in (stage.call, stage.plain_call)]
    return all(all(map(np.array_equal, result, expected)) for result in results)


def run_command(options: argparse.Namespace) -> int:
    device = select_devices(options)[0]
    table = Table(
        "Stage",
        "Check",
        title=f"One serving step on {device.name} ({device.get_chip_name()})",
        box=box.SIMPLE_HEAD,
    )
    for heading in ("serveops", "plain code"):
        table.add_column(heading, justify="right", no_wrap=True)
    are_all_correct = True
    references = {stage.op: stage for stage in _run_step(Device())}
    for stage in _run_step(device):
        is_correct = _matches_reference(device, stage, references[stage.op])
        times = [
            f"{time_us:,.0f} us"
            for time_us in time_eager_calls([stage.call, stage.plain_call], device.synchronize)
        ]
        table.add_row(
            f"[bold]{stage.op}[/]\n  {stage.summary}", "ok" if is_correct else "[red]WRONG", *times
        )
        are_all_correct &= is_correct
    serveops.check()
    table.caption = (
        "Checked against the NumPy reference. Times are per eager call, "
        "with a copy of any state that it writes."
    )
    print(f"Two prefills and two decodes, with {len(_IMAGES)} images and {len(_VIDEOS)} video")
    if device.name == "numpy":
        table.caption = "NumPy arrays run the reference. Install torch or Paddle for the kernels."
    Console().print(table)
    return 0 if are_all_correct else 1
