"""Paddle-specific tensors, in-place writes, and gradients."""

import ctypes
import gc
import math
import sys

import numpy as np
import paddle
import pytest

import serveops
from serveops import fastdeploy
from serveops.backends.dispatch import get_backend
from serveops.testing.verify import call_eagerly
from tests.paddle import graphs

MODES = pytest.mark.parametrize(
    "mode",
    [call_eagerly, graphs.call_with_sot, graphs.call_full_graph],
    ids=["eager", "sot", "full_graph"],
)
FIRST_ID_PENALTY = {
    "token_ids": [[0], [0]],
    "prompt_lens": [0, 0],
    "total_lens": [1, 1],
    "presence": 1.0,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_restore_padding_supports_dtypes_missing_from_numpy(device, dtype):
    x = device.to_tensor(np.float32([[1, 2], [3, 4]])).astype(dtype)
    restored_values = serveops.restore_padding(x.T, [0, 1], 2, fill=-0.5)
    assert restored_values.dtype == x.dtype
    assert restored_values.astype("float32").tolist() == [[[1, 3], [-0.5, -0.5]]]
    with pytest.raises(ValueError, match=f"{dtype} holds exactly"):
        serveops.restore_padding(x, [0, 1], 2, fill=257)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("int64", 2**63 - 1),
        ("int64", -(2**53) - 1),
        ("int32", 2**24 + 1),
        ("float64", 0.1),
        ("float64", 2**70),
        ("float32", -0.0),
        ("float32", -math.inf),
        ("float32", math.nan),
        ("complex128", 0.1 - 0.3j),
        ("bool", True),
    ],
)
def test_restore_padding_preserves_fill_bits(device, dtype, fill, server, tmp_path):
    values = device.to_tensor(np.zeros(1, dtype))
    arguments = {"values": values, "cu_seqlens": [0, 0], "max_len": 1, "fill": fill}
    for mode in (call_eagerly, graphs.call_with_sot, server.make_mode(tmp_path / "step", device)):
        (result,) = paddle.utils.flatten(mode(serveops.restore_padding, arguments))
        assert result.numpy().tobytes() == np.array(fill, dtype).tobytes()


def test_batch_gather_reads_views_and_parameters(device):
    x = device.to_tensor(np.float32([[1, 2, 3], [4, 5, 6]]))
    weight = paddle.create_parameter([2, 3], "float32")
    for tensor in (x[:, ::-1], x[0].expand([2, 3]), weight):
        assert serveops.batch_gather(tensor, [1]).tolist() == tensor.tolist()[1:]


def make_released_tensor():
    tensor = paddle.ones([2, 2])
    tensor._clear_data()
    return tensor


def make_lazy_parameter():
    with paddle.LazyGuard():
        return paddle.nn.Linear(2, 2).weight


@pytest.mark.parametrize(
    ("make_tensor", "error_type", "message"),
    [
        (make_released_tensor, ValueError, "must hold data"),
        (make_lazy_parameter, ValueError, "must hold data"),
        (lambda: paddle.eye(2).to_sparse_coo(2), TypeError, "must be a dense tensor"),
    ],
)
def test_ops_reject_tensor_without_dense_memory(device, make_tensor, error_type, message):
    with pytest.raises(error_type, match=f"batch_gather: x {message}"):
        serveops.batch_gather(make_tensor(), [0])
    with pytest.raises(error_type, match=f"sample: temperature {message}"):
        serveops.sample(paddle.ones([2, 2]), 0, 0, temperature=make_tensor())


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_sample_rejects_array_of_dtype_missing_from_paddle(device, dtype):
    with pytest.raises(TypeError, match=f"temperature must have a dtype .* got {dtype}"):
        serveops.sample(paddle.ones([1, 2]), 0, 0, temperature=np.ones(1, dtype))


@MODES
def test_oversized_result_raises_memory_error(mode):
    arguments = {"batch_size": 2**17, "size": 2**31 - 1, "like": paddle.empty([1])}
    with pytest.raises(MemoryError):
        mode(serveops.populate_indices, arguments)


@MODES
def test_apply_penalties_writes_slice_and_returns_it(device, mode):
    buffer = paddle.ones([4, 2])
    result = mode(serveops.apply_penalties_, {"logits": buffer[1:3], **FIRST_ID_PENALTY})
    assert result.tolist() == [[0, 1], [0, 1]]
    assert buffer.tolist() == [[1, 1], [0, 1], [0, 1], [1, 1]]


def test_saved_graph_keeps_write_whose_result_is_used(device, server, tmp_path):
    def run_step(logits):
        written_logits = serveops.apply_penalties_(logits, **FIRST_ID_PENALTY)
        return written_logits, written_logits * 2

    results = server.make_mode(tmp_path / "step", device)(run_step, {"logits": paddle.ones([2, 2])})
    assert [result.tolist() for result in results] == [[[0, 1]] * 2, [[0, 2]] * 2]


def test_eager_write_returns_target_and_increments_version(device):
    logits = paddle.ones([2, 2])
    assert serveops.apply_penalties_(logits, **FIRST_ID_PENALTY) is logits
    assert logits.inplace_version == 1


def test_eager_write_rejects_strided_view(device):
    with pytest.raises(
        ValueError, match=r"logits must be contiguous on Paddle, got strides \[4, 1"
    ):
        serveops.apply_penalties_(paddle.ones([2, 4])[:, :2], **FIRST_ID_PENALTY)
    with pytest.raises(ValueError, match="out must be contiguous on Paddle"):
        serveops.get_position_ids(paddle.ones([3, 2], "int64").T, [1, 1], None)


FLOAT_RESULT_CALLS = {
    "remove_padding": lambda x: serveops.remove_padding(x, [1, 2], capacity=3).values,
    "remove_padding_tight": lambda x: serveops.remove_padding(x, [1, 2]).values,
    "restore_padding": lambda x: serveops.restore_padding(x, [0, 2], 2),
    "rebuild_padding": lambda x: fastdeploy.rebuild_padding(x, [0, 2], [2], [0], [2]),
    "batch_gather": lambda x: serveops.batch_gather(x, [0]),
    "gather_last_token": lambda x: serveops.gather_last_token(x, [0, 2]),
    "vocab_parallel_embedding": lambda x: serveops.vocab_parallel_embedding(
        [0], x, (0, 2, 0, 0, 0)
    ),
    "shuffle_rows": lambda x: serveops.shuffle_rows(x, 0).values,
    "apply_penalties_": lambda x: serveops.apply_penalties_(x * 2, **FIRST_ID_PENALTY),
    "top_logprobs": lambda x: serveops.top_logprobs(x, [0, 0], 1).top_logprobs,
}


@MODES
@pytest.mark.parametrize("op", FLOAT_RESULT_CALLS)
def test_backward_raises_for_op_with_float_result(op, device, mode):
    call = FLOAT_RESULT_CALLS[op]
    x = paddle.to_tensor([[1.0, 2.0], [3.0, 4.0]], stop_gradient=False)
    loss = mode(lambda x: call(x).sum() + x.sum(), {"x": x})
    with pytest.raises(NotImplementedError, match=f"{op} is for inference"):
        loss.backward()


@MODES
def test_backward_succeeds_when_results_have_no_gradient(device, mode):
    def run_step(x):
        constant = serveops.geometric_decay_logits(1, 2, 0, 1.0, like=x)
        return (x * constant).sum(), serveops.sample(x, 0, 0)

    x = paddle.to_tensor([[1.0, 2.0]], stop_gradient=False)
    mode(run_step, {"x": x})[0].backward()
    assert x.grad.tolist() == [[10, 5]]


@pytest.mark.parametrize("dtype", ["?", "b", "B", "h", "i", "l", "q", "e", "f", "d", ">i4"])
def test_to_device_converts_array_of_any_layout(dtype):
    like, array = paddle.empty([0]), np.arange(24).reshape(2, 3, 4).astype(dtype)
    to_device = get_backend("op", "like", like).to_device
    for view in (array, array.T, array[::-1, :, ::2], array[:, :0], array[1, 1, 1, ...]):
        tensor = to_device("op", "view", view, like)
        assert (tensor.numpy().dtype.name, tuple(tensor.shape)) == (view.dtype.name, view.shape)
        assert tensor.tolist() == view.tolist()


def test_list_and_array_arguments_leak_no_memory():
    class Heap(ctypes.Structure):  # glibc's mallinfo2.
        _fields_ = (("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t * 3))

    libc, x, seeds = ctypes.CDLL(None), paddle.ones([2, 4]), np.array([1, 2])
    libc.mallinfo2.restype = Heap

    def measure_memory_after(call_count):
        for _ in range(call_count):
            serveops.sample(x, seeds, [3, 4], temperature=(0.5, 1.0))
            serveops.apply_penalties_(x, **FIRST_ID_PENALTY)
        gc.collect()
        return np.array([libc.mallinfo2().used[0], sys.getallocatedblocks()])

    initial_usage = measure_memory_after(100)
    assert (measure_memory_after(2000) - initial_usage < [8000, 500]).all()
