"""Logits and settings for the cases of the sampling ops and the penalties."""

from collections.abc import Callable, Iterator
from itertools import product
from random import Random
from typing import Any

import numpy as np

from serveops.reference.filters import FILTER_ORDERS
from serveops.testing.case import Arguments, Case
from serveops.testing.random_inputs import generate_ints, generate_size

INF, NAN = np.inf, np.nan
PER_ROW_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "rows")
INVALID_SCALARS = (
    ("temperature", -1, "temperature value -1 must be >= 0"),
    ("temperature", NAN, "temperature value nan must be >= 0"),
    ("top_p", 1.5, "top_p value 1.5 must be in [0, 1]"),
    ("min_p", -0.25, "min_p value -0.25 must be in [0, 1]"),
)


def to_float32(rows: Any) -> np.ndarray:
    return np.array(rows, np.float32)


def make_normal_logits(row_count: int, vocab_size: int, dtype: str = "float32") -> np.ndarray:
    return (
        np.random.default_rng((row_count, vocab_size))
        .normal(0, 3, (row_count, vocab_size))
        .astype(dtype)
    )


def make_edge_case_logits(vocab_size: int) -> np.ndarray:
    """Rows whose top logits are randomly placed, tied, adjacent, or the only finite values."""
    normal_logits = make_normal_logits(1, vocab_size)[0]
    ascending_logits = np.linspace(-3, 3, vocab_size)
    sparse_logits = np.where(
        np.arange(vocab_size) % 1021 == vocab_size % 1021 - 1, normal_logits, -INF
    )
    return to_float32(
        [
            normal_logits,
            normal_logits.round(),
            np.zeros(vocab_size),
            ascending_logits,
            -ascending_logits,
            sparse_logits,
        ]
    )


def make_filter_mode_arguments() -> Iterator[tuple[str, Arguments]]:
    """Builds named arguments for each filter combination, `filter_order` and `truncate_top_p`."""
    settings = np.array(list(product((0, 3, 70, 900), (0.3, 0.85, 1), (0, 0.02)))).T
    top_k, top_p, min_p = settings[0].astype(np.int64), settings[1], settings[2]
    mixed_settings = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    for order, truncate_top_p in list(product(FILTER_ORDERS, (False, True)))[1:]:
        name = f"{'truncated' if truncate_top_p else 'order'} {order}"
        mode = {"filter_order": order, "truncate_top_p": truncate_top_p}
        four_token_logits = to_float32(np.log([[0.4, 0.3, 0.2, 0.1]] * 99))
        yield (
            f"{name} of 4",
            {**mode, "logits": four_token_logits, "top_k": 3, "top_p": 0.5, "min_p": 0.6},
        )
        yield (
            f"{name} mixed",
            {**mode, "logits": make_normal_logits(len(top_k), 1300), **mixed_settings},
        )
    edge_cases = {"logits": make_edge_case_logits(20_012), "top_p": 0.1234}
    yield "order joint edge cases", {**edge_cases, "top_k": 4000, "filter_order": "joint"}
    yield "order min_p_last edge cases", {**edge_cases, "min_p": 0.3, "filter_order": "min_p_last"}
    yield "truncated edge cases", {**edge_cases, "truncate_top_p": True}
    tied_logits = np.zeros((99, 10), np.float32)
    yield "truncated tie", {"logits": tied_logits, "top_p": 0.25, "truncate_top_p": True}
    yield "truncated argmax token", {"logits": tied_logits, "top_p": 1e-30, "truncate_top_p": True}


def make_filter_mode_error_cases(make_case: Callable[..., Case]) -> Iterator[Case]:
    error = (ValueError, 'filter_order must be "min_p_first", "min_p_last" or "joint", got ')
    yield make_case("unknown filter_order", filter_order="top_k_first", argument_error=error)
    yield make_case("integer filter_order", filter_order=2, argument_error=error)
    type_error = (TypeError, "truncate_top_p must be a bool, got 0.9")
    yield make_case("float truncate_top_p", truncate_top_p=0.9, argument_error=type_error)


def generate_logits(random: Random) -> np.ndarray:
    """Returns logits with frequent ties and up to 3 infinite values."""
    shape = (generate_size(random, 3), generate_size(random, 200))
    logits = generate_ints(random, -99, 99, *shape) / random.choice((1, 7, 64))
    for _ in range(random.randint(0, 3) if logits.size else 0):
        logits.flat[random.randrange(logits.size)] = random.choice((-np.inf, -np.inf, np.inf))
    return logits.astype(random.choice(("float32", "float16")))


def generate_setting(random: Random, row_count: int, *values: float) -> Any:
    return random.choice((random.choice(values), np.array(random.choices(values, k=row_count))))


def generate_requests(random: Random, batch_size: int) -> tuple[np.ndarray | None, int]:
    """Returns a random `rows` argument and `request_count`, the length of each per-request setting.

    If `rows` is None, `request_count` is `batch_size`.
    """
    if random.random() < 0.6:
        return None, batch_size
    request_count = generate_size(random, 3)
    return generate_ints(random, -1, request_count - 1, batch_size), request_count


def generate_filters(random: Random) -> tuple[Arguments, int]:
    logits = generate_logits(random)
    batch_size, vocab_size = logits.shape
    rows, request_count = generate_requests(random, batch_size)
    mask = generate_ints(
        random, -(2**31), 2**31 - 1, batch_size, random.randint(0, vocab_size // 32 + 2)
    )
    top_ks = generate_ints(random, -1, vocab_size + 1, request_count)
    return {
        "logits": logits,
        "temperature": generate_setting(random, request_count, 0, 0.3, 1, 1, 40),
        "top_k": random.choice((0, random.randint(1, 9), top_ks)),
        "top_p": generate_setting(random, request_count, 1, 1, 0, 0.0123, 0.789),
        "min_p": generate_setting(random, request_count, 0, 0, 0.0456, 1),
        "filter_order": random.choice(FILTER_ORDERS),
        "truncate_top_p": random.random() < 0.4,
        "token_bitmask": random.choice((None, mask.astype(np.int32))),
        "rows": rows,
    }, request_count
