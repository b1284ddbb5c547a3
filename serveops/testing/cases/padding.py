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
    make_cu_seqlens,
    make_nonzero_array,
    make_seeded_ints,
)
from serveops.testing.cases.gather import (
    ROWS,
    generate_gather_last_token_arguments,
    list_invalid_cu_seqlens,
)
from serveops.testing.random_inputs import generate_data, generate_ints, generate_size


def _list_remove_padding_cases() -> Iterator[Case]:
    padded_ids = [[5, 6, 1, 1], [1, 1, 1, 1], [7, 8, 9, 1]]
    make_case = make_case_factory("remove_padding", x=padded_ids, seq_lens=[2, 0, 3], capacity=5)
    example_results = [[5, 6, 7, 8, 9], [0, 2, 2, 5], [0, 0, 2, 2, 2], [0, 0, 6, 6, 6]]
    yield make_case("example", expected=example_results)
    yield make_case("inferred capacity", capacity=None, expected=example_results)
    tail_results = [[5, 6, 7, 8, 9, -3], [0, 2, 2, 5], [0, 0, 2, 2, 2, -1], [0, 0, 6, 6, 6, 0]]
    yield make_case("capacity exceeds the token count", capacity=6, fill=-3, expected=tail_results)
    left_padded_results = [[1, 1, 8, 9, 1], [0, 2, 2, 5], [0, 0, 2, 2, 2], [2, 2, 7, 7, 7]]
    yield make_case("left padding_side", padding_side="left", expected=left_padded_results)
    mapped_results = [[7, 8, 5, 6, 1], *example_results[1:]]
    yield make_case("row map", row_map=[2, -1, 0], expected=mapped_results)
    yield make_case(
        "row_map length differs from the row count",
        seq_lens=[1, 4, 0, 2],
        row_map=[2, 2, 9, 0],
        capacity=9,
    )
    for dtype, width in ROWS:
        x = make_nonzero_array(3, 4, width, dtype=dtype)
        yield make_case(f"{dtype} x {width}", x=x, row_map=[1, 0, 2], capacity=8, fill=1)
    yield make_case(
        "int64 fill", x=make_nonzero_array(3, 4, dtype="int64") << 40, capacity=7, fill=-(2**63) + 1
    )
    yield make_case(
        "infinite fill", x=make_nonzero_array(3, 4, 2, 3, dtype="float16"), capacity=7, fill=-np.inf
    )
    for batch_size, width in ((256, 3), (2048, 5), (2049, 5), (70_000, 3), (2, 90_001)):
        x = make_nonzero_array(batch_size, width, dtype="int64")
        lengths = make_seeded_ints(0, width + 1, batch_size)
        yield make_case(
            f"{batch_size} rows", x=x, seq_lens=lengths, capacity=int(lengths.sum()) + 300
        )
    hidden = make_nonzero_array(9, 130, 264, dtype="float16")
    yield make_case(
        "hidden states",
        x=hidden,
        seq_lens=make_seeded_ints(0, 131, 9),
        capacity=None,
        padding_side="left",
    )
    yield make_case("empty batch", x=make_nonzero_array(0, 4), seq_lens=[], capacity=2, fill=0.5)
    yield make_case("no tokens", seq_lens=[0, 0, 0], capacity=None)
    yield make_case("no columns", x=make_nonzero_array(3, 0, 2), seq_lens=[0, 0, 0], capacity=1)
    yield make_case("empty tokens", x=make_nonzero_array(3, 4, 0))

    for length in (5, -1, 2**32, -(2**63)):
        fault = format_fault(1, "kLength", length)
        yield make_case(f"length {length}", seq_lens=[2, length, 3], capacity=10, fault=fault)
    yield make_case(
        "invalid length with inferred capacity",
        seq_lens=[9, 0, 1],
        capacity=None,
        fault=format_fault(0, "kLength", 9),
    )
    for row in (3, -1, 2**40):
        fault = format_fault(2, "kSourceRow", row)
        yield make_case(f"source row {row}", row_map=[0, 1, row], fill=4, fault=fault)
    fault = format_fault(2, "kSourceRow", 7)
    yield make_case(
        "invalid row_map with hidden states",
        x=make_nonzero_array(3, 4, 9),
        row_map=[0, 1, 7],
        fill=4,
        fault=fault,
    )
    yield make_case(
        "token count exceeds capacity", capacity=3, fault=format_fault(2, "kCapacity", 5)
    )
    yield make_case("zero capacity", capacity=0, fault=format_fault(0, "kCapacity", 2))
    large_batch = {"x": make_nonzero_array(5000, 2), "seq_lens": np.full(5000, 2)}
    yield make_case(
        "token count of 5000 rows exceeds capacity",
        **large_batch,
        capacity=9001,
        fault=format_fault(4500, "kCapacity", 9002),
    )

    yield make_case("one-dimensional x", x=[1, 2, 3], argument_error=(ValueError, "[R, M, ...]"))
    yield make_case("batch mismatch", seq_lens=[1, 1], argument_error=(ValueError, "3 rows"))
    yield make_case(
        "seq_lens with two columns",
        seq_lens=[[1, 1]] * 3,
        argument_error=(ValueError, "[B] or [B, 1]"),
    )
    yield make_case("negative capacity", capacity=-1, argument_error=(ValueError, "capacity"))
    yield make_case(
        "capacity exceeds int32", capacity=2**31, argument_error=(ValueError, "capacity")
    )
    yield make_case(
        "float capacity", capacity=5.0, argument_error=(TypeError, "capacity must be an int")
    )
    yield make_case("inexact fill", fill=0.5, argument_error=(ValueError, "holds exactly"))
    yield make_case(
        "fill not representable in float32",
        x=make_nonzero_array(3, 4),
        fill=2**24 + 1,
        argument_error=(ValueError, "holds exactly"),
    )
    yield make_case(
        "invalid padding_side", padding_side="both", argument_error=(ValueError, "padding_side")
    )
    oversized_batch = {"seq_lens": np.zeros(2**16, np.int32), "row_map": np.zeros(2**16, np.int32)}
    yield make_case(
        "offsets overflow",
        x=make_nonzero_array(1, 2**15),
        **oversized_batch,
        argument_error=(ValueError, "below 2^31"),
    )


def _list_restore_padding_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "restore_padding", values=[5, 6, 7, 8, 9], cu_seqlens=[0, 2, 2, 5], max_len=4
    )
    yield make_case("example", expected=[[[5, 6, 0, 0], [0, 0, 0, 0], [7, 8, 9, 0]]])
    left_padded_results = [[[-1, -1, 5, 6], [-1, -1, -1, -1], [-1, 7, 8, 9]]]
    yield make_case("left padding_side", padding_side="left", fill=-1, expected=left_padded_results)
    for dtype, width in ROWS:
        yield make_case(
            f"{dtype} x {width}", values=make_nonzero_array(6, width, dtype=dtype), fill=1
        )
    bounds = make_cu_seqlens(make_seeded_ints(0, 4, 70_000))
    yield make_case(
        "70000 rows", values=make_nonzero_array(int(bounds[-1])), cu_seqlens=bounds, fill=0.25
    )
    yield make_case(
        "one row of 90001 tokens",
        values=make_nonzero_array(90_001, 3),
        cu_seqlens=[0, 90_001],
        max_len=90_007,
    )
    yield make_case("empty batch", cu_seqlens=[0])
    yield make_case("no tokens", values=make_nonzero_array(0, 3), cu_seqlens=[0, 0], fill=2)
    yield make_case("no columns", cu_seqlens=[0, 0, 0], max_len=0)

    for name, invalid_cu_seqlens, fault in list_invalid_cu_seqlens():
        yield make_case(name, cu_seqlens=invalid_cu_seqlens, fault=fault)
    yield make_case("length exceeds max_len", max_len=2, fault=format_fault(2, "kLength", 3))
    yield make_case(
        "length exceeds zero max_len",
        cu_seqlens=[0, 0, 1],
        max_len=0,
        fault=format_fault(1, "kLength", 1),
    )
    yield make_case("negative max_len", max_len=-1, argument_error=(ValueError, "max_len"))
    yield make_case("result size exceeds 2^48", max_len=2**47, argument_error=(ValueError, "2^48"))


def make_system_arguments(
    width: int, lengths: Any, merged_lengths: Any, tail_length: int = 0
) -> dict[str, Any]:
    """Returns `get_padding_offset_system` arguments whose prefix sums match the lengths."""
    lengths, merged_lengths = np.array(lengths, np.int64), np.array(merged_lengths, np.int64)
    return {
        "input_ids": make_nonzero_array(len(lengths) + 1, width, dtype="int64"),
        "cum_offsets": np.cumsum(width - lengths),
        "cum_offsets_merged": np.cumsum(width - merged_lengths),
        "token_num": int(lengths.sum()) + tail_length,
        "seq_len": lengths,
        "seq_len_merged": merged_lengths,
        "seq_mapping": np.arange(len(lengths), 0, -1),
    }


def _list_system_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "get_padding_offset_system",
        input_ids=[[10, 1, 1, 1], [20, 1, 1, 1], [30, 1, 1, 1], [40, 41, 1, 1]],
        cum_offsets=[3, 6, 9, 11],
        cum_offsets_merged=[2, 5, 9, 13],
        token_num=5,
        seq_len=[1, 1, 1, 2],
        seq_len_merged=[2, 1, 0, 0],
        seq_mapping=[0, 2, 1, 3],
    )
    example_results = [
        [10, 30, 20, 40, 41],
        [0, 3, 6, 9],
        [0, 2, 5, 9],
        [0, 3, 6, 9, 9],
        [0, 0, 2, 0, 0],
    ]
    yield make_case("example", expected=example_results)
    yield make_case("tensor token_num", token_num=[5], expected=example_results)
    yield make_case(
        "seq_len_merged exceeds the row length",
        **make_system_arguments(4, [4, 3, 4], [9, 0, 2], tail_length=2),
    )
    for batch_size, width in ((300, 40), (70_000, 2), (2, 90_001)):
        lengths = make_seeded_ints(0, width + 1, batch_size)
        yield make_case(
            f"{batch_size} rows", **make_system_arguments(width, lengths, lengths[::-1] // 2)
        )
    yield make_case("empty batch", **make_system_arguments(4, [], []))
    yield make_case("no tokens", **make_system_arguments(4, [0, 0], [0, 0]))

    fault = format_fault(1, "kCapacity", 1001)
    yield make_case(
        "seq_len_merged exceeds token_num",
        **make_system_arguments(4, [1, 1], [1, 1000]),
        fault=fault,
    )
    fault = format_fault(0, "kLength", -1)
    yield make_case(
        "negative seq_len_merged", **make_system_arguments(4, [1, 1], [-1, 1]), fault=fault
    )
    yield make_case(
        "token count exceeds token_num", token_num=4, fault=format_fault(3, "kCapacity", 5)
    )
    yield make_case(
        "invalid seq_mapping", seq_mapping=[0, 4, 1, 3], fault=format_fault(1, "kSourceRow", 4)
    )
    fault = format_fault(3, "kRunningSum", -(2**40))
    yield make_case("invalid cum_offsets", cum_offsets=[3, 6, 9, -(2**40)], fault=fault)
    yield make_case(
        "invalid cum_offsets_merged", cum_offsets_merged=[2, 5, 9, -(2**40)], fault=fault
    )

    yield make_case(
        "float ids", input_ids=make_nonzero_array(4, 4), argument_error=(TypeError, "input_ids")
    )
    yield make_case(
        "too few seq_mapping rows", seq_mapping=[0], argument_error=(ValueError, "seq_mapping")
    )
    yield make_case("negative token_num", token_num=[-1], argument_error=(ValueError, "token_num"))


def _generate_side_and_fill(random: Random) -> Arguments:
    return {"padding_side": random.choice(("right", "left")), "fill": random.randint(0, 1)}


def generate_remove_padding_arguments(random: Random) -> Arguments:
    row_count, width = generate_size(random), generate_size(random)
    batch_size = random.choice((row_count, generate_size(random)))
    lengths = generate_ints(random, 0, width, batch_size)
    has_row_map = batch_size != row_count or random.random() < 0.3
    return {
        "x": generate_data(random, row_count, width),
        "seq_lens": lengths,
        "row_map": generate_ints(random, 0, row_count - 1, batch_size) if has_row_map else None,
        "capacity": random.choice((None, max(int(lengths.sum()) + random.randint(-1, 9), 0))),
        **_generate_side_and_fill(random),
    }


def generate_restore_padding_arguments(random: Random) -> Arguments:
    packed_arguments = generate_gather_last_token_arguments(random)
    max_length = int(np.diff(packed_arguments["cu_seqlens"]).max(initial=0))
    return {
        **packed_arguments,
        "max_len": max_length + random.randint(0, 3),
        **_generate_side_and_fill(random),
    }


def generate_padding_offset_v2_arguments(random: Random) -> Arguments:
    batch_size, width = generate_size(random), generate_size(random)
    lengths = generate_ints(random, 0, width, batch_size)
    return {
        "input_ids": make_nonzero_array(batch_size + random.randint(0, 1), width, dtype="int64"),
        "cum_offsets": np.cumsum(width - lengths),
        "token_num": int(lengths.sum()) + random.randint(0, 2),
        "seq_len": lengths,
    }


def generate_system_arguments(random: Random) -> Arguments:
    unmerged_arguments = generate_padding_offset_v2_arguments(random)
    (row_count, width), merged_lengths = (
        unmerged_arguments["input_ids"].shape,
        unmerged_arguments["seq_len"][::-1].copy(),
    )
    mapping = generate_ints(random, 0, row_count - 1, len(merged_lengths))
    return {
        **unmerged_arguments,
        "cum_offsets_merged": np.cumsum(width - merged_lengths),
        "seq_len_merged": merged_lengths,
        "seq_mapping": mapping,
    }


SUITES = (
    Suite(
        "remove_padding",
        _list_remove_padding_cases,
        generate_remove_padding_arguments,
        per_row=("seq_lens", "row_map"),
    ),
    Suite(
        "restore_padding",
        _list_restore_padding_cases,
        generate_restore_padding_arguments,
        per_row=("cu_seqlens",),
    ),
    Suite(
        "get_padding_offset_system",
        _list_system_cases,
        generate_system_arguments,
        per_row=("cum_offsets", "cum_offsets_merged", "seq_len", "seq_len_merged", "seq_mapping"),
        from_host=("token_num",),
    ),
)
