from collections.abc import Iterator
from random import Random

import numpy as np

from serveops.testing.case import (
    Arguments,
    Case,
    Suite,
    format_fault,
    make_case_factory,
    make_cu_seqlens,
    make_nonzero_array,
    make_seeded_ints,
)
from serveops.testing.random_inputs import generate_data, generate_ints, generate_size

# Row sizes on both sides of each access width, tile and grain.
ROWS = (
    ("int8", 1),
    ("uint8", 3),
    ("bool", 17),
    ("float16", 1),
    ("float16", 3),
    ("float16", 77),
    ("float16", 128),
    ("float32", 1),
    ("float32", 5),
    ("int64", 1),
    ("float64", 1031),
    ("complex128", 1),
)


def _list_batch_gather_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "batch_gather", x=[[10, 11, 12], [20, 21, 22]], indices=[[2, 0], [1, -1]]
    )
    yield make_case("example", expected=[[[12, 10], [21, 0]]])
    yield make_case(
        "one-dimensional indices",
        indices=[1, -1, 1],
        expected=[[[20, 21, 22], [0, 0, 0], [20, 21, 22]]],
    )
    yield make_case(
        "two batch axes",
        x=make_nonzero_array(2, 3, 5, 4, 2),
        indices=make_seeded_ints(-1, 5, 2, 3, 7),
    )
    for dtype, width in ROWS:
        x = make_nonzero_array(3, 9, width, dtype=dtype)
        yield make_case(f"{dtype} x {width}", x=x, indices=make_seeded_ints(-1, 9, 3, 11))
    yield make_case(
        "rows of 300001 elements",
        x=make_nonzero_array(1, 2, 300_001, dtype="float16"),
        indices=[[1, -1, 0]],
    )
    yield make_case(
        "70000 rows", x=make_nonzero_array(70_000, 2), indices=make_seeded_ints(-1, 2, 70_000, 5)
    )
    yield make_case(
        "empty batch", x=make_nonzero_array(0, 4, 2), indices=make_seeded_ints(0, 4, 0, 3)
    )
    yield make_case("no indices", indices=make_seeded_ints(0, 3, 2, 0))
    yield make_case("no source rows", x=make_nonzero_array(2, 0, 3), indices=[[-1], [-1]])
    yield make_case("empty rows", x=make_nonzero_array(2, 3, 0))

    for index in (3, -2, 2**32, -(2**63), 2**63 - 1):
        fault = format_fault(1, "kIndex", index)
        yield make_case(f"index {index}", indices=[[2, 0], [index, 1]], fault=fault)
    fault = format_fault(1, "kIndex", 9)
    yield make_case(
        "invalid index with odd row width",
        x=make_nonzero_array(2, 3, 7),
        indices=[[0], [9]],
        fault=fault,
    )
    yield make_case(
        "invalid index of empty rows",
        x=make_nonzero_array(2, 3, 0),
        indices=[[0], [9]],
        fault=fault,
    )
    yield make_case("invalid row index", indices=[0, 9], fault=fault)

    yield make_case(
        "float indices", indices=[[0.0], [1.0]], argument_error=(TypeError, "int32 or int64")
    )
    yield make_case(
        "batch mismatch", indices=[[0]], argument_error=(ValueError, "leading sizes of x")
    )
    yield make_case(
        "indices rank exceeds x rank",
        indices=[[[0]], [[0]]],
        argument_error=(ValueError, "3 dimensions"),
    )


def _list_gather_last_token_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "gather_last_token", values=[5, 6, 7, 8, 9], cu_seqlens=[0, 2, 2, 5]
    )
    yield make_case("example", expected=[[6, 0, 9]])
    yield make_case("unused tokens", cu_seqlens=[0, 1, 3], expected=[[5, 7]])
    yield make_case("hidden states", values=make_nonzero_array(5, 3, 43, dtype="float16"))
    yield make_case(
        "70000 rows",
        values=make_nonzero_array(140_000, 2),
        cu_seqlens=make_cu_seqlens(make_seeded_ints(0, 3, 70_000)),
    )
    yield make_case("empty batch", cu_seqlens=[0])
    yield make_case("no tokens", values=make_nonzero_array(0, 4), cu_seqlens=[0, 0, 0])

    for name, bounds, fault in list_invalid_cu_seqlens():
        yield make_case(name, cu_seqlens=bounds, fault=fault)
    yield make_case(
        "empty cu_seqlens", cu_seqlens=[], argument_error=(ValueError, "at least 1 rows")
    )
    yield make_case("scalar", values=np.array(1), argument_error=(ValueError, "0 dimensions"))


def list_invalid_cu_seqlens() -> Iterator[tuple[str, list[int], str]]:
    """Yields a case name, `cu_seqlens` that are invalid for 5 tokens, and the error message."""
    yield "nonzero first cu_seqlens", [1, 2, 5], format_fault(0, "kBoundary", 1)
    yield "negative first cu_seqlens", [-(2**63), 2, 5], format_fault(0, "kBoundary", -(2**63))
    yield "decreasing cu_seqlens", [0, 3, 2, 5], format_fault(1, "kBoundary", 2)
    yield "cu_seqlens exceeds the token count", [0, 2, 2**40], format_fault(1, "kBoundary", 2**40)


def generate_batch_gather_arguments(random: Random) -> Arguments:
    batch_shape = [random.randint(0, 4) for _ in range(random.randint(0, 2))]
    row_count = generate_size(random)
    return {
        "x": generate_data(random, *batch_shape, row_count),
        "indices": generate_ints(random, -1, row_count - 1, *batch_shape, generate_size(random)),
    }


def generate_gather_last_token_arguments(random: Random) -> Arguments:
    bounds = make_cu_seqlens(generate_ints(random, 0, generate_size(random), generate_size(random)))
    return {
        "values": generate_data(random, int(bounds[-1]) + random.randint(0, 2)),
        "cu_seqlens": bounds,
    }


SUITES = (
    Suite(
        "batch_gather",
        _list_batch_gather_cases,
        generate_batch_gather_arguments,
        from_host=("indices",),
    ),
    Suite(
        "gather_last_token",
        _list_gather_last_token_cases,
        generate_gather_last_token_arguments,
        per_row=("cu_seqlens",),
    ),
)
