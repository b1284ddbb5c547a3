import ctypes
import platform
from functools import partial

import numpy as np
import paddle
import pytest

import serveops
from serveops.testing.cases import get_all_cases
from serveops.testing.layouts import get_layouts
from serveops.testing.verify import verify_case
from tests.paddle import graphs
from tests.support.step_scenarios import SCENARIOS

# Where fenv_t keeps the control register, and the bits that a Predictor sets in that register.
FLUSH_BITS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}
MIN_DENORMAL = 5e-324


@pytest.mark.parametrize("case", get_all_cases(), ids=str)
def test_op_matches_reference_in_eager_mode(case, device):
    for layout in get_layouts(case):
        verify_case(case, device, layout)


@pytest.mark.parametrize("case", get_all_cases(), ids=str)
def test_op_matches_reference_with_denormals_flushed(case, device):
    def call_flushing_denormals(function, arguments):
        libm, original_environment = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libm.fegetenv(original_environment)
        mode = np.frombuffer(original_environment.raw, np.uint32).copy()
        word_index, bits = FLUSH_BITS[platform.machine()]
        mode[word_index] |= bits
        libm.fesetenv(mode.tobytes())
        try:
            assert MIN_DENORMAL * 3 == 0
            return function(**arguments)
        finally:
            libm.fesetenv(original_environment)

    verify_case(case, device, mode=call_flushing_denormals)


@pytest.mark.parametrize("case", get_all_cases(), ids=str)
def test_op_matches_reference_under_sot(case, device):
    verify_case(case, device, mode=partial(graphs.call_with_sot, strict=not case.argument_error))


@pytest.mark.parametrize("case", get_all_cases(), ids=str)
def test_op_matches_reference_in_full_graph(case, device):
    verify_case(case, device, mode=graphs.call_full_graph)


@pytest.mark.parametrize("case", get_all_cases(), ids=str)
def test_op_matches_reference_in_predictor(case, device, server, tmp_path):
    verify_case(case, device, mode=server.make_mode(tmp_path / "step", device))


@pytest.mark.parametrize("check_scenario", SCENARIOS)
def test_step_gives_expected_tokens_in_scenario(check_scenario, device):
    check_scenario(device)


def test_restore_padding_reads_bfloat16_scalar_fill_by_value():
    x = paddle.to_tensor([1.0, 2.0], place="cpu").astype("bfloat16")
    assert serveops.restore_padding(x, [0, 2], 3, fill=x[0]).astype("float32").tolist() == [
        [1, 2, 1]
    ]
