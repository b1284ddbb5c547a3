"""Cases of `apply_penalties_` and `adjust_logits`."""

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
from serveops.testing.random_inputs import generate_ints, generate_size
from serveops.testing.sampling_inputs import (
    INF,
    NAN,
    generate_logits,
    generate_requests,
    generate_setting,
    make_normal_logits,
    to_float32,
)

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def _generate_shared_cases(op: str) -> Iterator[Case]:
    make_case = make_case_factory(
        op,
        logits=to_float32([[2, -2, 1, 0.5]] * 2),
        token_ids=[[0, 0, 1, -1], [2, 0, 0, 3]],
        prompt_lens=[0, 2],
        total_lens=[4, 3],
        repetition=2.0,
        frequency=0.5,
        presence=0.25,
    )
    yield make_case("example", expected=[[[-0.25, -4.75, 1, 0.5], [0.25, -2, 0.5, 0.5]]])
    yield make_case("only padding", token_ids=[[-1] * 4] * 2, expected=[[[2, -2, 1, 0.5]] * 2])
    yield make_case("invalid id after total_len", token_ids=[[0, 1, 2, 3], [1, 1, 1, 2**40]])
    yield make_case(
        "per-row penalties", repetition=[1, 3], frequency=[-0.1, 0.7], presence=to_float32([2, 0])
    )
    yield make_case(
        "infinite logits", logits=to_float32([[-INF, INF, -0.0, 0]] * 2), total_lens=[4, 4]
    )
    yield make_case(
        "denormals", logits=to_float32([[3e-39, -1e-45, 2e-38, 0]] * 2), frequency=1e-41, presence=0
    )
    yield make_case(
        "placeholders in the prompt",
        logits=to_float32([[4, 4, 4]] * 2),
        token_ids=[[1, 3], [-200, 2**40]],
        prompt_lens=[2, 2],
        total_lens=[2, 2],
        expected=[[[4, 2, 4], [4, 4, 4]]],
    )
    yield make_case(
        "overflow",
        logits=to_float32([[3e38, -3e38, -INF, 1]] * 3),
        token_ids=[[0, 1, 2, 3] * 2] * 3,
        prompt_lens=[8, 0, 0],
        total_lens=[8] * 3,
        repetition=[2**-127, 4, 4],
        frequency=[0, -3e38, 3e38],
        presence=0,
        expected=[
            [
                [_MAX_FLOAT32, float(np.float32(-3e38)) * 2**-127, -INF, 2**127],
                [_MAX_FLOAT32, -INF, -INF, _MAX_FLOAT32],
                [-INF] * 4,
            ]
        ],
    )
    yield make_case(
        "neutral penalties", repetition=1, frequency=0, presence=0, expected=[[[2, -2, 1, 0.5]] * 2]
    )
    for row_count, vocab_size, history_length in (
        (5, 300, 700),
        (3, 152_064, 2048),
        (2, 60_001, 9000),
        (2, 5, 70_000),
        (70_000, 3, 2),
    ):
        total_lens = np.maximum(
            make_seeded_ints(0, history_length + 1, row_count),
            history_length * (np.arange(row_count) == 0),
        )
        yield make_case(
            f"{row_count} x {vocab_size} with {history_length} history tokens",
            logits=make_normal_logits(row_count, vocab_size),
            token_ids=make_seeded_ints(-1, vocab_size, row_count, history_length),
            prompt_lens=total_lens // 3,
            total_lens=total_lens,
            repetition=1.3,
            frequency=0.1,
        )
    yield make_case(
        "no history", token_ids=make_seeded_ints(0, 1, 2, 0), prompt_lens=[0, 0], total_lens=[0, 0]
    )
    empty_history = {"token_ids": make_seeded_ints(0, 1, 0, 4), "prompt_lens": [], "total_lens": []}
    yield make_case("empty batch", logits=make_normal_logits(0, 4), **empty_history)

    for token in (4, -2, 2**32, -(2**63)):
        yield make_case(
            f"draft {token} in the output",
            token_ids=[[0, 0, 1, token], [2, 0, token, 0]],
            total_lens=[4, 4],
            expected=[[[-0.25, -4.75, 1, 0.5], [0.25, -2, 0.5, 0.5]]],
        )
    yield make_case("zero vocab_size", logits=make_normal_logits(2, 0))
    fault = format_fault(1, "kTotalLength", 5)
    yield make_case("total_lens exceeds the row length", total_lens=[4, 5], fault=fault)
    for history_length in (-1, 4):
        fault = format_fault(1, "kPromptLength", history_length)
        yield make_case(
            f"prompt_len {history_length}", prompt_lens=[0, history_length], fault=fault
        )
    yield make_case("zero repetition", repetition=[2, 0], fault=format_fault(1, "kRepetition", 0))
    for name, rule in (
        ("repetition", "positive and finite"),
        ("frequency", "finite"),
        ("presence", "finite"),
    ):
        for value in (NAN, INF, -INF):
            message = f"{name} value {value} must be {rule}"
            yield make_case(
                f"{name} {value} in a row", **{name: [1, value]}, fault=f"row 1: {message}"
            )
            yield make_case(
                f"{name} {value}", **{name: value}, argument_error=(ValueError, message)
            )
    yield make_case(
        "presence exceeds float32", presence=1e39, argument_error=(ValueError, "presence value inf")
    )
    yield make_case(
        "too few token_ids rows",
        token_ids=[[0]],
        argument_error=(ValueError, "token_ids must have 2 rows"),
    )
    yield make_case(
        "too few total_lens rows",
        total_lens=[4],
        argument_error=(ValueError, "total_lens must have 2 rows"),
    )
    disabled_settings = {"repetition": None, "frequency": None, "presence": None}
    yield make_case("settings of None", **disabled_settings, expected=[[[2, -2, 1, 0.5]] * 2])
    yield make_case(
        "None for one row",
        repetition=(None, 2),
        frequency=(None, 0.5),
        presence=(None, 0.25),
        expected=[[[2, -2, 1, 0.5], [0.25, -2, 0.5, 0.5]]],
    )


def _generate_apply_penalties_cases() -> Iterator[Case]:
    yield from _generate_shared_cases("apply_penalties_")
    make_case = make_case_factory(
        "apply_penalties_", token_ids=[[0]], prompt_lens=[0], total_lens=[1]
    )
    yield make_case(
        "float16", logits=np.ones((1, 2), np.float16), argument_error=(TypeError, "adjust_logits")
    )


def _generate_adjust_logits_cases() -> Iterator[Case]:
    yield from _generate_shared_cases("adjust_logits")
    make_case = make_case_factory(
        "adjust_logits",
        logits=np.full((2, 4), 20, np.float16),
        token_ids=[[0, 1, 2], [3, 3, 0]],
        prompt_lens=[1, 2],
        total_lens=[3, 2],
    )
    penalized_logit = float(np.float32(20) - np.float32(0.05))
    yield make_case(
        "small penalty",
        frequency=0.05,
        expected=[[[20, penalized_logit, penalized_logit, 20], [20] * 4]],
    )
    yield make_case(
        "rules",
        bias_sequences=[
            [[1, 2, 0], [0, 2, 3], [1, -1, -1], [1, -1, -1]],
            [[3, 1, -1], [3, 3, 2], [-1] * 3, [0, -1, -1]],
        ],
        bias_values=[[-INF, 5, 1, 3], [1, 2, NAN, 3]],
        bias_until=[[9, 9, 9, 4], [9, 9, 9, 2]],
        repetition=2,
        expected=[[[-INF, 12, 10, 20], [20, 21, 22, 10]]],
    )
    same_token_rules = {
        "bias_sequences": [[[3]] * 3] * 2,
        "bias_values": to_float32([[1e30, -1e30, 1], [3e38, 3e38, 0]]),
    }
    yield make_case(
        "rules in order",
        **same_token_rules,
        expected=[[[20, 20, 20, 1], [20, 20, 20, _MAX_FLOAT32]]],
    )
    yield make_case(
        "rule longer than the history",
        bias_sequences=[[[0, 0, 1, 2, 3]], [[0, 0, 3, 3, 1]]],
        bias_values=[[1], [1]],
        expected=[[[20] * 4] * 2],
    )
    yield make_case(
        "rules skip padding",
        token_ids=[[1, -1, -1, -1, -1], [-1, 0, -1, 1, -1]],
        total_lens=[5, 5],
        bias_sequences=[[[1, 2, -1], [0, 1, 3], [-1, -1, 0]]] * 2,
        bias_values=[[-INF, 1, 2]] * 2,
        expected=[[[22, 20, -INF, 20], [22, 20, -INF, 21]]],
    )
    yield make_case(
        "no rules", bias_sequences=make_seeded_ints(0, 1, 2, 0, 2), bias_values=np.zeros((2, 0))
    )
    yield make_case(
        "empty rules", bias_sequences=make_seeded_ints(0, 1, 2, 2, 0), bias_values=np.ones((2, 2))
    )
    yield make_case(
        "rows with request tables",
        logits=make_normal_logits(4, 4, "float16"),
        rows=[1, -1, 1, 0],
        total_lens=[2, 99, 3, 1],
        presence=[1, 2, NAN],
        bias_sequences=[[[0, 1]], [[0, 2]]],
        bias_values=[[5], [7]],
    )
    for vocab_size, rule_count in ((300, 2500), (152_064, 300)):
        sequences = np.stack(
            [make_seeded_ints(0, vocab_size, 2, rule_count), np.full((2, rule_count), -1)], axis=2
        )
        bias_rules = {"bias_sequences": sequences, "bias_values": make_normal_logits(2, rule_count)}
        yield make_case(
            f"{rule_count} rules",
            logits=make_normal_logits(2, vocab_size, "float16"),
            repetition=1.5,
            **bias_rules,
        )

    for last_id, value, message in (
        (4, 1, "token id 4 must be in [0, vocabulary size)"),
        (-2, 1, "token id -2 must be in [0, vocabulary size)"),
        (0, INF, "bias rule value inf must be finite or -inf"),
        (0, NAN, "bias rule value nan must be finite or -inf"),
    ):
        rules = {
            "bias_sequences": [[[1], [2]], [[last_id], [3]]],
            "bias_values": [[1.0, 2], [value, 3]],
        }
        yield make_case(f"rule of {value} on {last_id}", **rules, fault=f"row 1: {message}")
    yield make_case("request 2", rows=[0, 2], fault=format_fault(1, "kRequest", 2))
    yield make_case(
        "bias_sequences without bias_values",
        bias_sequences=[[[1]]] * 2,
        argument_error=(ValueError, "both bias_sequences"),
    )
    rank_2_rules = {"bias_sequences": [[1]] * 2, "bias_values": [[1]] * 2}
    yield make_case(
        "two-dimensional bias_sequences", **rank_2_rules, argument_error=(ValueError, "[R, S, G]")
    )
    mismatched_rules = {"bias_sequences": [[[1], [2]]] * 2, "bias_values": [[1]] * 2}
    yield make_case(
        "too few bias_values columns",
        **mismatched_rules,
        argument_error=(ValueError, "leading sizes of bias_sequences"),
    )


def _generate_shared_arguments(random: Random, logits: np.ndarray, request_count: int) -> Arguments:
    (batch_size, vocab_size), history_length = logits.shape, generate_size(random, 60)
    max_prompt_len = random.randint(0, history_length)
    return {
        "logits": logits,
        "token_ids": generate_ints(
            random,
            -1,
            min(vocab_size, random.choice((3, vocab_size))) - 1,
            request_count,
            history_length,
        ),
        "prompt_lens": generate_ints(random, 0, max_prompt_len, request_count),
        "total_lens": generate_ints(random, max_prompt_len, history_length, batch_size),
        "repetition": generate_setting(random, request_count, 1, 0.7, 1.3, 2),
        "frequency": generate_setting(random, request_count, 0, 0.1, -0.6),
        "presence": generate_setting(random, request_count, 0, 0.3),
    }


def _generate_apply_penalties_arguments(random: Random) -> Arguments:
    logits = generate_logits(random).astype(np.float32)
    return _generate_shared_arguments(random, logits, len(logits))


def _generate_adjust_logits_arguments(random: Random) -> Arguments:
    logits = generate_logits(random)
    rows, request_count = generate_requests(random, len(logits))
    arguments = {**_generate_shared_arguments(random, logits, request_count), "rows": rows}
    if random.random() < 0.3:
        return arguments
    shape = request_count, generate_size(random)
    max_id = min(logits.shape[1], 3) - 1
    return {
        **arguments,
        "bias_sequences": generate_ints(random, -1, max_id, *shape, random.randint(0, 3)),
        "bias_values": np.array([-INF, -0.3, 1e-3, 7], np.float32)[
            generate_ints(random, 0, 3, *shape)
        ],
        "bias_until": random.choice((None, generate_ints(random, 0, 60, *shape))),
    }


def _compare_non_padding_rows(
    arguments: Arguments, result_index: int, actual: np.ndarray, expected: np.ndarray
) -> None:
    """Compares the rows that have a request, bit for bit. The other rows are unspecified."""
    has_request = expected.any(axis=1) | (arguments.get("rows") is None)
    np.testing.assert_array_equal(
        actual[has_request].view(np.int32), expected[has_request].view(np.int32)
    )


_PER_ROW = ("prompt_lens", "total_lens", "repetition", "frequency", "presence")
SUITES = (
    Suite(
        "apply_penalties_",
        _generate_apply_penalties_cases,
        _generate_apply_penalties_arguments,
        per_row=_PER_ROW,
    ),
    Suite(
        "adjust_logits",
        _generate_adjust_logits_cases,
        _generate_adjust_logits_arguments,
        per_row=(*_PER_ROW, "rows"),
        from_host=("bias_sequences", "bias_values", "bias_until"),
        comparator=_compare_non_padding_rows,
    ),
)
