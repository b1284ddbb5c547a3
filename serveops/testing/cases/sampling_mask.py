from collections.abc import Iterator
from random import Random

import numpy as np

from serveops.testing.case import Arguments, Case, Suite, make_case_factory, make_seeded_ints
from serveops.testing.sampling_comparators import compare_masks
from serveops.testing.sampling_inputs import (
    INF,
    INVALID_SCALARS,
    NAN,
    PER_ROW_SETTINGS,
    generate_filters,
    make_edge_case_logits,
    make_filter_mode_arguments,
    make_filter_mode_error_cases,
    make_normal_logits,
    to_float32,
)


def _make_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "sampling_mask", logits=to_float32([[1, 3, 3, 0], [9, 0, 0, 1]]), max_ids=3
    )
    yield make_case(
        "example", top_k=2, expected=[[[0b0110], [0b1001]], [2, 2], [[1, 2, -1], [0, 3, -1]]]
    )
    yield make_case("unfiltered", expected=[[[0b1111]] * 2, [4, 4], [[0, 1, 2]] * 2])
    yield make_case(
        "zero max_ids", max_ids=0, top_k=3, expected=[[[0b0111], [0b1011]], [3, 3], [[], []]]
    )
    yield make_case(
        "greedy", temperature=0, max_ids=1, expected=[[[0b10], [0b01]], [1, 1], [[1], [0]]]
    )
    yield make_case("max_ids exceeds vocab_size", max_ids=1100, top_p=0.9)
    yield make_case(
        "mask words with all bits set",
        logits=np.zeros((1, 70), np.float32),
        max_ids=1,
        expected=[[[-1, -1, 0b111111]], [70], [[0]]],
    )
    yield make_case(
        "invalid rows",
        logits=to_float32([[NAN] * 3, [0, INF, 1], [-INF] * 3, [-INF, -INF, 0]]),
        max_ids=1,
        expected=[[[0], [0], [0], [0b100]], [0, 0, 0, 1], [[-1], [-1], [-1], [2]]],
    )
    yield make_case(
        "logprob overflow",
        logits=to_float32([[0, -500, np.finfo(np.float32).min, -1e38]] * 2),
        temperature=[1, 0.7],
        max_ids=0,
        expected=[[[0b1111], [0b1011]], [4, 3], [[], []]],
    )
    yield make_case(
        "masked",
        logits=to_float32([[NAN, INF, 0, 9], [1, 2, 3, 4]]),
        token_bitmask=np.array([[~0b0011], [-16]], np.int32),
        expected=[[[0b1100], [0]], [2, 0], [[2, 3, -1], [-1] * 3]],
    )
    for word_count in (0, 3, 30):
        yield make_case(
            f"mask of {word_count} words",
            logits=make_normal_logits(6, 600),
            max_ids=200,
            token_bitmask=make_seeded_ints(-(2**31), 2**31, 6, word_count).astype(np.int32),
            top_k=[0, 1, 5, 300, 0, 0],
            top_p=[1, 1, 1, 1, 0.2, 0.9],
        )
    yield make_case(
        "rows with request tables",
        logits=make_normal_logits(6, 257, "float16"),
        max_ids=33,
        rows=[2, -1, 0, 3, -1, 1],
        temperature=[0.7, 2, 1, 3],
        top_k=[0, 5, 0, 100],
        top_p=[0.5, 1, 1, 0.9],
        min_p=[0, 0, 0.01, 0],
    )
    for top_k, top_p in ((0, 0.6), (50, 0.9), (2000, 1.0), (9000, 0.3)):
        logits = make_edge_case_logits(40_004)
        yield make_case(
            f"k {top_k} p {top_p}", logits=logits, max_ids=2048, top_k=top_k, top_p=top_p
        )
    for name, arguments in make_filter_mode_arguments():
        if not arguments.get("truncate_top_p") or name == "truncated tie":
            yield make_case(name, **arguments, max_ids=64)
    yield make_case(
        "vocab_size 152064",
        logits=make_normal_logits(2, 152_064),
        max_ids=64,
        top_k=[50, 0],
        top_p=0.9,
    )
    yield make_case("70000 rows", logits=make_normal_logits(70_000, 3), top_k=2)
    yield make_case("empty batch", logits=make_normal_logits(0, 4))
    yield make_case(
        "zero vocab_size",
        logits=make_normal_logits(2, 0),
        expected=[[[], []], [0, 0], [[-1] * 3] * 2],
    )

    for name, value, message in INVALID_SCALARS:
        yield make_case(f"{name} of {value}", **{name: value}, argument_error=(ValueError, message))
        yield make_case(
            f"{name} tensor of {value}", **{name: [0.5, value]}, fault=f"row 1: {message}"
        )
    yield make_case("negative max_ids", max_ids=-1, argument_error=(ValueError, "max_ids must be"))
    yield from make_filter_mode_error_cases(make_case)


def generate_arguments(random: Random) -> Arguments:
    filters, _ = generate_filters(random)
    return {**filters, "max_ids": random.choice((0, 5, filters["logits"].shape[1] + 1))}


SUITES = (
    Suite(
        "sampling_mask",
        _make_cases,
        generate_arguments,
        per_row=PER_ROW_SETTINGS,
        comparator=compare_masks,
    ),
)
