from collections.abc import Iterator
from random import Random

import numpy as np

from serveops.testing.case import Arguments, Case, Suite, make_case_factory, make_nonzero_array
from serveops.testing.random_inputs import DTYPES, generate_size


def _make_geometric_decay_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "geometric_decay_logits",
        batch_size=2,
        vocab_size=4,
        num_large=1,
        large_value=20.0,
        like=[0],
    )
    yield make_case("example", expected=[[[20, 5, 2.5, 1.25]] * 2])
    yield make_case(
        "vocab_size exceeds the decay length",
        batch_size=3,
        vocab_size=301,
        num_large=7,
        large_value=-0.3,
    )
    yield make_case("num_large of 4000", vocab_size=5003, num_large=4000, large_value=1e-3)
    yield make_case("num_large exceeds vocab_size", num_large=2**62, large_value=5)
    yield make_case("zero num_large", vocab_size=130, num_large=0)
    yield make_case("70000 rows", batch_size=70_000, vocab_size=3)
    yield make_case("empty batch", batch_size=0)
    yield make_case("zero vocab_size", vocab_size=0)
    yield make_case("negative num_large", num_large=-1, argument_error=(ValueError, "num_large"))
    yield make_case(
        "result size exceeds 2^48",
        batch_size=2**32,
        vocab_size=2**32,
        argument_error=(ValueError, "2^48"),
    )


def _make_populate_indices_cases() -> Iterator[Case]:
    make_case = make_case_factory("populate_indices", batch_size=2, size=3, like=[0.0])
    yield make_case("example", expected=[[[0, 1, 2]] * 2])
    for batch_size, column_count in ((1, 1), (3, 152_067), (70_000, 2), (0, 5), (5, 0)):
        yield make_case(f"{batch_size} x {column_count}", batch_size=batch_size, size=column_count)
    yield make_case("negative batch_size", batch_size=-1, argument_error=(ValueError, "batch_size"))
    yield make_case("size exceeds int32", size=2**31, argument_error=(ValueError, "size"))


def _make_shuffle_rows_cases() -> Iterator[Case]:
    make_case = make_case_factory("shuffle_rows", values=[list(range(10, 16))] * 2, seed=0)
    yield make_case("example")
    for column_count in (1, 2, 5, 255, 256, 257, 4097):
        yield make_case(
            f"{column_count} columns", values=make_nonzero_array(3, column_count), seed=column_count
        )
    for dtype in ("bool", "float16", "int64", "complex128"):
        yield make_case(dtype, values=make_nonzero_array(2, 77, dtype=dtype))
    yield make_case("152064 columns", values=make_nonzero_array(2, 152_064))
    yield make_case("70000 rows", values=make_nonzero_array(70_000, 3))
    for seed in (-1, -(2**63), 2**64 - 1):
        yield make_case(f"seed {seed}", seed=seed)
    yield make_case("tensor seed", seed=np.array([-(2**40) - 3]))
    yield make_case("empty batch", values=make_nonzero_array(0, 4))
    yield make_case("no columns", values=make_nonzero_array(3, 0))
    yield make_case("one-dimensional values", values=[1, 2], argument_error=(ValueError, "[B, V]"))
    yield make_case("seed exceeds uint64", seed=2**64, argument_error=(ValueError, "seed"))
    yield make_case("no seed", seed=None, argument_error=(TypeError, "seed must be an int"))


def generate_geometric_decay_arguments(random: Random) -> Arguments:
    sizes = {
        "batch_size": generate_size(random),
        "vocab_size": generate_size(random, 40),
        "num_large": generate_size(random, 20),
    }
    return {**sizes, "large_value": random.randint(-999, 999) / 7, "like": np.zeros(1)}


def generate_populate_indices_arguments(random: Random) -> Arguments:
    return {
        "batch_size": generate_size(random),
        "size": generate_size(random, 40),
        "like": np.zeros(1),
    }


def generate_shuffle_rows_arguments(random: Random) -> Arguments:
    values = make_nonzero_array(
        generate_size(random, 3), generate_size(random, 40), dtype=random.choice(DTYPES)
    )
    return {"values": values, "seed": random.getrandbits(64)}


SUITES = (
    Suite(
        "geometric_decay_logits", _make_geometric_decay_cases, generate_geometric_decay_arguments
    ),
    Suite("populate_indices", _make_populate_indices_cases, generate_populate_indices_arguments),
    Suite(
        "shuffle_rows",
        _make_shuffle_rows_cases,
        generate_shuffle_rows_arguments,
        from_host=("seed",),
    ),
)
