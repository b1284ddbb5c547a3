"""Kernels with injected faults, which show that the model detects each kind of violation."""

import ctypes

import numpy as np
import pytest


def run_range_kernel(native_library, fault, ids, block_count):
    """Tests `ids` against [4, 12). Returns the violation, "wrong result" or an empty string."""
    ids = np.array(ids, np.int64)
    memory = np.concatenate([ids.view(np.int32), np.full(len(ids), -1, np.int32)])
    native_library.run_find_ids.restype = ctypes.c_char_p
    arguments = (memory.ctypes.data_as(ctypes.c_void_p), len(ids), 4, 12, block_count)
    if violation := native_library.run_find_ids(fault.encode(), *arguments):
        return violation.decode()
    return "" if np.array_equal(memory[-len(ids) :], (ids >= 4) & (ids < 12)) else "wrong result"


@pytest.mark.parametrize(
    ("fault", "ids", "block_count", "expected_message"),
    [
        ("end is inclusive", [12], 1, "wrong result"),
        ("ids are cast to float32", [16_777_217], 1, "Cast: src must be exactly representable"),
        ("int64 is read as int32", [5, 5], 1, "wrong result"),
        ("copy length is rounded up", [5], 1, "GlobalTensor: offset + byte_count must be at most"),
        ("partition omits the remainder", range(65), 48, "wrong result"),
        ("tile size equals partition size", range(6000), 1, "at most kUnifiedBufferBytes"),
        ("buffers are allocated in each iteration", range(20_000), 1, "count must be at most 64"),
        ("tensor has no storage", [5], 1, "must refer to a buffer"),
    ],
)
def test_model_detects_injected_fault_in_range_kernel(
    native_library, fault, ids, block_count, expected_message
):
    assert run_range_kernel(native_library, "none", ids, block_count) == ""
    assert expected_message in run_range_kernel(native_library, fault, ids, block_count)


def test_model_rejects_too_many_blocks(native_library):
    assert "block_count must be in [1, 65535]" in run_range_kernel(
        native_library, "none", [5], 65_536
    )


@pytest.mark.parametrize(
    ("snippet", "expected_message"),
    [
        ("unaligned operand", "span.offset must be a multiple of 32"),
        ("local write out of bounds", "offset + byte_count must be at most span.bytes"),
        ("uninitialised read", "read_local_memory: span must be initialised"),
        ("partial overlap", "dst and src must not overlap"),
        ("integer overflow", "integer result must be representable in T"),
        ("ordered int32 comparison", "CompareScalar: mode must be EQ"),
        ("int32 comparison of 32 bytes", "count * sizeof(T) must be a multiple of 256"),
        ("unaligned gather offset", "byte_offsets[i] must be a multiple of sizeof(T)"),
        ("gather of 256 repeats", "Gather: count * sizeof(T) / 256 must be at most 255"),
        ("copy of 4096 blocks", "DataCopyPad: blockCount must be at most 4095"),
        ("no vector barrier", "missing sync from V to V"),
        ("scalar read before synchronization", "missing sync from V to S"),
        ("vector read before synchronization", "missing sync from MTE2 to V"),
        ("copy before synchronization", "missing sync from V to MTE3"),
        ("source overwritten during a copy", "missing sync from MTE3 to V"),
        ("input queue for a copy out", "missing sync from MTE2 to MTE3"),
        ("use after free", "after EnQue or FreeTensor"),
        ("allocation from an exhausted queue", "AllocTensor: the queue must have a free buffer"),
        ("five double-buffered queues", "at most 8 per queue position"),
        ("second pipe", "TPipe: at most one instance"),
        ("WaitFlag without SetFlag", "WaitFlag: id must have a preceding SetFlag"),
        ("SetFlag without WaitFlag", "SetFlag: id must have a matching WaitFlag"),
        ("shared cache line", "must not be in a cache line that another core writes"),
        ("two cores write one address", "write_global_memory: address must not be written by"),
        ("global address written twice", "address must be written at most once"),
        ("global read after write", "address must not have been written in this launch"),
        ("writes another core's input", "read_global_memory: address must not be written by"),
        ("writes an input during its copy", "missing sync from MTE2 to MTE3"),
        ("float comparison of 32 bytes", "count * sizeof(T) must be a multiple of 256"),
        ("selection with an uninitialised mask", "read_local_memory: span must be initialised"),
        ("selection in the wrong mode", "Select: mode must be VSEL_TENSOR_SCALAR_MODE"),
        ("compaction of 0 elements", "GatherMask: count must be positive"),
        ("compaction in place", "dst and src must not overlap"),
        ("compaction into an undersized buffer", "offset + byte_count must be at most span.bytes"),
        ("widening cast with rounding", "Cast: mode must be"),
        ("Exp with partial overlap", "dst and src must not overlap"),
        ("Ln with no barrier", "missing sync from V to V"),
        ("maximum of a NaN", "input values must not be NaN"),
        ("maximum with undersized scratch", "offset + byte_count must be at most span.bytes"),
        ("sum of 0 elements", "ReduceSum: count must be positive"),
        ("unaligned sort", "dst 256-byte aligned"),
        ("sort of 256 repeats", "Sort32: repeat_count must be at most 255"),
        ("merge of unsorted lists", "MrgSort: lists must be sorted"),
        ("merge of non-contiguous lists", "MrgSort: lists must be contiguous"),
        ("count exceeds the allocation", "must be inside one allocation"),
    ],
)
def test_model_reports_violation_in_faulty_kernel(native_library, snippet, expected_message):
    native_library.run_snippet.restype = ctypes.c_char_p
    assert native_library.run_snippet(b"no fault") == b""
    assert expected_message in native_library.run_snippet(snippet.encode()).decode()


def test_model_rejects_unsupported_types_at_compile_time(compile_against_model):
    source = """
        #include "kernel_operator.h"
        using namespace AscendC;
        void kernel(LocalTensor<int8_t> byte, LocalTensor<int> word, LocalTensor<int64_t> wide) {
          And(byte, byte, byte, 32);
          Adds(wide, wide, int64_t{1}, 4);
          Duplicate(byte, int8_t{0}, 32);
          Cast(byte, word, RoundMode::CAST_NONE, 8);
          Exp(word, word, 8);
          Ln(word, word, 8);
          Select(word, word.ReinterpretCast<uint8_t>(), word, 0, SELMODE{}, 8);
          CompareScalar(word.ReinterpretCast<uint8_t>(), wide, int64_t{0}, CMPMODE::EQ, 32);
          ReduceMax(word, word, word, 8, true);
          ReduceSum(word, word, word, 8);
          Sort32(word, word, word.ReinterpretCast<uint32_t>(), 1);
          Gather(wide, wide, word.ReinterpretCast<uint32_t>(), 0, 4);
        }
    """
    compiler_errors = compile_against_model("-fsyntax-only", "-xc++", "-", source=source).stderr
    for function_name in (
        *("And", "Adds", "Duplicate", "Gather", "Exp", "Ln", "Select", "CompareScalar"),
        *("ReduceMax", "ReduceSum", "Sort32"),
    ):
        assert f"{function_name}: T must be" in compiler_errors
    assert "Cast: S -> D must be" in compiler_errors
