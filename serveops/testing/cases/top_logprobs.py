from collections.abc import Iterator
from random import Random

import numpy as np

from serveops.testing.case import (
    Arguments,
    Case,
    Suite,
    format_fault,
    make_case_factory,
    make_seeded_ints,
)
from serveops.testing.random_inputs import generate_ints
from serveops.testing.sampling_comparators import compare_logprobs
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
        "top_logprobs", logits=to_float32([[1, 3, 3, 0], [9, 0, 0, 1]]), tokens=[0, 2], k=2
    )
    yield make_case("example")
    yield make_case(
        "one finite logit",
        logits=to_float32([[-INF, 5, -INF]] * 3),
        tokens=[1, 2, -1],
        k=3,
        expected=[[0, -INF, -INF], [1, 3, 0], [[1, 0, 2]] * 3, [[0, -INF, -INF]] * 3],
    )
    yield make_case("k of 0", k=0)
    yield make_case(
        "greedy",
        temperature=0,
        tokens=[2, 0],
        expected=[[-INF, 0], [2, 1], [[1, 2], [0, 3]], [[0, -INF]] * 2],
    )
    yield make_case(
        "masked",
        token_bitmask=np.array([[0b1000], [0b0010]], np.int32),
        tokens=[1, 1],
        expected=[[-INF, 0], [4, 1], [[3, 0], [1, 0]], [[0, -INF]] * 2],
    )
    yield make_case(
        "kept token with underflowing weight",
        logits=to_float32([[0, -500, -900]] * 2),
        tokens=[1, 2],
        top_k=2,
    )
    yield make_case(
        "rows with request tables",
        logits=make_normal_logits(6, 700),
        tokens=[3, 900, 5, 7, -1, 9],
        k=9,
        rows=[2, -1, 0, 3, -1, 1],
        temperature=[0.7, 2, 1, 3],
        top_k=[0, 5, 0, 400],
        top_p=[0.5, 1, 1, 0.9],
        min_p=[0, 0, 0.01, 0],
    )
    for top_k, top_p in ((0, 0.6), (50, 0.9), (2000, 1.0), (9000, 0.3)):
        yield make_case(
            f"k {top_k} p {top_p}",
            logits=make_edge_case_logits(40_004),
            tokens=make_seeded_ints(0, 40_004, 6),
            k=5,
            top_k=top_k,
            top_p=top_p,
        )
    invalid_rows = to_float32([[NAN] * 3, [0, NAN, 1], [0, INF, 1], [-INF] * 3, [0, NAN, 1]])
    yield make_case("invalid rows", logits=invalid_rows, tokens=[0, 0, 1, 2, -1])
    yield make_case("logits offset by 1e6", logits=make_normal_logits(2, 300) + np.float32(1e6))
    for vocab_size, k, dtype in ((1, 1, "float32"), (128, 128, "float16"), (1027, 20, "float16")):
        logits = make_normal_logits(5, vocab_size, dtype)
        yield make_case(
            f"{k} of {vocab_size} {dtype}",
            logits=logits,
            tokens=make_seeded_ints(0, vocab_size, 5),
            k=k,
        )
    for k in (1, 20, 128):
        yield make_case(
            f"{k} of edge cases",
            logits=make_edge_case_logits(40_004),
            tokens=make_seeded_ints(0, 40_004, 6),
            k=k,
        )
    yield make_case(
        "vocab_size 152064", logits=make_normal_logits(2, 152_064), tokens=[0, 152_063], k=20
    )
    yield make_case(
        "70000 rows", logits=make_normal_logits(70_000, 3), tokens=make_seeded_ints(-1, 3, 70_000)
    )
    yield make_case("empty batch", logits=make_normal_logits(0, 4), tokens=[])
    yield make_case("zero vocab_size", logits=make_normal_logits(2, 0), tokens=[-1, -1], k=0)
    for name, arguments in make_filter_mode_arguments():
        batch_size, vocab_size = arguments["logits"].shape
        yield make_case(
            name,
            **arguments,
            tokens=make_seeded_ints(0, vocab_size, batch_size),
            k=min(vocab_size, 40),
        )
    yield from make_filter_mode_error_cases(make_case)
    for token in (4, -2, 2**32):
        fault = format_fault(1, "kToken", token)
        yield make_case(f"token {token}", tokens=[0, token], fault=fault)
    yield make_case("request 2", rows=[0, 2], top_k=[1, 2], fault=format_fault(1, "kRequest", 2))
    yield make_case("top_p exceeds 1", top_p=[1, 90], fault=format_fault(1, "kTopP", 90))
    for name, value, message in INVALID_SCALARS:
        yield make_case(f"{name} of {value}", **{name: value}, argument_error=(ValueError, message))
    yield make_case(
        "unpacked mask",
        token_bitmask=np.ones((2, 4), np.int32),
        argument_error=(ValueError, "np.packbits"),
    )
    yield make_case(
        "k exceeds vocab_size", k=5, argument_error=(ValueError, "k must be between 0 and 4")
    )
    yield make_case(
        "k exceeds 128",
        logits=make_normal_logits(2, 200),
        k=129,
        argument_error=(ValueError, "0 and 128"),
    )
    yield make_case(
        "too few tokens rows", tokens=[0], argument_error=(ValueError, "tokens must have 2 rows")
    )


def generate_arguments(random: Random) -> Arguments:
    filters, _ = generate_filters(random)
    batch_size, vocab_size = filters["logits"].shape
    tokens = generate_ints(random, -1, vocab_size - 1, batch_size)
    return {**filters, "tokens": tokens, "k": random.randint(0, min(vocab_size, 128))}


SUITES = (
    Suite(
        "top_logprobs",
        _make_cases,
        generate_arguments,
        per_row=("tokens", *PER_ROW_SETTINGS),
        comparator=compare_logprobs,
        has_exp_ln_error=True,
    ),
)
