"""Bounds on the kernels' launches, copies and scalar accesses, from the simulator's counters."""

import copy

import numpy as np
import pytest
import torch

import serveops
from serveops import VocabShard
from serveops.reference import faults
from serveops.testing.case import (
    make_case_factory,
    make_cu_seqlens,
    make_nonzero_array,
    make_seeded_ints,
)
from serveops.testing.prompts import encode_prompt, format_image
from tests.ascend.edge_cases import list_kernel_cases
from tests.ascend.simulated.measurement import run_with_counters
from tests.ascend.simulator.controls import take_counters
from tests.support.processes import run_python

VECTOR_CORES = {0: 48, 1: 40, 2: 1}
FAULT_BYTES = 16
# These ops write a workspace or part of an argument, or skip padding rows.
PARTIAL_WRITERS = {
    *("sample", "top_logprobs", "sampling_mask", "adjust_logits"),
    *("apply_penalties_", "append_tokens_", "ngram_draft_"),
}


# A stale element could equal the expected value, since the allocator reuses memory. The model
# rejects two writes to one byte, so the expected total means that each byte was written.
@pytest.mark.parametrize(
    "case", [case for case in list_kernel_cases() if case.op not in PARTIAL_WRITERS], ids=str
)
def test_op_writes_every_result_byte_in_one_launch(case, npu):
    counters, results = run_with_counters(case, npu)
    # speculate_pre_process packs twice, and its last result is a view of another result.
    launch_count = 2 if case.op == "speculate_pre_process" else 1
    results = results[:-1] if launch_count == 2 else results
    assert counters.launch_count <= launch_count
    with faults.record_faults() as messages:
        case.function(**copy.deepcopy(case.arguments))
    fault_record_bytes = counters.bytes_written - sum(result.nbytes for result in results)
    max_bytes = FAULT_BYTES * launch_count * counters.max_block_count
    assert fault_record_bytes in (
        range(FAULT_BYTES, max_bytes + 1, FAULT_BYTES) if messages else [0]
    )


def generate_large_cases():
    """Yields cases that are large enough for the planner to use all 40 or 48 cores."""
    shard, lengths = VocabShard(100, 200, 8, 300, 400), make_seeded_ints(1500, 4096, 64)
    grid = [1, 128, 128]
    prompt = encode_prompt(("T" * 4094 + format_image(grid)) * 15)
    vision_arguments = {"input_ids": prompt, "image_grid_thw": [grid] * 15}
    packed_arguments = {
        "values": make_nonzero_array(lengths.sum()),
        "cu_seqlens": make_cu_seqlens(lengths),
    }
    ids = make_seeded_ints(0, 500, 240 * 1024)
    for op, name, arguments in (
        ("get_masked_input_and_mask", "int64", {"input": ids, **shard._asdict()}),
        ("get_masked_input_and_mask", "int32", {"input": np.int32(ids), **shard._asdict()}),
        (
            "vocab_parallel_embedding",
            "",
            {"input_ids": ids[:256], "weight": make_nonzero_array(208, 4096), "shard": shard},
        ),
        (
            "batch_gather",
            "elements",
            {"x": make_nonzero_array(48, 9000), "indices": make_seeded_ints(-1, 9000, 48, 4096)},
        ),
        ("batch_gather", "one row", {"x": make_nonzero_array(1, 240 * 2048), "indices": [0]}),
        (
            "gather_last_token",
            "",
            {"values": make_nonzero_array(96, 4096), "cu_seqlens": np.arange(97)},
        ),
        ("remove_padding", "", {"x": make_seeded_ints(0, 9, 64, 4096), "seq_lens": lengths}),
        ("restore_padding", "", {**packed_arguments, "max_len": 4096}),
        ("mrope_positions", "", vision_arguments),
        ("get_position_ids", "", {"out": np.zeros((len(prompt), 3), np.int64), **vision_arguments}),
        ("populate_indices", "", {"batch_size": 240, "size": 9000, "like": [0]}),
        (
            "geometric_decay_logits",
            "",
            {
                "batch_size": 240,
                "vocab_size": 9000,
                "num_large": 5000,
                "large_value": 1.0,
                "like": [0],
            },
        ),
        ("shuffle_rows", "", {"values": make_nonzero_array(240, 2048), "seed": 1}),
    ):
        yield make_case_factory(op)(name, **arguments)


@pytest.mark.parametrize("case", list(generate_large_cases()), ids=str)
def test_large_call_uses_every_core_with_few_scalar_accesses(case, each_npu):
    counters, results = run_with_counters(case, each_npu)
    core_count = VECTOR_CORES[each_npu.device.index]
    assert counters.block_count == counters.writing_core_count == core_count
    elements_per_core = sum(result.numel() for result in results) / core_count
    # In a position op, each core also reads two words for every 64 tokens before its range.
    scanned_word_count = case.arguments["input_ids"].size / 32 if "position" in case.op else 0
    assert counters.max_core_scalar_accesses < elements_per_core / 25 + scanned_word_count
    assert counters.copy_count / core_count < elements_per_core / 100 + scanned_word_count / 64


def test_prefill_and_draft_search_make_few_scalar_accesses(npu):
    state = {"token_ids": make_seeded_ints(0, 50, 2, 32_768), "total_lens": [32_000] * 2}
    make_pack_case = make_case_factory(
        "pack_step", **state, computed_lens=[0, 0], quotas=32_000, capacity=64_000
    )
    counters, _ = run_with_counters(
        make_pack_case("", block_table=make_seeded_ints(0, 999, 2, 256), block_size=128), npu
    )
    assert counters.writing_core_count == 48
    assert counters.max_core_scalar_accesses < 64_000 / 100
    make_draft_case = make_case_factory(
        "ngram_draft_", **state, computed_lens=[31_999] * 2, max_lens=[32_768] * 2
    )
    assert (
        run_with_counters(make_draft_case("", k=3), npu)[0].max_core_scalar_accesses < 32_000 / 100
    )


@pytest.mark.parametrize("exponent", [1.0, 1.2])
@pytest.mark.parametrize(
    ("batch_size", "history_length"), [(1, 2048), (1, 32_768), (4, 8192), (64, 2048)]
)
def test_penalties_balance_scalar_accesses_for_zipf_history(
    batch_size, history_length, exponent, npu
):
    vocab_size = 152_064
    weights = np.arange(1, vocab_size + 1) ** -exponent
    history = np.random.default_rng(0).choice(
        vocab_size, (batch_size, history_length), p=weights / weights.sum()
    )
    case = make_case_factory("adjust_logits", repetition=1.2, frequency=0.1)(
        "",
        logits=np.ones((batch_size, vocab_size), np.float32),
        token_ids=history,
        prompt_lens=[history_length // 2] * batch_size,
        total_lens=[history_length] * batch_size,
    )
    counters, _ = run_with_counters(case, npu)
    assert counters.writing_core_count == min(19 * batch_size, 48)
    assert counters.max_core_scalar_accesses <= 2 * counters.scalar_accesses / counters.block_count


def test_small_call_launches_one_core(npu):
    case = make_case_factory("get_masked_input_and_mask")(
        "", input=make_seeded_ints(0, 9, 256), **VocabShard(2, 5)._asdict()
    )
    assert run_with_counters(case, npu)[0].block_count == 1


def test_launch_uses_current_stream_of_input_device(each_npu):
    like, side_stream = each_npu.to_tensor(np.zeros(1)), torch.npu.Stream(each_npu.device)
    for stream in (torch.npu.default_stream(each_npu.device), side_stream):
        with torch.npu.stream(stream), torch.npu.device(0):
            serveops.populate_indices(1, 1, like=like)
        each_npu.synchronize()
        assert take_counters().stream == stream.npu_stream


def test_first_call_in_strict_mode_succeeds_during_capture():
    output = run_python(
        """
        import pytest, serveops, torch
        from tests.ascend.simulator.controls import simulate_capture

        x, indices = torch.tensor([10, 11]).to("npu"), torch.tensor([1, 9]).to("npu")
        with simulate_capture():
            out = serveops.batch_gather(x, indices)
            with pytest.raises(RuntimeError):
                torch.npu.current_stream().synchronize()
        with pytest.raises(ValueError, match="indices value 9"):
            serveops.check()
        print(out.tolist())
        """,
        SERVEOPS_STRICT=1,
    )
    assert "[11, 0]" in output
