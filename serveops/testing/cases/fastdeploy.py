from collections.abc import Iterator
from itertools import chain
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
from serveops.testing.cases.padding import generate_padding_offset_v2_arguments
from serveops.testing.random_inputs import DTYPES, generate_ints, generate_size

_IDS = [[5, 6, 1, 1], [4, 1, 1, 1], [7, 8, 9, 1]]
_DRAFTS: Arguments = {
    "draft_tokens": [[50, 51], [60, 61], [70, 71]],
    "seq_lens_encoder": [0, -1, 3],
}


def _generate_get_padding_offset_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "get_padding_offset",
        input_ids=_IDS,
        seq_len=[2, 1, 3],
        draft_tokens=None,
        seq_lens_encoder=None,
        cpu_token_num=7,
    )
    batch_ids, bounds = [0, 0, 1, 2, 2, 2, -1], [0, 2, 3, 6]
    yield make_case("example", expected=[[5, 6, 4, 7, 8, 9, 2], batch_ids, bounds, bounds])
    yield make_case(
        "drafts", **_DRAFTS, expected=[[50, 51, 60, 7, 8, 9, 2], batch_ids, bounds, bounds]
    )
    cached_results = [[5, 6, 4, 7, 8, 9, 2], batch_ids, bounds, [0, 12, 13, 16]]
    yield make_case(
        "cached prefix",
        seq_lens_encoder=[2, 0, 3],
        seq_lens_decoder=[10, 20, 0],
        expected=cached_results,
    )
    yield make_case(
        "buffers longer than the batch", seq_len=[2, 1], **_DRAFTS, seq_lens_decoder=[1, 2, 3]
    )
    yield make_case(
        "3000 rows",
        input_ids=make_nonzero_array(3000, 6, dtype="int64"),
        seq_len=make_seeded_ints(0, 4, 3000),
        draft_tokens=make_nonzero_array(3000, 3, dtype="int64"),
        seq_lens_encoder=make_seeded_ints(-1, 2, 3000),
        seq_lens_decoder=make_seeded_ints(0, 99, 3000),
        cpu_token_num=9000,
    )
    yield make_case("empty batch", seq_len=[], cpu_token_num=1)

    fault = format_fault(0, "kLength", 3)
    yield make_case(
        "seq_len exceeds the draft_tokens width", seq_len=[3, 1, 3], **_DRAFTS, fault=fault
    )
    fault = format_fault(2, "kCapacity", 6)
    yield make_case("token count exceeds cpu_token_num", cpu_token_num=4, fault=fault)
    yield make_case(
        "draft_tokens without seq_lens_encoder",
        draft_tokens=_IDS,
        argument_error=(ValueError, "seq_lens_encoder"),
    )
    yield make_case(
        "too few input_ids rows", seq_len=[1] * 4, argument_error=(ValueError, "at least 4 rows")
    )


def _generate_get_padding_offset_v2_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "get_padding_offset_v2",
        input_ids=_IDS,
        cum_offsets=[2, 5, 6],
        token_num=6,
        seq_len=[2, 1, 3],
    )
    example_results = [
        [5, 6, 4, 7, 8, 9],
        [0, 2, 5],
        [0, 0, 2, 5, 5, 5],
        [0, 2, 3, 6],
        [0, 2, 3, 6],
    ]
    yield make_case("example", expected=example_results)
    yield make_case("tensor token_num", token_num=[6], expected=example_results)
    yield make_case(
        "unset drafts", draft_tokens=None, seq_lens_encoder=(2, 0, 3), expected=example_results
    )
    yield make_case("token_num exceeds the token count", token_num=9)
    yield make_case("empty batch", cum_offsets=[], seq_len=[], token_num=0)
    fault = format_fault(2, "kRunningSum", 7)
    yield make_case("invalid cum_offsets", cum_offsets=[2, 5, 7], fault=fault)
    draft_results = [[50, 51, 60, 7, 8, 9], *example_results[1:]]
    yield make_case("drafts", **_DRAFTS, expected=draft_results)
    yield make_case(
        "drafts with tensor token_num", **_DRAFTS, token_num=[6], expected=draft_results
    )
    fault = format_fault(0, "kLength", 3)
    yield make_case(
        "seq_len exceeds the draft_tokens width",
        **_DRAFTS,
        seq_len=[3, 0, 3],
        cum_offsets=[1, 5, 6],
        fault=fault,
    )
    yield make_case(
        "draft_tokens without seq_lens_encoder",
        draft_tokens=_IDS,
        argument_error=(ValueError, "seq_lens_encoder"),
    )
    yield make_case(
        "too few cum_offsets rows", cum_offsets=[2], argument_error=(ValueError, "cum_offsets")
    )


def _generate_rebuild_padding_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "rebuild_padding",
        tmp_out=[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0]],
        cu_seqlens_q=[0, 3, 3, 4],
        seq_len_this_time=[3, 0, 1],
        seq_lens_decoder=[0, 9, 9],
        seq_lens_encoder=[3, 0, 0],
    )
    yield make_case("example", expected=[[[5, 6], [0, 0], [7, 8]]])
    yield make_case("idle slot", seq_lens_decoder=[0, 0, 0], expected=[[[5, 6], [0, 0], [0, 0]]])
    yield make_case("buffers longer than the batch", cu_seqlens_q=[0, 3], expected=[[[5, 6]]])
    lengths = make_seeded_ints(0, 5, 300)
    yield make_case(
        "300 rows",
        tmp_out=make_nonzero_array(int(lengths.sum()), 72, dtype="float16"),
        cu_seqlens_q=make_cu_seqlens(lengths),
        seq_len_this_time=lengths,
        seq_lens_decoder=make_seeded_ints(0, 2, 300),
        seq_lens_encoder=np.where(lengths > 1, lengths, 0),
    )
    yield make_case("empty batch", cu_seqlens_q=[0])
    yield make_case(
        "token row out of range", seq_lens_encoder=[3, 0, 2], fault=format_fault(2, "kTokenRow", 4)
    )
    yield make_case(
        "too few seq_lens_decoder rows",
        seq_lens_decoder=[0],
        argument_error=(ValueError, "at least 3 rows"),
    )
    ignored_arguments: Arguments = {"first_token_out": (0,), "enable_logprob": True}
    yield make_case("ignored arguments", **ignored_arguments, expected=[[[5, 6], [0, 0], [7, 8]]])
    yield make_case(
        "signature with max_input_length",
        cu_seqlens_q_output=8192,
        argument_error=(TypeError, "older FastDeploy"),
    )


def _generate_rebuild_padding_draft_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "rebuild_padding",
        tmp_out=[[1.0], [2.0], [3.0], [4.0], [5.0]],
        cu_seqlens_q=[0, 3, 3, 5],
        seq_len_this_time=[3, 0, 2],
        seq_lens_decoder=[0, 9, 9],
        seq_lens_encoder=[3, 0, 0],
        batch_id_per_token_output=[0, 2, 2, -1],
        cu_seqlens_q_output=[0, 1, 1, 3, 0],
    )
    yield make_case("drafts", expected=[[[3], [4], [5], [0]]])
    yield make_case(
        "drafts of an idle slot", seq_lens_decoder=[0, 0, 0], expected=[[[3], [0], [0], [0]]]
    )
    yield make_case("no rows of logits", batch_id_per_token_output=[])
    yield make_case("drafts with empty batch", cu_seqlens_q=[0], batch_id_per_token_output=[-1, -2])
    fault = format_fault(1, "kSourceRow", 3)
    yield make_case("batch id out of range", batch_id_per_token_output=[0, 3], fault=fault)
    fault = format_fault(3, "kTokenRow", 5)
    yield make_case(
        "draft token row out of range", batch_id_per_token_output=[0, 2, 2, 2], fault=fault
    )
    yield make_case(
        "batch ids without cu_seqlens_q_output",
        cu_seqlens_q_output=None,
        argument_error=(ValueError, "cu_seqlens_q_output"),
    )


def _generate_speculate_pre_process_cases() -> Iterator[Case]:
    make_case = make_case_factory(
        "speculate_pre_process", cpu_token_num=7, input_ids=_IDS, seq_len=[2, 1, 3], **_DRAFTS
    )
    packed_results = [[50, 51, 60, 7, 8, 9, 2], [0, 0, 1, 2, 2, 2, -1], [0, 2, 3, 6], [0, 2, 3, 6]]
    example_results = [*packed_results, [0, 2, 3, 4], [0, 0, 1, 2, -1, -1], [4]]
    yield make_case("example", expected=example_results)
    yield make_case("cached tokens", seq_lens_decoder=(4, 5, 6), expected=example_results)
    yield make_case("zero seq_len and negative seq_lens_encoder", seq_len=[0, 2, 0])
    yield make_case("buffers longer than the batch", seq_len=[2])
    yield make_case("no tokens", seq_len=[0, 0, 0], cpu_token_num=0)
    yield make_case("empty batch", seq_len=[])
    yield make_case(
        "3000 rows",
        input_ids=make_nonzero_array(3000, 6, dtype="int64"),
        seq_len=make_seeded_ints(0, 4, 3000),
        draft_tokens=make_nonzero_array(3000, 3, dtype="int64"),
        seq_lens_encoder=make_seeded_ints(-1, 2, 3000),
        cpu_token_num=6000,
    )
    fault = format_fault(0, "kLength", 3)
    yield make_case("seq_len exceeds the draft_tokens width", seq_len=[3, 1, 3], fault=fault)
    fault = format_fault(2, "kCapacity", 6)
    yield make_case("token count exceeds cpu_token_num", cpu_token_num=4, fault=fault)
    yield make_case(
        "no drafts", draft_tokens=[[], [], []], argument_error=(ValueError, "at least one column")
    )


def _generate_get_padding_offset_arguments(random: Random) -> Arguments:
    base_arguments = generate_padding_offset_v2_arguments(random)
    row_count, width = base_arguments["input_ids"].shape
    return {
        "input_ids": base_arguments["input_ids"],
        "seq_len": base_arguments["seq_len"],
        "seq_lens_encoder": generate_ints(random, -1, 2, row_count),
        "seq_lens_decoder": random.choice((None, generate_ints(random, -1, 9, row_count))),
        "draft_tokens": random.choice(
            (None, make_nonzero_array(row_count, width + 1, dtype="int64"))
        ),
        "cpu_token_num": base_arguments["token_num"],
    }


def _generate_draft_arguments(random: Random, input_ids: np.ndarray) -> Arguments:
    row_count, width = input_ids.shape
    return {
        "draft_tokens": make_nonzero_array(row_count, width + 1, dtype="int64"),
        "seq_lens_encoder": generate_ints(random, -1, 2, row_count),
    }


def _generate_v2_arguments_with_drafts(random: Random) -> Arguments:
    base_arguments = generate_padding_offset_v2_arguments(random)
    return base_arguments | random.choice(
        ({}, _generate_draft_arguments(random, base_arguments["input_ids"]))
    )


def _generate_speculate_pre_process_arguments(random: Random) -> Arguments:
    base_arguments = generate_padding_offset_v2_arguments(random)
    return {
        "cpu_token_num": base_arguments["token_num"],
        "input_ids": base_arguments["input_ids"],
        "seq_len": base_arguments["seq_len"],
        **_generate_draft_arguments(random, base_arguments["input_ids"]),
    }


def _generate_rebuild_padding_arguments(random: Random) -> Arguments:
    lengths = generate_ints(random, 0, 4, generate_size(random))
    encoder_lengths = lengths * generate_ints(random, 0, 1, len(lengths))
    output_counts = np.where(encoder_lengths > 0, 1, lengths)
    output_arguments = {
        "batch_id_per_token_output": np.append(
            np.arange(len(output_counts)).repeat(output_counts), -1
        ),
        "cu_seqlens_q_output": make_cu_seqlens(output_counts),
    }
    return {
        "tmp_out": make_nonzero_array(
            int(lengths.sum()), generate_size(random), dtype=random.choice(DTYPES)
        ),
        "cu_seqlens_q": make_cu_seqlens(lengths),
        "seq_len_this_time": lengths,
        "seq_lens_decoder": generate_ints(random, 0, 1, len(lengths)),
        "seq_lens_encoder": encoder_lengths,
        **random.choice(({}, output_arguments)),
    }


SUITES = (
    Suite(
        "get_padding_offset",
        _generate_get_padding_offset_cases,
        _generate_get_padding_offset_arguments,
        per_row=("seq_len", "seq_lens_encoder", "seq_lens_decoder"),
    ),
    Suite(
        "get_padding_offset_v2",
        _generate_get_padding_offset_v2_cases,
        _generate_v2_arguments_with_drafts,
        per_row=("cum_offsets", "seq_len", "seq_lens_encoder"),
        from_host=("token_num",),
    ),
    Suite(
        "rebuild_padding",
        lambda: chain(_generate_rebuild_padding_cases(), _generate_rebuild_padding_draft_cases()),
        _generate_rebuild_padding_arguments,
        per_row=(
            *("cu_seqlens_q", "seq_len_this_time", "seq_lens_decoder", "seq_lens_encoder"),
            *("batch_id_per_token_output", "cu_seqlens_q_output"),
        ),
    ),
    Suite(
        "speculate_pre_process",
        _generate_speculate_pre_process_cases,
        _generate_speculate_pre_process_arguments,
        per_row=("seq_len", "seq_lens_encoder"),
    ),
)
