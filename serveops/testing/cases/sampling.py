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
from serveops.testing.sampling_comparators import compare_tokens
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
        "sample", logits=to_float32([[1, 3, 3, 0], [9, 0, 0, 1]]), seeds=7, steps=0
    )
    yield make_case("example", seeds=[5, 6], temperature=[0, 0.8], top_k=[0, 1], expected=[[1, 0]])
    yield make_case(
        "top_p after top_k",
        logits=to_float32(np.log([[0.4, 0.3, 0.2, 0.1]] * 99)),
        top_k=3,
        top_p=0.75,
    )
    yield make_case(
        "tie at the top_k threshold", logits=to_float32([[1, 3, 3, 3, 0]] * 99), top_k=2
    )
    yield make_case("tie at the top_p threshold", logits=to_float32([[0] * 10] * 99), top_p=0.3)
    yield make_case("signed zeros", logits=to_float32([[-0.0, 0.0]]), temperature=0, expected=[[0]])
    yield make_case("top_p of 0", top_p=0, expected=[[1, 0]])
    yield make_case("min_p of 1", min_p=1.0)
    disabled_settings = dict.fromkeys(("temperature", "top_k", "top_p", "min_p"))
    yield make_case("settings of None", logits=make_normal_logits(9, 50), **disabled_settings)
    yield make_case("top_k disabled", top_k=[-1, 2**40])
    yield make_case(
        "extreme temperatures", temperature=[1e-44, INF], logits=to_float32([[2, -INF, 1]] * 2)
    )
    yield make_case(
        "extreme logits", logits=to_float32([[-3e38, 3e38], [-3.4e38, -INF]]), min_p=1e-9
    )
    yield make_case("unsigned seed", seeds=2**64 - 1, steps=2**63 - 1)
    yield make_case(
        "tensor scalars", seeds=np.array(3), steps=[2**40], top_p=np.array(0.5, np.float16)
    )
    yield make_case(
        "invalid rows",
        logits=to_float32([[NAN] * 3, [0, -NAN, 1], [0, INF, 1], [-INF] * 3, [-INF, -INF, 0]] * 3),
        temperature=[0] * 5 + [1] * 10,
        top_k=[0] * 10 + [2] * 5,
        expected=[[-1, -1, -1, -1, 2] * 3],
    )
    yield make_case(
        "masked",
        logits=to_float32([[NAN, INF, 0, 9], [1, 2, 3, 4]]),
        token_bitmask=np.array([[0b100], [-16]], np.int32),
        expected=[[2, -1]],
    )
    for word_count in (0, 3, 19, 30):
        mask = make_seeded_ints(-(2**31), 2**31, 6, word_count).astype(np.int32)
        settings = {"top_k": [0, 1, 5, 300, 0, 0], "top_p": [1, 1, 1, 1, 0.2, 0.9]}
        yield make_case(
            f"mask of {word_count} words",
            logits=make_normal_logits(6, 600),
            token_bitmask=mask,
            **settings,
        )
    for vocab_size, dtype in (
        (1, "float32"),
        (255, "float16"),
        (257, "float32"),
        (1028, "float16"),
    ):
        yield make_case(
            f"mixed requests of {vocab_size} {dtype}",
            logits=make_normal_logits(12, vocab_size, dtype),
            seeds=make_seeded_ints(-(2**62), 2**62, 12),
            steps=np.arange(12),
            temperature=to_float32([0, 0.5, 1, 2] * 3),
            top_k=[0, 7, 300] * 4,
            top_p=[1.0] * 6 + [0.6] * 6,
            min_p=[0, 0, 0, 0, 0, 0.1] * 2,
        )
    for top_k, top_p in ((0, 0.01), (1, 1.0), (50, 0.9), (2000, 0.05)):
        yield make_case(
            f"k {top_k} p {top_p}", logits=make_edge_case_logits(20_012), top_k=top_k, top_p=top_p
        )
    yield make_case(
        "vocab_size 152064", logits=make_normal_logits(2, 152_064), top_k=[50, 0], top_p=0.9
    )
    yield make_case(
        "large top_k",
        logits=make_edge_case_logits(70_001),
        top_k=[300, 3072, 3073, 9000, 69_999, 100],
        top_p=0.7,
    )
    yield make_case(
        "rows with request tables",
        logits=make_normal_logits(5, 300),
        rows=[2, -1, 0, 2, 1],
        seeds=[5, 6, 7, 8],
        steps=np.arange(5),
        temperature=[0, 0.5, 2, NAN],
        top_k=[0, 9, 0],
    )
    yield make_case(
        "scalar seed with rows", logits=make_normal_logits(3, 300) / 9, rows=[2**40, 1, -1]
    )
    yield make_case(
        "mask of a padded vocabulary",
        logits=make_normal_logits(1, 70),
        token_bitmask=np.array([[0, 0, 2, -1] * 2], np.int32),
        expected=[[65]],
    )
    denormal_logits = to_float32([[0, 1e-45, -1e-45, 0], [-1e-39, -3e-39, -1e-40, -1]])
    yield make_case("denormal logits", logits=denormal_logits, temperature=0, expected=[[1, 2]])
    yield make_case("denormal top_k", logits=np.tile(denormal_logits, (20, 1)), top_k=2)
    yield make_case("top_p with zero logits", logits=np.zeros((99, 4), np.float32), top_p=0.5)
    single_maximum = np.where(np.arange(32_000) == 0, 0, -30)
    yield make_case(
        "maximum logit of zero", logits=to_float32([single_maximum]), top_p=0.9, expected=[[0]]
    )
    yield make_case("ties at 1e30", logits=to_float32([[1e30, 0, 1e30]] * 99), temperature=1e-9)
    yield make_case("70000 rows", logits=make_normal_logits(70_000, 3), top_k=2)
    yield make_case("empty batch", logits=make_normal_logits(0, 4), top_p=np.zeros(0, np.float32))
    yield make_case("zero vocab_size", logits=make_normal_logits(2, 0), expected=[[-1, -1]])
    for name, arguments in make_filter_mode_arguments():
        yield make_case(name, **arguments)
    yield from make_filter_mode_error_cases(make_case)

    yield make_case(
        "negative temperature",
        temperature=[0, -1.5],
        fault=format_fault(1, "kTemperature", -1.5),
    )
    yield make_case(
        "nan temperature", temperature=[NAN], fault=format_fault(0, "kTemperature", "nan")
    )
    for row in (2, -2, 2**40):
        fault = format_fault(1, "kRequest", row)
        yield make_case(f"request {row}", rows=[0, row], seeds=[1, 2, 3], top_k=[0, 2], fault=fault)
    yield make_case("no requests", rows=[-1, 0], seeds=[], fault=format_fault(1, "kRequest", 0))
    for name, value, message in INVALID_SCALARS:
        yield make_case(f"{name} of {value}", **{name: value}, argument_error=(ValueError, message))
    yield make_case(
        "invalid top_p with empty batch",
        logits=make_normal_logits(0, 4),
        top_p=2,
        argument_error=(ValueError, "top_p value 2"),
    )
    for vocab_size, column_count in ((4, 4), (64, 64), (64, 60), (1000, 1024)):
        unpacked_arguments = {
            "logits": make_normal_logits(2, vocab_size),
            "token_bitmask": np.ones((2, column_count), np.int32),
        }
        yield make_case(
            f"mask of {column_count} for {vocab_size}",
            **unpacked_arguments,
            argument_error=(ValueError, "np.packbits"),
        )
    oversized_mask = {
        "logits": make_normal_logits(2, 1000),
        "token_bitmask": np.ones((2, 4752), np.int32),
    }
    yield make_case(
        "mask of 4752 words for 1000 tokens",
        **oversized_mask,
        argument_error=(ValueError, "pass mask[:, :32]"),
    )
    is_allowed = np.isin(np.tile(np.arange(64), (2, 1)), (1, 5))
    yield make_case(
        "mask from np.packbits",
        logits=to_float32([np.arange(64), -np.arange(64)]) * 100,
        token_bitmask=np.packbits(is_allowed, axis=1, bitorder="little").view(np.int32),
        expected=[[5, 1]],
    )
    yield make_case(
        "steps row count mismatch",
        rows=[0, 0],
        steps=[1, 2, 3],
        argument_error=(ValueError, "steps must have 2 rows"),
    )
    yield make_case(
        "rows length mismatch", rows=[0], argument_error=(ValueError, "rows must have 2 rows")
    )
    yield make_case("top_p exceeds 1", top_p=[1, 90], fault=format_fault(1, "kTopP", 90))
    yield make_case("negative min_p", min_p=[-0.1, 0], fault=format_fault(0, "kMinP", -0.1))
    yield make_case(
        "float64 logits", logits=[[0.5]], argument_error=(TypeError, "float32, float16 or bfloat16")
    )
    yield make_case(
        "one-dimensional logits", logits=to_float32([1, 2]), argument_error=(ValueError, "[B, V]")
    )
    yield make_case(
        "too many seeds rows",
        seeds=[1, 2, 3],
        argument_error=(ValueError, "seeds must have 2 rows"),
    )
    yield make_case("no seeds", seeds=None, argument_error=(TypeError, "seeds must be an int"))
    yield make_case(
        "float top_k", top_k=[1.5, 2], argument_error=(TypeError, "top_k must be int32 or int64")
    )
    yield make_case(
        "bool mask", token_bitmask=np.ones((2, 4), bool), argument_error=(TypeError, "np.packbits")
    )
    yield make_case(
        "too few token_bitmask rows",
        token_bitmask=np.ones((1, 1), np.int32),
        argument_error=(ValueError, "2 rows"),
    )


def generate_arguments(random: Random) -> Arguments:
    filters, request_count = generate_filters(random)
    return {
        **filters,
        "seeds": random.choice(
            (random.getrandbits(64), generate_ints(random, -9, 9, request_count))
        ),
        "steps": generate_ints(random, 0, 9, len(filters["logits"])),
    }


SUITES = (
    Suite(
        "sample",
        _make_cases,
        generate_arguments,
        per_row=("seeds", "steps", *PER_ROW_SETTINGS),
        comparator=compare_tokens,
    ),
)
