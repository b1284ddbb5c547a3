"""Cases of `pack_step`. `expected` ends with the arguments that are written."""

from collections.abc import Iterator
from random import Random

import numpy as np

from serveops.testing.case import (
    Arguments,
    Case,
    Suite,
    format_fault,
    make_case_factory,
    make_nonzero_array,
    make_seeded_ints,
)
from serveops.testing.random_inputs import generate_ints, generate_step_state


def _make_slots(
    computed_lens: np.ndarray, total_lens: np.ndarray, max_length: int, block_size: int
) -> Arguments:
    """Returns a state in which each slot has distinct blocks for its whole row."""
    slot_count, blocks_per_slot = len(total_lens), -(-max_length // block_size)
    blocks = (
        np.random.default_rng(slot_count)
        .permutation(slot_count * blocks_per_slot)
        .reshape(slot_count, blocks_per_slot)
    )
    return {
        "token_ids": make_nonzero_array(slot_count, max_length, dtype="int64"),
        "computed_lens": computed_lens,
        "total_lens": total_lens,
        "block_table": blocks,
        "block_size": block_size,
    }


def _generate_pack_step_cases() -> Iterator[Case]:
    # A prefill that resumes, an idle slot, and a decode with a draft.
    make_case = make_case_factory(
        "pack_step",
        token_ids=[[10, 11, 12, 13, 14, 0], [20, 21, 0, 0, 0, 0], [30, 31, 32, 33, 0, 0]],
        computed_lens=[1, 2, 2],
        total_lens=[5, 2, 3],
        quotas=[3, 2, 2],
        block_table=[[7, 2, 5], [-1, -1, -1], [0, 4, -1]],
        block_size=2,
        capacity=7,
        draft_lens=[0, 0, 1],
        width=2,
    )
    yield make_case(
        "example",
        expected=[
            [11, 12, 13, 32, 33, 0, 0],
            [1, 2, 3, 2, 3, 0, 0],
            [15, 4, 5, 8, 9, -1, -1],
            [1, 2, 3, 14, 15, -1, -1],
            [0, 0, 0, 2, 2, -1, -1],
            [0, 3, 3, 5],
            [4, 0, 4],
            [-1, -1, -1, -1, 3, 4],
            [-1, -1, -1, -1, 2, 2],
            [0, 0, 0, 0, 3, 4],
        ],
    )
    yield make_case(
        "scalar quota without drafts",
        quotas=2**63 - 1,
        draft_lens=None,
        width=1,
        capacity=5,
        expected=[
            [11, 12, 13, 14, 32],
            [1, 2, 3, 4, 2],
            [15, 4, 5, 10, 8],
            [1, 2, 3, 4, 14],
            [0, 0, 0, 0, 2],
            [0, 4, 4, 5],
            [5, 0, 3],
            [3, -1, 4],
            [0, -1, 2],
            [5, 0, 3],
        ],
    )
    for draft, vocab_size, packed_id in (
        (-1, None, 0),
        (-(2**63), None, 0),
        (2**32 + 1, None, 0),
        (1000, None, 1000),
        (9, 9, 0),
        (8, 9, 8),
    ):
        # The prompt's placeholders are packed unchanged.
        prompt = [-200] * 20 + [1000]
        yield make_case(
            f"draft {draft} with vocab_size {vocab_size}",
            token_ids=[[*prompt, 3, draft]],
            computed_lens=[0],
            total_lens=[21],
            quotas=23,
            block_table=[[0]],
            block_size=32,
            capacity=23,
            draft_lens=[2],
            width=3,
            **({"vocab_size": vocab_size} if vocab_size else {}),
            expected=[
                [*prompt, 3, packed_id],
                *[list(range(23))] * 3,
                [0] * 23,
                [0, 23],
                [23],
                [20, 21, 22],
                [0, 0, 0],
                [21, 22, 23],
            ],
        )
    yield make_case("zero quota and a truncated draft", quotas=[0, 0, 1])
    yield make_case("one-element quotas tensor", quotas=[2])
    yield make_case("freed leading blocks", block_table=[[7, 2], [-1, -1], [-1, 4]])
    yield make_case("maximum block id", block_table=[[7, 2**62 - 1], [0, 0], [0, 2**31 - 1]])
    yield make_case(
        "idle slot with total_lens at the row length",
        computed_lens=[1, 6, 2],
        total_lens=[5, 6, 3],
        draft_lens=[0, 1, 1],
    )
    yield make_case("zero capacity", quotas=0, capacity=0)
    empty_lengths = make_seeded_ints(0, 1, 0)
    yield make_case(
        "no slots", **_make_slots(empty_lengths, empty_lengths, 4, 2), quotas=1, draft_lens=None
    )
    yield make_case(
        "empty rows", **_make_slots(make_seeded_ints(0, 1, 3), make_seeded_ints(0, 1, 3), 0, 2)
    )
    # Slot counts on both sides of each CUDA tile size.
    for slot_count in (256, 257, 2100):
        total_lens = make_seeded_ints(1, 30, slot_count)
        large_batch = _make_slots(
            np.maximum(total_lens - make_seeded_ints(0, 14, slot_count), 0), total_lens, 32, 3
        )
        large_batch |= {
            "quotas": make_seeded_ints(0, 12, slot_count),
            "draft_lens": make_seeded_ints(0, 3, slot_count),
            "width": 3,
        }
        yield make_case(f"{slot_count} slots", **large_batch, capacity=slot_count * 9)

    # The example's three slots, which have five tokens, repeated.
    yield make_case(
        "token count of 2100 slots exceeds capacity",
        **_make_slots(np.tile([1, 2, 2], 700), np.tile([5, 2, 3], 700), 8, 3),
        quotas=np.tile([3, 2, 2], 700),
        draft_lens=np.tile([0, 0, 1], 700),
        capacity=2604,
        fault=format_fault(1562, "kCapacity", 2605),
    )
    for block_size, max_length in ((16, 9000), (1, 50_000)):
        prefill_state = _make_slots(
            np.array([5, 7, 0]), np.array([max_length - 1, 8, max_length]), max_length, block_size
        )
        prefill_state |= {"quotas": max_length, "capacity": 3 * max_length, "draft_lens": [1, 1, 0]}
        yield make_case(f"long prefills in blocks of {block_size}", **prefill_state)
        sparse_table = prefill_state["block_table"].copy()
        sparse_table[2, [300, 550]] = -1
        fault = format_fault(2, "kBlock", 300)
        yield make_case(
            f"missing entry in blocks of {block_size}",
            **{**prefill_state, "block_table": sparse_table},
            fault=fault,
        )
    fault = format_fault(0, "kBlock", 99)
    yield make_case(
        "block_table truncated to 99 columns",
        **{**prefill_state, "block_table": sparse_table[:, :99]},
        fault=fault,
    )

    for name, arguments, fault in (
        (
            "total_lens exceeds the row length",
            {"total_lens": [7, 2, 3]},
            format_fault(0, "kTotalLength", 7),
        ),
        (
            "total_lens exceeds int32",
            {"total_lens": [5, 2, 2**32 + 3]},
            format_fault(2, "kTotalLength", 2**32 + 3),
        ),
        (
            "computed_lens exceeds total_lens",
            {"computed_lens": [1, 3, 2]},
            format_fault(1, "kComputedLength", 3),
        ),
        (
            "negative computed length",
            {"computed_lens": [-1, 2, 2]},
            format_fault(0, "kComputedLength", -1),
        ),
        ("negative quota", {"quotas": [3, 2, -1]}, format_fault(2, "kQuota", -1)),
        ("draft_lens equals width", {"draft_lens": [0, 0, 2]}, format_fault(2, "kDraftLength", 2)),
        ("negative draft_lens", {"draft_lens": [-1, 0, 1]}, format_fault(0, "kDraftLength", -1)),
        (
            "draft exceeds the row length",
            {"total_lens": [5, 2, 6]},
            format_fault(2, "kDraftLength", 1),
        ),
        (
            "unallocated block",
            {"block_table": [[7, -1], [0, 0], [0, 4]]},
            format_fault(0, "kBlock", 1),
        ),
        (
            "block id overflows the slot index",
            {"block_table": [[7, 2], [0, 0], [0, 2**62]]},
            format_fault(2, "kBlock", 1),
        ),
        (
            "too few block_table columns",
            {"block_table": [[7], [1], [0]]},
            format_fault(0, "kBlock", 1),
        ),
        (
            "block_table with no columns",
            {"block_table": make_seeded_ints(0, 1, 3, 0)},
            format_fault(0, "kBlock", 0),
        ),
    ):
        yield make_case(name, **arguments, fault=fault)
    for capacity, row, requested_count in ((4, 2, 5), (2, 0, 3)):
        fault = format_fault(row, "kCapacity", requested_count)
        yield make_case(f"capacity {capacity}", capacity=capacity, fault=fault)

    yield make_case(
        "one-dimensional token_ids", token_ids=[1, 2, 3], argument_error=(ValueError, "[R, L]")
    )
    yield make_case(
        "float blocks",
        block_table=make_nonzero_array(3, 3),
        argument_error=(TypeError, "int32 or int64"),
    )
    yield make_case(
        "too few block_table rows", block_table=[[1, 2, 3]], argument_error=(ValueError, "3 rows")
    )
    yield make_case(
        "negative scalar quotas", quotas=-1, argument_error=(ValueError, "quotas must be")
    )
    yield make_case("too few quotas rows", quotas=[1, 2], argument_error=(ValueError, "3 rows"))
    yield make_case(
        "zero block_size", block_size=0, argument_error=(ValueError, "block_size must be between")
    )
    yield make_case(
        "zero vocab_size", vocab_size=0, argument_error=(ValueError, "vocab_size must be")
    )
    yield make_case("zero width", width=0, argument_error=(ValueError, "width must be between"))


def _generate_pack_step_arguments(random: Random) -> Arguments:
    width, block_size = random.randint(1, 4), random.choice((1, 2, 3, 16))
    state = generate_step_state(random, width - 1)
    slot_count, max_length = state["token_ids"].shape
    return {
        **_make_slots(state["computed_lens"], state["total_lens"], max_length, block_size),
        "quotas": random.choice((generate_ints(random, 0, 9, slot_count), random.randint(0, 9))),
        "capacity": slot_count * random.choice((1, 9, 9)),
        "draft_lens": random.choice((None, generate_ints(random, 0, width - 1, slot_count))),
        "width": width,
        "vocab_size": random.choice((1000, 2**31 - 1)),
    }


SUITES = (
    Suite(
        "pack_step",
        _generate_pack_step_cases,
        _generate_pack_step_arguments,
        per_row=("computed_lens", "total_lens", "quotas", "draft_lens"),
        from_host=("block_table",),
    ),
)
