"""Cases of `ngram_draft_`. `expected` ends with the arguments that are written."""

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
from serveops.testing.random_inputs import generate_ints, generate_step_state


def _generate_ngram_draft_cases() -> Iterator[Case]:
    make_case = make_case_factory("ngram_draft_", k=3)

    def make_one_slot_case(
        name: str, history: list[int], drafts: list[int], **arguments: object
    ) -> Case:
        total_length = len(history)
        state = {
            "computed_lens": [total_length - 1],
            "total_lens": [total_length],
            "max_lens": [99],
        }
        expected = [[len(drafts)], [history + drafts + [0] * (4 - len(drafts))]]
        return make_case(
            name, token_ids=[history + [0] * 4], expected=expected, **state | arguments
        )

    example_history = [1, 2, 3, 4, 5, 6, 1, 2]
    yield make_one_slot_case("example", example_history, [3, 4, 5])
    yield make_one_slot_case("latest match", [1, 2, 3, 1, 2, 4, 9, 1, 2], [4, 9, 1])
    yield make_one_slot_case("longest match", [7, 1, 2, 3, 1, 2, 4, 7, 1, 2], [3, 1, 2])
    yield make_one_slot_case(
        "match limited by max_n", [7, 1, 2, 3, 1, 2, 4, 7, 1, 2], [4, 7, 1], max_n=2
    )
    yield make_one_slot_case("match shorter than min_n", [1, 2, 3, 2], [])
    yield make_one_slot_case("min_n of 1", [1, 2, 3, 2], [3, 2, 3], min_n=1)
    yield make_one_slot_case("period 1", [7] * 12, [7, 7, 7])
    yield make_one_slot_case("period 2", [1, 2] * 6, [1, 2, 1])
    yield make_one_slot_case("stops before a negative placeholder", [1, 2, 3, -200, 1, 2], [3])
    yield make_one_slot_case("padding after the match", [1, 2, -1, 1, 2], [])
    yield make_one_slot_case("ids with equal low 32 bits", [1, 2 + 2**32, 3, 1, 2], [])
    yield make_one_slot_case("drafts limited by max_len", example_history, [3], max_lens=[10])
    yield make_one_slot_case("total_len exceeds max_len", example_history, [], max_lens=[-(2**63)])
    yield make_one_slot_case("k exceeds the free columns", example_history, [3, 4, 5], k=9)
    yield make_one_slot_case("k of 0", example_history, [], k=0)
    yield make_one_slot_case("slot in prefill", example_history, [], computed_lens=[6])
    yield make_one_slot_case("idle slot", example_history, [], computed_lens=[8])
    yield make_one_slot_case("history of one token", [4], [], min_n=1)

    def make_decoding_state(token_ids: np.ndarray, slot_lengths: np.ndarray) -> Arguments:
        lengths = {
            "computed_lens": slot_lengths - 1,
            "total_lens": slot_lengths,
            "max_lens": slot_lengths * 2,
        }
        return {"token_ids": token_ids, **lengths}

    yield make_case(
        "600 slots",
        **make_decoding_state(make_seeded_ints(0, 4, 600, 40), make_seeded_ints(1, 41, 600)),
    )
    yield make_case(
        "no slots", **make_decoding_state(make_seeded_ints(0, 4, 0, 40), make_seeded_ints(1, 41, 0))
    )
    total_lens = np.array([8192, 8193, 8194, 19_000, 17_000, 600])
    for vocab_size in (3, 25, 400):
        yield make_case(
            f"long histories with vocab_size {vocab_size}",
            **make_decoding_state(make_seeded_ints(0, vocab_size, 6, 20_000), total_lens),
            k=700,
        )
    distant_match = np.tile(np.arange(20_000), (6, 1))
    distant_match[np.arange(6), total_lens - 2], distant_match[np.arange(6), total_lens - 1] = 0, 1
    yield make_case("match at index 0", **make_decoding_state(distant_match, total_lens))
    yield make_case(
        "20000 equal tokens",
        **make_decoding_state(make_seeded_ints(0, 1, 6, 20_000), total_lens),
        max_n=64,
    )

    two_slot_state = make_decoding_state(
        np.array([example_history + [0] * 4] * 2), np.array([8, 8])
    )
    for name, value in (("total_lens", 13), ("computed_lens", -1), ("total_lens", 2**32 + 8)):
        code = "kTotalLength" if name == "total_lens" else "kComputedLength"
        invalid_state = {**two_slot_state, name: [two_slot_state[name][0], value]}
        yield make_case(f"{name} {value}", **invalid_state, fault=format_fault(1, code, value))
    yield make_case(
        "negative k", **two_slot_state, k=-1, argument_error=(ValueError, "k must be between")
    )
    yield make_case(
        "zero min_n",
        **two_slot_state,
        min_n=0,
        argument_error=(ValueError, "min_n must be between"),
    )
    yield make_case(
        "min_n above max_n",
        **two_slot_state,
        min_n=5,
        argument_error=(ValueError, "between min_n (5) and"),
    )


def _generate_ngram_draft_arguments(random: Random) -> Arguments:
    state, min_n = generate_step_state(random, random.randint(0, 4)), random.randint(1, 3)
    state["token_ids"] -= random.choice((0, 0, 1))
    return {
        **state,
        "max_lens": state["total_lens"] + generate_ints(random, 0, 9, len(state["total_lens"])),
        "k": random.randint(0, 5),
        "min_n": min_n,
        "max_n": min_n + random.randint(0, 4),
    }


SUITES = (
    Suite(
        "ngram_draft_",
        _generate_ngram_draft_cases,
        _generate_ngram_draft_arguments,
        per_row=("computed_lens", "total_lens", "max_lens"),
    ),
)
