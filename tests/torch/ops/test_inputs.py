"""Inputs that only torch has, which the shared NumPy cases cannot express."""

import math

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import serveops

DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.q", "torch.bits"))
    },
    key=str,
)
SMALL_FLOATS = [
    dtype
    for dtype in DTYPES
    if dtype.is_floating_point and dtype.itemsize <= 2 and "x2" not in str(dtype)
]


def get_filled_element(value, dtype, device):
    empty_values = torch.empty(0, 1, dtype=dtype, device=device.device)
    return serveops.restore_padding(empty_values, [0, 0], 19, fill=value)[0, -1].cpu()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_data_movement_ops_copy_bits_of_every_dtype(dtype, device):
    bits = torch.randint(
        2 if dtype == torch.bool else 256, (3, 5, 7 * dtype.itemsize), dtype=torch.uint8
    )
    for call in (
        lambda x: serveops.batch_gather(x, [[4, -1], [0, 0], [2, 3]]),
        lambda x: serveops.remove_padding(x, [5, 0, 2], capacity=9).values,
        lambda x: serveops.restore_padding(x, [0, 1, 3], 4),
        lambda x: serveops.gather_last_token(x, [0, 1, 3]),
        lambda x: serveops.vocab_parallel_embedding([1, 9], x[0], serveops.VocabShard(0, 5)),
    ):
        result = call(bits.to(device.device).view(dtype))
        assert result.dtype == dtype
        assert result.view(torch.uint8).tolist() == call(bits.numpy()).tolist()


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_fill_accepts_only_representable_floats(dtype, device):
    bit_patterns = torch.arange(256**dtype.itemsize).to(
        torch.int16 if dtype.itemsize == 2 else torch.int8
    )
    representable_values = sorted(
        {value for value in bit_patterns.view(dtype).double().tolist() if math.isfinite(value)}
    )
    sampled_indices = sorted(
        {
            0,
            len(representable_values) - 2,
            *range(0, len(representable_values) - 1, len(representable_values) // 97),
        }
    )
    for lower_value, upper_value in (
        representable_values[index : index + 2] for index in sampled_indices
    ):
        assert [
            get_filled_element(value, dtype, device).double().item()
            for value in (lower_value, upper_value)
        ] == [
            lower_value,
            upper_value,
        ]
        with pytest.raises(ValueError, match="holds exactly"):
            get_filled_element((lower_value + upper_value) / 2, dtype, device)
    with pytest.raises(ValueError, match="holds exactly"):
        get_filled_element(representable_values[-1] * 2, dtype, device)
    assert get_filled_element(math.nan, dtype, device).double().isnan()


@pytest.mark.parametrize(
    ("dtype", "value", "inexact_value"),
    [
        (torch.bool, True, 2),
        (torch.uint8, 255, -1),
        (torch.int8, -128, 128),
        (torch.int64, 2**63 - 1, 2**63),
        (torch.uint64, 2**64 - 1, 2**64),
        (torch.float32, 2**100, 0.1),
        (torch.float64, 0.1, 2**53 + 1),
        (torch.complex64, 1 - 2j, 0.1j),
        (torch.complex128, 0.1 - 0.2j, 2**64 + 1),
        (torch.int32, np.int16(-5), 1j),
        (torch.float32, torch.tensor(0.1), 10**400),
        (torch.int8, torch.tensor(3, dtype=torch.bfloat16), 0.5),
    ],
)
def test_fill_is_exact_or_raises(dtype, value, inexact_value, device):
    assert get_filled_element(value, dtype, device).item() == value
    with pytest.raises(ValueError, match="holds exactly"):
        get_filled_element(inexact_value, dtype, device)


@pytest.mark.filterwarnings("ignore:.*support is experimental")
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.is_complex], ids=str)
def test_fill_encodes_both_parts_of_every_complex_dtype(dtype, device):
    element = get_filled_element(1.5 - 2j, dtype, device)
    assert torch.view_as_real(element).tolist() == [[1.5, -2]]


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
@pytest.mark.parametrize("value", [-1.0, -0.0, math.inf, -math.inf])
def test_fill_accepts_sign_and_infinity_only_if_dtype_has_them(value, dtype, device):
    # float8_e8m0fnu has no zero, so a fill of zero gives zero bits.
    if value == 0 or torch.tensor(value).to(dtype).double().item() == value:
        expected = torch.tensor([value]).to(dtype).view(torch.uint8)
        assert torch.equal(get_filled_element(value, dtype, device).view(torch.uint8), expected)
    else:
        with pytest.raises(ValueError, match=f"{str(dtype).removeprefix('torch.')} holds exactly"):
            get_filled_element(value, dtype, device)


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.uint4], ids=str)
def test_fill_must_be_zero_for_dtype_without_encoder(dtype, device):
    with pytest.raises(
        ValueError, match="fill must be 0 for a packed or unrecognised dtype, got 1"
    ):
        get_filled_element(1, dtype, device)


def test_batch_gather_reads_expanded_and_conjugated_views(device):
    row = torch.randn(1, 4, 3, dtype=torch.complex64, device=device.device)
    indices = torch.tensor([[3, 0]], device=device.device).expand(5, 2)
    for x in (row.expand(5, 4, 3), row.conj().expand(5, 4, 3), row[:, :1, :1].expand(5, 4, 3)):
        assert torch.equal(serveops.batch_gather(x, indices), x[:, [3, 0]])


def test_get_position_ids_rejects_expanded_out(device):
    out = torch.zeros(1, 3, dtype=torch.int64, device=device.device).expand(2, 3)
    with pytest.raises(ValueError, match="expanded"):
        serveops.get_position_ids(out, [7, 7], None)


@pytest.mark.parametrize(
    "seconds",
    [[0.75], [torch.tensor(0.75)], np.array([0.75]), torch.tensor([0.75], dtype=torch.bfloat16)],
)
def test_mrope_positions_accepts_processor_output_types(seconds, device):
    ids = torch.full((4,), 151656, device=device.device)
    config = serveops.MRopeConfig(tokens_per_second=2)
    grids = [torch.tensor([4, 2, 2])]
    for input_ids in (ids, ids.cpu().numpy()):
        result = serveops.mrope_positions(
            input_ids, config, video_grid_thw=grids, second_per_grid_ts=seconds
        )
        assert result.positions[0].tolist() == [0, 1, 3, 4]


def test_restore_padding_accepts_numpy_and_host_scalar_sizes(device):
    values = torch.arange(3, device=device.device)
    for max_len in (np.int32(4), np.array(4), torch.tensor(4)):
        assert serveops.restore_padding(values, np.array([3, 0], ">i4")[::-1], max_len).shape == (
            1,
            4,
        )


def test_batch_gather_ignores_default_device():
    x = torch.arange(3)
    with torch.device("meta"):
        assert serveops.batch_gather(x, [2]).tolist() == [2]


def test_host_call_rejects_device_tensor_argument():
    meta_tensor = torch.zeros(1, dtype=torch.int64, device="meta")
    for x in (torch.arange(3), np.arange(3)):
        with pytest.raises(ValueError, match="batch_gather: indices must be on"):
            serveops.batch_gather(x, meta_tensor)
    with pytest.raises(TypeError, match="max_len must be an int, got a device tensor"):
        serveops.restore_padding(torch.arange(3), [0, 1], meta_tensor)


def test_batch_gather_names_unsupported_device():
    x = FakeTensor(FakeTensorMode(), torch.empty(3, device="meta"), torch.device("lazy"))
    with pytest.raises(NotImplementedError, match=r"batch_gather.*lazy"):
        serveops.batch_gather(x, [0])
