"""Generators for the random arguments of several op families."""

from random import Random

import numpy as np

from serveops.testing.case import Arguments, make_cu_seqlens, make_nonzero_array
from serveops.testing.prompts import encode_prompt, get_token_types, pad_prompts

DTYPES = ("bool", "int8", "float16", "int32", "float32", "int64", "complex128")


def generate_size(random: Random, typical_max: int = 6) -> int:
    return random.randint(
        0, random.choice((typical_max, typical_max, typical_max, 12 * typical_max))
    )


def generate_ints(random: Random, low: int, high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(random.getrandbits(16)).integers(
        low, max(low, high), shape, endpoint=True
    )


def generate_data(random: Random, *shape: int) -> np.ndarray:
    inner_shape = [generate_size(random, 3) for _ in range(random.choice((0, 0, 1, 1, 2)))]
    return make_nonzero_array(*shape, *inner_shape, dtype=random.choice(DTYPES))


def generate_batch(random: Random, texts: list[str]) -> Arguments:
    """Returns `mrope_positions` arguments for `texts`: padded or packed, with optional types."""
    arguments: Arguments = pad_prompts(texts, side=random.choice(("left", "right")))
    if random.random() < 0.5:
        bounds = make_cu_seqlens(np.array([len(text) for text in texts]))
        arguments = {"input_ids": encode_prompt("".join(texts)), "cu_seqlens": bounds}
    if random.random() < 0.3:
        arguments["mm_token_type_ids"] = get_token_types(arguments["input_ids"])
    return arguments


def generate_step_state(random: Random, free_column_count: int) -> Arguments:
    """Returns decode, prefill and idle slots, with `free_column_count` unused columns each."""
    slot_count, max_length = generate_size(random), generate_size(random, 12)
    total_lens = generate_ints(random, 0, max_length, slot_count)
    pending_counts = generate_ints(random, 0, 9, slot_count)
    return {
        "token_ids": generate_ints(random, 0, 2, slot_count, max_length + free_column_count),
        "computed_lens": np.maximum(
            total_lens - np.where(pending_counts > 6, pending_counts, pending_counts > 0), 0
        ),
        "total_lens": total_lens,
    }


def generate_grid(random: Random, frame_count: int, merge_size: int) -> list[int]:
    return [
        frame_count,
        *(merge_size * random.randint(1, random.choice((3, 3, 20))) for _ in range(2)),
    ]
