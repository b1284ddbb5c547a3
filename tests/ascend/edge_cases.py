"""Cases at the boundaries of the AscendC kernels' tiles, windows, buffers and code paths."""

from functools import cache

import numpy as np

from serveops import MRopeConfig, VocabShard
from serveops.core.op_table import OPS
from serveops.testing.case import (
    format_fault,
    make_case_factory,
    make_cu_seqlens,
    make_nonzero_array,
    make_seeded_ints,
)
from serveops.testing.cases import get_all_cases
from serveops.testing.prompts import encode_prompt, format_image, format_video
from tests.ascend.step_edge_cases import list_step_edge_cases

ELEMENT_TYPES = ("uint8", "float16", "float32", "int64", "complex128")


def make_random_bits(*shape, dtype):
    """Returns arbitrary bit patterns, to detect a conversion through a float type."""
    byte_count = np.prod(shape) * np.dtype(dtype).itemsize
    return make_seeded_ints(0, 256, byte_count).astype(np.uint8).view(dtype).reshape(shape)


def make_values_near(boundaries, dtype=np.int64):
    limits = np.iinfo(dtype)
    offsets = (-(2**32), -65536, -1, 0, 1, 65536, 2**32)
    values = {
        boundary + offset
        for boundary in (*boundaries, limits.min, limits.max, 0)
        for offset in offsets
    }
    return np.array(sorted(value for value in values if limits.min <= value <= limits.max), dtype)


def _generate_masking_cases():
    make_case = make_case_factory(
        "get_masked_input_and_mask", **VocabShard(100, 200, 8, 300, 400)._asdict()
    )
    for id_count in (31, 33, 65, 511, 513, 1025, 2049, 48 * 2048 + 1):
        yield make_case(f"{id_count} ids", input=make_seeded_ints(0, 500, id_count))
    int32_limit = 2**31
    for shard in (
        VocabShard(0, int32_limit),
        VocabShard(0, int32_limit + 1),
        VocabShard(int32_limit - 1, int32_limit),
        VocabShard(int32_limit, int32_limit + 5, 0, 7, 9),
        VocabShard(5, 9, int32_limit - 7, 20, 23),
        VocabShard(1, 2**16, 0, 2**32 - 1, 2**48 + 1),
        VocabShard(0, 2**63 - 1),
    ):
        name = "_".join(map(str, shard))
        yield make_case(
            f"int64 around {name}", input=np.tile(make_values_near(shard), 30), **shard._asdict()
        )
        yield make_case(
            f"int32 around {name}", input=make_values_near(shard, np.int32), **shard._asdict()
        )
    shard = VocabShard(5, 9, int32_limit - 6, 20, 23)
    yield make_case("local index exceeds int32", input=make_values_near(shard), **shard._asdict())


def _generate_gather_cases():
    make_case = make_case_factory("batch_gather")
    for dtype in ELEMENT_TYPES:
        window_length = 10240 if dtype == "uint8" else 30720 // np.dtype(dtype).itemsize
        for row_length in (1, window_length, 2 * window_length + 1):
            indices = make_seeded_ints(-1, row_length, 3, 2051)
            indices[:, :4] = np.minimum(
                [0, window_length - 1, window_length, row_length - 1], row_length - 1
            )
            x = make_random_bits(3, row_length, dtype=dtype)
            yield make_case(f"{dtype} from {row_length}", x=x, indices=indices)
    yield make_case(
        "pairs on chip", x=make_nonzero_array(2, 50, 2), indices=make_seeded_ints(-1, 50, 2, 33)
    )
    yield make_case(
        "many indices from one row",
        x=make_nonzero_array(100),
        indices=make_seeded_ints(-1, 100, 5000),
    )
    yield make_case(
        "few indices from long rows",
        x=make_nonzero_array(2, 152_064),
        indices=make_seeded_ints(-1, 152_064, 2, 50),
    )
    for index in (50, -2, 2**31 - 1, -(2**31), 2**32 + 3, 2**32 - 1, -(2**63)):
        indices = make_seeded_ints(-1, 50, 3, 2100)
        indices[1, [70, 2099]] = index
        fault = format_fault(1, "kIndex", index)
        yield make_case(
            f"index {index} on chip", x=make_nonzero_array(3, 50), indices=indices, fault=fault
        )
    for row_bytes in (8191, 8193, 32767, 32768, 32769, 70_001):
        x = make_random_bits(4, row_bytes, dtype="uint8")
        yield make_case(f"{row_bytes} bytes", x=x, indices=[3, -1, -1, 0, 1])
    alternating_indices = np.where(np.arange(4000) % 2, make_seeded_ints(0, 9, 4000), -1)
    yield make_case("rows between zeros", x=make_nonzero_array(9, 3), indices=alternating_indices)


def _generate_padding_cases():
    make_remove_case, make_restore_case = (
        make_case_factory("remove_padding"),
        make_case_factory("restore_padding"),
    )
    for name, lengths, inner_shape, dtype, fill in (
        ("decode", np.ones(2500, np.int64), (), "int64", -7),
        ("one long row", np.array([1, 0, 20_011, 7, 9]), (), "int8", 3),
        ("odd lengths", make_seeded_ints(0, 40, 300), (3,), "float16", 0.5),
        ("tokens split across cores", np.array([1, 2]), (4099,), "complex128", 1 - 2j),
    ):
        width, token_count = int(lengths.max()) + 1, int(lengths.sum())
        x = make_random_bits(len(lengths), width, *inner_shape, dtype=dtype)
        values, cu_seqlens = (
            make_random_bits(token_count, *inner_shape, dtype=dtype),
            make_cu_seqlens(lengths),
        )
        for side in ("left", "right"):
            common_arguments = {"padding_side": side, "fill": fill}
            capacity = token_count + token_count // 2 + 1
            yield make_remove_case(
                f"{name} {side}", x=x, seq_lens=lengths, capacity=capacity, **common_arguments
            )
            yield make_restore_case(
                f"{name} {side}",
                values=values,
                cu_seqlens=cu_seqlens,
                max_len=width,
                **common_arguments,
            )
    x, lengths = make_nonzero_array(200, 64, 8), make_seeded_ints(20, 65, 200)
    yield make_remove_case(
        "capacity exceeded in a nonzero core", x=x, seq_lens=lengths, capacity=6000
    )
    row_map = np.where(np.arange(200) == 150, 200, np.arange(200))
    yield make_remove_case(
        "invalid row_map in a nonzero core", x=x, seq_lens=lengths, row_map=row_map
    )


def _generate_position_cases():
    make_case = make_case_factory("mrope_positions")
    for width in (1, 3, 511, 512, 513, 1500):
        grid = [2, 2 * max(3, 2500 // width), 2 * width]
        ids = encode_prompt("T" * 77 + format_image(grid) + "TT")
        yield make_case(f"grid width {width}", input_ids=ids, image_grid_thw=[grid])

    grid = [3, 40, 62]
    ids = encode_prompt(format_video(grid) + "T" * 700 + format_video(grid) + "T")
    for seconds in (2.0**30 - 128, 2.0**31 - 256, 2.0**34):
        yield make_case(
            f"frames {seconds:.0f} apart",
            input_ids=ids,
            config=MRopeConfig(tokens_per_second=1),
            video_grid_thw=[grid, grid],
            second_per_grid_ts=np.float32([seconds, seconds]),
        )

    grid = [1, 100, 90]
    ids = encode_prompt("T" * 900 + format_image(grid) + "T" * 900)
    for dtype, mask_value in (("bool", 1), ("int8", -128), ("int16", 256), ("int64", 2**32)):
        mask = (np.arange(2 * len(ids)) % 2 * mask_value).astype(dtype)
        repeated_ids = np.repeat(ids, 2)
        yield make_case(
            f"{dtype} alternating mask",
            input_ids=repeated_ids,
            attention_mask=mask,
            image_grid_thw=[grid],
        )
    aliased_ids = np.where(ids == 7, 2**32 + 151655, ids)
    yield make_case("ids equal in 32 bits", input_ids=aliased_ids, image_grid_thw=[grid])
    config = MRopeConfig(image_token_id=2**32 + 7)
    yield make_case("image_token_id exceeds int32", input_ids=np.int32([7, 7]), config=config)
    yield make_case(
        "truncated image in a nonzero core", input_ids=np.delete(ids, 3000), image_grid_thw=[grid]
    )

    for dtype in ("int32", "int64"):
        out = np.full((len(ids), 3), -1, dtype)
        yield make_case_factory("get_position_ids")(
            f"long {dtype}", out=out, input_ids=ids, image_grid_thw=[grid]
        )


def _generate_sampler_data_cases():
    make_case = make_case_factory("shuffle_rows", seed=11)
    for column_count in (31, 32, 33, 65, 1025, 2049, 16_385):
        yield make_case(
            f"{column_count} columns in 5 rows", values=make_nonzero_array(5, column_count)
        )
    for dtype in ELEMENT_TYPES:
        yield make_case(f"windows of {dtype}", values=make_random_bits(2, 10_500, dtype=dtype))
    yield make_case(
        "row exceeds the vector gather limit",
        values=make_random_bits(1, 66_000, dtype="complex128"),
    )
    yield make_case_factory("geometric_decay_logits")(
        "num_large exceeds 2^24",
        batch_size=1,
        vocab_size=2**24 + 9000,
        num_large=2**24 + 5000,
        large_value=0.0,
        like=[0],
    )


@cache
def list_edge_cases():
    case_generators = (
        _generate_masking_cases,
        _generate_gather_cases,
        _generate_padding_cases,
        _generate_position_cases,
        _generate_sampler_data_cases,
        list_step_edge_cases,
    )
    return tuple(case for generate_cases in case_generators for case in generate_cases())


def is_slow(case):
    """Whether `case` has over 200,000 logits.

    Such a case takes seconds in the simulator, so it runs in one layout.
    """
    logits = case.arguments.get("logits")
    return isinstance(logits, np.ndarray) and logits.size > 200_000


def select_npu_cases(cases):
    return [case for case in cases if "npu" in OPS[case.op].devices]


def list_kernel_cases():
    """Returns every case that launches a kernel and is not slow."""
    return [
        case
        for case in (*select_npu_cases(get_all_cases()), *list_edge_cases())
        if not (case.argument_error or is_slow(case))
    ]
