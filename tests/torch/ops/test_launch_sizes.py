"""Input sizes that select kernel variants which the shared cases do not reach."""

import numpy as np
import pytest
import torch

import serveops
from serveops.testing.case import make_case_factory, make_nonzero_array, make_seeded_ints
from serveops.testing.cases.padding import make_system_arguments
from serveops.testing.verify import verify_case


def generate_cases():
    for batch_size, width in ((7, 30_001), (7, 200_001), (3001, 70), (3001, 400)):
        lengths = make_seeded_ints(width // 3, width + 1, batch_size)
        name = f"{batch_size} x {width}"
        for dtype in ("int32", "int64"):
            make_case = make_case_factory(
                "remove_padding", seq_lens=lengths, capacity=int(lengths.sum()) + 9
            )
            yield make_case(f"{name} {dtype}", x=make_nonzero_array(batch_size, width, dtype=dtype))
        yield make_case_factory("get_padding_offset_system")(
            name, **make_system_arguments(width, lengths, lengths // 2)
        )
    for dtype in ("int8", "float16", "float32", "int64", "complex128"):
        for width in (1, 3):
            x = make_nonzero_array(3, 999, width, dtype=dtype)
            indices = make_seeded_ints(-1, 999, 3, 30_001)
            yield make_case_factory("batch_gather")(f"{dtype} x {width}", x=x, indices=indices)


@pytest.mark.parametrize("case", list(generate_cases()), ids=str)
@pytest.mark.compute_sanitizer
def test_eager_call_matches_reference_for_each_kernel_variant(case, device):
    verify_case(case, device)


def test_row_moves_match_reference_for_every_narrow_width(device):
    random = np.random.default_rng(0)
    for width in range(1, 70):
        x = random.integers(256, size=(2, 300, width), dtype=np.uint8)
        indices = random.integers(-1, 300, size=(2, 300))
        for call in (
            lambda x, indices=indices: serveops.batch_gather(x, indices),
            lambda x: serveops.restore_padding(x[1], [0, 7, 300], 295, fill=9),
        ):
            assert np.array_equal(call(torch.tensor(x, device=device.device)).cpu(), call(x))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("width", [1, 15, 16, 17, 40])
def test_remove_padding_does_not_overwrite_adjacent_short_rows(width, side, device):
    random = np.random.default_rng(width)
    for batch_size, extra_capacity in ((3, 0), (40, 0), (40, 5), (40, 20), (20_000, 0)):
        x = random.integers(1, 2**40, size=(batch_size, width))
        lengths = random.integers(width + 1, size=batch_size)
        for row_map in (None, random.permutation(batch_size)):
            options = {
                "row_map": row_map,
                "capacity": lengths.sum() + extra_capacity,
                "padding_side": side,
            }
            actual = serveops.remove_padding(
                torch.tensor(x, device=device.device), lengths, **options
            )
            expected = serveops.remove_padding(x, lengths, **options)
            for result, expected_result in zip(actual, expected, strict=True):
                assert np.array_equal(result.cpu(), expected_result)
