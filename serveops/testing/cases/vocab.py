from collections.abc import Iterator
from random import Random

import numpy as np

from serveops import VocabShard
from serveops.testing.case import (
    Arguments,
    Case,
    Suite,
    make_case_factory,
    make_nonzero_array,
    make_seeded_ints,
)
from serveops.testing.cases.gather import ROWS
from serveops.testing.random_inputs import DTYPES, generate_ints, generate_size

_SHARD = VocabShard(100, 200, 8, 300, 400)
_INVALID_SHARDS = (
    ("org_vocab_end_index below start", VocabShard(5, 4), "org_vocab_end_index"),
    ("negative org_vocab_start_index", VocabShard(-1, 4), "org_vocab_start_index"),
    ("negative padding", VocabShard(0, 4, -1), "num_org_vocab_padding"),
    ("added_vocab_end_index below start", VocabShard(0, 4, 0, 9, 8), "added_vocab_end_index"),
    ("overlapping ranges", VocabShard(0, 4, 0, 3, 8), "overlap"),
    ("org_vocab_end_index exceeds int64", VocabShard(0, 2**63), "int64"),
)


def _list_masked_input_cases() -> Iterator[Case]:
    ids = [-1, 99, 100, 199, 200, 300, 399, 400]
    make_case = make_case_factory("get_masked_input_and_mask", input=ids, **_SHARD._asdict())
    expected_mask = [True, True, False, False, True, False, False, True]
    yield make_case("example", expected=[[0, 0, 0, 99, 0, 108, 207, 0], expected_mask])
    extreme_ids = [2**32 + 150, 150 - 2**32, 2**63 - 1, -(2**63)]
    yield make_case("64-bit ids", input=extreme_ids, expected=[[0] * 4, [True] * 4])
    yield make_case("32-bit extremes", input=[2**31 - 1, -(2**31)], expected=[[0, 0], [True, True]])
    shard_above_2_24 = VocabShard(0, 2**25)._asdict()
    yield make_case(
        "id not representable in float32",
        input=[16_777_217],
        **shard_above_2_24,
        expected=[[16_777_217], [False]],
    )
    int64_shard = VocabShard(2**40, 2**41, 3, 2**62, 2**63 - 1)._asdict()
    yield make_case(
        "64-bit ranges", input=[5, 2**40 + 1, 2**41, 2**62, 2**63 - 2, 2**63 - 1], **int64_shard
    )
    yield make_case("int32 ids with 64-bit ranges", input=[0, 1, -1], **int64_shard)
    yield make_case(
        "added range before the original range", **VocabShard(300, 400, 1, 100, 200)._asdict()
    )
    yield make_case("empty ranges", **VocabShard(100, 100, 4, 100, 100)._asdict())
    for shape in ((), (0,), (1,), (3, 0), (5, 51), (4099,), (2, 3, 100_003)):
        yield make_case(
            f"shape {'x'.join(map(str, shape))}", input=np.asarray(make_seeded_ints(0, 500, *shape))
        )

    for name, shard, message in _INVALID_SHARDS:
        yield make_case(name, **shard._asdict(), argument_error=(ValueError, message))
    yield make_case("float ids", input=[1.0], argument_error=(TypeError, "int32 or int64"))
    padded_shard = VocabShard(0, 1, 2**31, 5, 6)._asdict()
    yield make_case(
        "local index exceeds int32",
        input=np.array([5], np.int32),
        **padded_shard,
        argument_error=(ValueError, "int64"),
    )


def _list_embedding_cases() -> Iterator[Case]:
    table = [[1.0, 2.0], [3.0, 4.0], [9.0, 9.0], [5.0, 6.0]]
    example_shard = VocabShard(4, 6, 1, 10, 11)
    make_case = make_case_factory(
        "vocab_parallel_embedding", input_ids=[5, 6, 10, -1], weight=table, shard=example_shard
    )
    yield make_case("example", expected=[[[3, 4], [0, 0], [5, 6], [0, 0]]])
    yield make_case(
        "64-bit ids", input_ids=[2**32 + 4, -(2**63), 4], expected=[[[0, 0], [0, 0], [1, 2]]]
    )
    for dtype, width in ROWS:
        weight = make_nonzero_array(208, width, dtype=dtype)
        yield make_case(
            f"{dtype} x {width}",
            input_ids=make_seeded_ints(50, 450, 3, 13),
            weight=weight,
            shard=_SHARD,
        )
    yield make_case(
        "70000 tokens", input_ids=make_seeded_ints(0, 12, 70_000), weight=make_nonzero_array(4, 16)
    )
    yield make_case("NaN in row 0", weight=np.full((4, 2), np.nan, np.float32))
    yield make_case("weight without padding rows", shard=VocabShard(4, 8, 60))
    yield make_case("one id", input_ids=np.array(5), expected=[[3, 4]])
    yield make_case("no tokens", input_ids=make_seeded_ints(0, 9, 2, 0))
    yield make_case("empty shard", weight=make_nonzero_array(0, 3), shard=VocabShard(4, 4))

    yield make_case(
        "too few weight rows",
        weight=table[:3],
        argument_error=(ValueError, "at least the shard's 4 rows"),
    )
    for rank in (0, 1):
        yield make_case(
            f"unsharded table on rank {rank}",
            weight=make_nonzero_array(1000, 2),
            shard=VocabShard.of_rank(1000, rank, 2),
            argument_error=(ValueError, "not the whole vocabulary"),
        )
        yield make_case(
            f"padding after added ids on rank {rank}",
            weight=make_nonzero_array(96, 2),
            shard=VocabShard.of_rank(70, rank, 2, added_vocab_size=16),
        )
    yield make_case(
        "one-dimensional weight", weight=[1.0], argument_error=(ValueError, "[rows, hidden]")
    )
    yield make_case(
        "overlapping ranges",
        shard=VocabShard(0, 2, 0, 1, 2),
        argument_error=(ValueError, "overlap"),
    )
    yield make_case("no shard", shard=None, argument_error=(TypeError, "VocabShard"))


def _generate_shard(random: Random) -> VocabShard:
    base_id = random.choice((0, 0, 2**31 - 20, 2**63 - 400))
    start, end, added_start, added_end = sorted(
        base_id + generate_size(random, 30) for _ in range(4)
    )
    return VocabShard(start, end, generate_size(random), added_start, added_end)


def _generate_ids_near_shard(random: Random, shard: VocabShard) -> np.ndarray:
    shape = [generate_size(random) for _ in range(random.randint(0, 2))]
    return np.asarray(generate_ints(random, shard[0] - 3, shard[4] + 3, *shape))


def generate_masked_input_arguments(random: Random) -> Arguments:
    shard = _generate_shard(random)
    return {"input": _generate_ids_near_shard(random, shard), **shard._asdict()}


def generate_embedding_arguments(random: Random) -> Arguments:
    start, end, padding_count, added_start, added_end = shard = _generate_shard(random)
    row_count = end - start + padding_count + added_end - added_start
    weight = make_nonzero_array(row_count, generate_size(random), dtype=random.choice(DTYPES))
    return {"input_ids": _generate_ids_near_shard(random, shard), "weight": weight, "shard": shard}


SUITES = (
    Suite("get_masked_input_and_mask", _list_masked_input_cases, generate_masked_input_arguments),
    Suite("vocab_parallel_embedding", _list_embedding_cases, generate_embedding_arguments),
)
