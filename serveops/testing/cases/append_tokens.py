"""Cases of `append_tokens_`. `expected` is its results, then the arguments that it writes."""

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
from serveops.testing.random_inputs import generate_ints, generate_size, generate_step_state


def _generate_append_tokens_cases() -> Iterator[Case]:
    # Two drafts of which one is accepted, the middle of a prefill, and a slot that packed nothing.
    token_rows = [[1, 2, 7, 8, 0, 0], [3, 4, 5, 6, 0, 0], [9, 0, 0, 0, 0, 0]]
    make_case = make_case_factory(
        "append_tokens_",
        token_ids=token_rows,
        computed_lens=[1, 0, 0],
        total_lens=[2, 4, 1],
        sampled=[7, 5, 4, -1, -1, -1, -1, -1, -1],
        kv_lens=[4, 2, 0],
        max_lens=[6, 6, 6],
        stop_ids=[40, -1],
    )

    def make_first_slot_case(
        name: str,
        samples: list[int],
        appended_count: int,
        finish: int,
        computed_length: int,
        **arguments: object,
    ) -> Case:
        empty_results = [-1, -1, -1]
        row = [1, 2, *samples[:appended_count], *token_rows[0][2 + appended_count :]]
        results = [
            [
                samples[:appended_count] + empty_results[appended_count:],
                empty_results,
                empty_results,
            ],
            [finish, 0, 0],
        ]
        state = [[row, *token_rows[1:]], [computed_length, 2, 0], [2 + appended_count, 4, 1]]
        return make_case(
            name, sampled=samples + empty_results * 2, expected=results + state, **arguments
        )

    yield make_first_slot_case("example", [7, 5, 4], 2, 0, 3)
    yield make_first_slot_case("every draft accepted", [7, 8, 4], 3, 0, 4)
    yield make_first_slot_case("first draft rejected", [6, 8, 40], 1, 0, 2)
    yield make_first_slot_case("no drafts", [7, 8, 4], 1, 0, 2, kv_lens=[2, 2, 0], stop_ids=None)
    yield make_first_slot_case(
        "stop id in the drafts", [7, 8, 4], 2, 1, 4, stop_ids=[[3, 8], [7, 7], [7, 7]]
    )
    for name, stop_ids in (
        ("an int", 8),
        ("a NumPy scalar", np.int32(8)),
        ("rank 0", np.array(8)),
        ("a set", {8, 40}),
        ("a tuple with None", (None, 8)),
        ("ragged rows", ([3, 8], None, 7)),
    ):
        yield make_first_slot_case(f"stop_ids as {name}", [7, 8, 4], 2, 1, 4, stop_ids=stop_ids)
    yield make_first_slot_case("stop_ids of only None", [7, 8, 4], 3, 0, 4, stop_ids=(None,))
    yield make_first_slot_case(
        "stop id at index 70", [7, 8, 4], 1, 1, 3, stop_ids=[*range(100, 170), 7]
    )
    yield make_first_slot_case("max_len reached", [7, 8, 4], 2, 2, 4, max_lens=[4, 3, 0])
    yield make_first_slot_case("stop id at max_len", [7, 40, 4], 2, 1, 4, max_lens=[4, 6, 6])
    yield make_first_slot_case(
        "max_len reached before the step", [-1, 8, 4], 0, 2, 2, max_lens=[-(2**63), 6, 6]
    )
    yield make_first_slot_case("sample of -1", [7, -1, 4], 1, 3, 3)
    yield make_first_slot_case("unused invalid sample", [6, -9, 4], 1, 0, 2, stop_ids=[])
    yield make_case(
        "total_lens at the row length",
        total_lens=[5, 6, 1],
        kv_lens=[6, 6, 0],
        sampled=make_seeded_ints(0, 2, 3, 2),
        max_lens=[99] * 3,
    )
    yield make_case("sampled as a column", sampled=make_seeded_ints(6, 9, 9, 1))
    yield make_case("unused invalid lengths", total_lens=[2, 4, 99])
    yield make_case("no samples", sampled=make_seeded_ints(0, 1, 3, 0), kv_lens=[1, 2, 0])
    empty_lengths: Arguments = {
        name: [] for name in ("computed_lens", "total_lens", "kv_lens", "max_lens")
    }
    yield make_case(
        "no slots",
        token_ids=make_seeded_ints(0, 1, 0, 4),
        sampled=make_seeded_ints(0, 1, 0, 3),
        **empty_lengths,
    )
    for slot_count, sample_count in ((700, 3), (9, 100)):
        total_lens = make_seeded_ints(1, 9, slot_count)
        history = make_seeded_ints(0, 300, slot_count, sample_count + 9)
        drafts = np.take_along_axis(history, total_lens[:, None] + np.arange(sample_count), axis=1)
        yield make_case(
            f"{slot_count} slots of {sample_count} samples",
            token_ids=history,
            computed_lens=total_lens - 1,
            total_lens=total_lens,
            sampled=drafts + (make_seeded_ints(0, 2 * sample_count, slot_count, sample_count) == 0),
            kv_lens=total_lens + make_seeded_ints(sample_count // 2, sample_count, slot_count),
            max_lens=total_lens + make_seeded_ints(1, 4 * sample_count, slot_count),
            stop_ids=make_seeded_ints(-1, 300, slot_count, 2),
        )

    int32_rows = np.array(token_rows, np.int32)
    for name, arguments, fault in (
        (
            "total_lens exceeds the row length",
            {"total_lens": [2, 7, 1]},
            format_fault(1, "kTotalLength", 7),
        ),
        (
            "computed_lens exceeds total_lens",
            {"computed_lens": [1, 5, 0]},
            format_fault(1, "kComputedLength", 5),
        ),
        ("kv_lens exceeds the row length", {"kv_lens": [4, 7, 0]}, format_fault(1, "kKvLength", 7)),
        (
            "kv_lens below computed_lens",
            {"computed_lens": [1, 3, 0]},
            format_fault(1, "kKvLength", 2),
        ),
        (
            "nonzero kv_lens of an idle slot",
            {"computed_lens": [1, 0, 1], "kv_lens": [4, 2, 1]},
            format_fault(2, "kKvLength", 1),
        ),
        (
            "too few sampled columns",
            {"kv_lens": [4, 2, 4]},
            format_fault(2, "kSampleCount", 4),
        ),
        (
            "negative sample",
            {"sampled": [7, -2, 4] * 3},
            format_fault(0, "kToken", -2),
        ),
        (
            "sample exceeds int32",
            {"token_ids": int32_rows, "sampled": [2**31] * 9},
            format_fault(0, "kToken", 2**31),
        ),
    ):
        yield make_case(name, **arguments, fault=fault)

    yield make_case(
        "sampled size not divisible by the slot count",
        sampled=[1, 2, 3, 4],
        argument_error=(ValueError, "with R = 3"),
    )
    yield make_case(
        "float samples", sampled=make_nonzero_array(9), argument_error=(TypeError, "int32 or int64")
    )
    yield make_case(
        "too few stop_ids rows", stop_ids=[[1], [2]], argument_error=(ValueError, "3 rows")
    )
    yield make_case("too few max_lens rows", max_lens=[6], argument_error=(ValueError, "3 rows"))
    yield from _generate_stop_sequence_cases()


def _generate_stop_sequence_cases() -> Iterator[Case]:
    # Slot 0 has the prompt [1, 2], the output [3] and the drafts [4, 5]. Slot 1 has no output yet.
    token_rows = [[1, 2, 3, 4, 5, 0, 0], [1, 2, 3, 0, 0, 0, 0]]
    make_case = make_case_factory(
        "append_tokens_",
        token_ids=token_rows,
        computed_lens=[2, 2],
        total_lens=[3, 3],
        sampled=[[4, 5, 6], [4, -1, -1]],
        kv_lens=[5, 3],
        max_lens=[7, 7],
        prompt_lens=[2, 3],
    )

    def make_stop_case(
        name: str,
        sequences: object,
        stop_after: int | None,
        second_finish: int = 0,
        **arguments: object,
    ) -> Case:
        """Returns a case with the stop `sequences`.

        Slot 0 stops after `stop_after` samples. `second_finish` is slot 1's `Finish`.
        """
        appended_count, finish = stop_after or 3, int(stop_after is not None)
        expected = [
            [[4, 5, 6][:appended_count] + [-1] * (3 - appended_count), [4, -1, -1]],
            [finish, second_finish],
            [[1, 2, 3, 4, 5, 6 if appended_count == 3 else 0, 0], [1, 2, 3, 4, 0, 0, 0]],
            [2 + appended_count + finish, 3 + second_finish],
            [3 + appended_count, 4],
        ]
        return make_case(
            f"stop sequence {name}", stop_sequences=sequences, expected=expected, **arguments
        )

    yield make_stop_case("across steps but not into the prompt", [[3, 4]], 1)
    yield make_stop_case("across drafts", [[9, 9, 9], [4, 5, -1]], 2)
    yield make_stop_case("equal to the output", [[3, 4, 5, 6]], 3)
    yield make_stop_case("that starts in the prompt", [[2, 3, 4]], None)
    yield make_stop_case("that ended before the step", [[3]], None)
    yield make_stop_case("that is incomplete", [[5, 6, 7]], None)
    yield make_stop_case("of one token", [[4, -1]], 1, 1)
    yield make_stop_case("of only padding", [[-1, -1]], None)
    yield make_stop_case("that ends first", [[5, 6], [4, 5]], 2)
    yield make_stop_case("for each slot", [[[5, 6]], [[4, -1]]], 3, 1)
    yield make_stop_case("at index 40", [[9, 5]] * 40 + [[4, 5]], 2)
    yield make_stop_case("at max_len", [[4, 5]], 2, max_lens=[5, 7])
    yield make_stop_case("after a stop id", [[5, 6]], 2, stop_ids=[5])
    yield make_stop_case("with equal low 32 bits", [[4 + 2**32, 5]], None)
    yield make_stop_case("in ragged lists", ([9], [3, 4, 5]), 2)
    yield make_stop_case("in ragged lists for each slot", (None, [[9, 9], [4]]), None, 1)
    yield make_stop_case("table of no rows", np.zeros((0, 2), np.int64), None)
    yield make_stop_case("table of no columns", np.zeros((2, 0), np.int64), None)
    yield make_stop_case("list that is empty", (), None, prompt_lens=None)
    yield make_case(
        "stop sequence in rejected drafts",
        stop_sequences=[[4, 5], [9, 5]],
        sampled=[[9, 5, 6], [4, -1, -1]],
        expected=[
            [[9, -1, -1], [4, -1, -1]],
            [0, 0],
            [[1, 2, 3, 9, 5, 0, 0], [1, 2, 3, 4, 0, 0, 0]],
            [3, 3],
            [4, 4],
        ],
    )
    for slot_count, sample_count in ((300, 3), (20, 100)):
        total_lens = make_seeded_ints(1, 9, slot_count)
        history = make_seeded_ints(0, 4, slot_count, sample_count + 9)
        yield make_case(
            f"stop sequences for {slot_count} slots of {sample_count} samples",
            token_ids=history,
            computed_lens=total_lens - 1,
            total_lens=total_lens,
            sampled=np.take_along_axis(
                history, total_lens[:, None] + np.arange(sample_count), axis=1
            ),
            kv_lens=total_lens + sample_count - 1,
            max_lens=total_lens + sample_count + 1,
            prompt_lens=total_lens // 2,
            stop_sequences=make_seeded_ints(0, 4, slot_count, 5, 4),
        )

    for prompt_length in (-1, 4):
        fault = format_fault(1, "kPromptLength", prompt_length)
        yield make_case(
            f"prompt_len {prompt_length}",
            stop_sequences=[[9]],
            prompt_lens=[2, prompt_length],
            fault=fault,
        )
    for name, arguments, message in (
        ("no prompt_lens", {"prompt_lens": None}, "stop_sequences requires prompt_lens"),
        ("too few prompt_lens rows", {"prompt_lens": [2]}, "prompt_lens must have 2 rows"),
        ("one-dimensional stop_sequences", {"stop_sequences": [4, 5]}, "[S, N] or [R, S, N]"),
        (
            "too few stop_sequences rows",
            {"stop_sequences": [[[4]]]},
            "stop_sequences must have 2 rows",
        ),
    ):
        yield make_case(
            name, **{"stop_sequences": [[9]], **arguments}, argument_error=(ValueError, message)
        )


def _generate_append_tokens_arguments(random: Random) -> Arguments:
    width = random.randint(1, 4)
    state = generate_step_state(random, width - 1)
    computed_lens, total_lens = state["computed_lens"], state["total_lens"]
    slot_count = len(total_lens)
    kv_lens = np.minimum(
        total_lens + width - 1, computed_lens + generate_ints(random, 0, 5, slot_count)
    )
    shape = random.choice(((slot_count, width), (slot_count * width,)))
    stop_batch_shape = random.choice(((), (slot_count,)))
    sequence_shape = (
        *random.choice(((), (slot_count,))),
        generate_size(random, 3),
        random.randint(0, 4),
    )
    return {
        **state,
        "sampled": generate_ints(random, random.choice((-1, 0)), 2, *shape),
        "kv_lens": np.where(computed_lens < total_lens, kv_lens, 0),
        "max_lens": total_lens + generate_ints(random, 0, 6, slot_count),
        "stop_ids": random.choice(
            (None, generate_ints(random, -1, 9, *stop_batch_shape, generate_size(random, 3)))
        ),
        "stop_sequences": random.choice((None, generate_ints(random, -1, 2, *sequence_shape))),
        "prompt_lens": np.maximum(total_lens - generate_ints(random, 0, 4, slot_count), 0),
    }


SUITES = (
    Suite(
        "append_tokens_",
        _generate_append_tokens_cases,
        _generate_append_tokens_arguments,
        per_row=("computed_lens", "total_lens", "kv_lens", "max_lens", "prompt_lens"),
        from_host=("sampled", "stop_ids", "stop_sequences"),
    ),
)
