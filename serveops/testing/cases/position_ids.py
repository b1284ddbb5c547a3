from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

from serveops.testing.case import (
    Arguments,
    Case,
    Suite,
    format_fault,
    make_case_factory,
)
from serveops.testing.prompts import (
    encode_prompt,
    format_image,
)
from serveops.testing.random_inputs import generate_grid, generate_size


def _list_position_id_cases() -> Iterator[Case]:
    def make_case(name: str, prompt: str, grids: Any, **arguments: Any) -> Case:
        out = np.full((len(prompt), 3), -7)
        make_op_case = make_case_factory(
            "get_position_ids", out=out, input_ids=encode_prompt(prompt)
        )
        return make_op_case(name, image_grid_thw=grids, **arguments)

    expected = [[[0, 0, 0], [1, 1, 1], [2, 2, 2], [2, 3, 2], [2, 4, 2], [5, 5, 5], [6, 6, 6]]]
    yield make_case("example", "TSITVET", [[1, 6, 2]], expected=expected)
    yield make_case("text", "TIE", None, expected=[[[0, 0, 0], [1, 1, 1], [2, 2, 2]]])
    yield make_case("text and no grids", "TT", np.zeros((0, 3), np.int64))
    yield make_case("empty float grids", "TT", np.zeros((0, 3), np.float32))
    yield make_case("unused grids", "SVVVVEESSE", [[2, 2, 4], [1, 2, 2], [1, 8, 8]])
    grids = [[3, 40, 50], [1, 200, 180], [1, 2, 2]]
    yield make_case(
        "long prompt", "".join("T" * 3000 + format_image(grid) for grid in grids), grids
    )
    yield make_case("no tokens", "", None)

    yield make_case(
        "too few grids",
        "SIE",
        None,
        fault=format_fault(0, "kNoMarkedGrid", 1),
    )
    fault = format_fault(0, "kImageTruncated", 0)
    yield make_case("truncated image", "SIIE", [[1, 4, 4]], fault=fault)
    fault = format_fault(0, "kUnclosedVision", 2)
    yield make_case("missing vision end token", "SI", [[1, 2, 2]], fault=fault)
    yield make_case(
        "out shape mismatch",
        "TT",
        None,
        out=np.zeros((3, 2), np.int64),
        argument_error=(ValueError, "[2, 3]"),
    )
    yield make_case("float out", "T", None, out=np.zeros((1, 3)), argument_error=(TypeError, "out"))


def _generate_position_id_arguments(random: Random) -> Arguments:
    grids = [generate_grid(random, random.randint(1, 2), 2) for _ in range(random.randint(0, 4))]
    ids = encode_prompt("".join("T" * generate_size(random) + format_image(grid) for grid in grids))
    out = np.zeros((len(ids), 3), np.int64)
    return {
        "out": out,
        "input_ids": ids,
        "image_grid_thw": np.array(grids, np.int64).reshape(-1, 3),
    }


SUITES = (
    Suite(
        "get_position_ids",
        _list_position_id_cases,
        _generate_position_id_arguments,
        from_host=("image_grid_thw",),
        any_fallback_output=True,
    ),
)
