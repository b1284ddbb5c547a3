"""No result depends on the thread's floating-point mode, and a call restores that mode."""

import ctypes
import platform

import numpy as np
import pytest
import torch

import serveops
from tests.support.modes import call_flushing_denormals
from tests.support.processes import run_python

ROUND_UP = 0x800 if platform.machine() == "x86_64" else 0x400000


@pytest.mark.parametrize("convert_array", [np.asarray, torch.from_numpy])
def test_sample_reads_denormals_and_restores_flush_mode(convert_array):
    logits = convert_array(np.array([[0, 1e-40]], np.float32))

    def sample_tokens_and_multiply_logits():
        return serveops.sample(logits, 0, 0, temperature=0).item(), (logits * 2).sum().item()

    assert call_flushing_denormals(sample_tokens_and_multiply_logits, {}) == (1, 0)


@pytest.mark.parametrize("convert_array", [np.asarray, torch.from_numpy])
def test_adjust_logits_rounds_to_nearest_and_restores_rounding_mode(convert_array):
    libm, logits = ctypes.CDLL("libm.so.6"), convert_array(np.full((1, 1), 5, np.float32))
    libm.fesetround(ROUND_UP)
    try:
        adjusted_logits = serveops.adjust_logits(logits, [[0]], [1], [1], repetition=3.0)
        assert libm.fegetround() == ROUND_UP
    finally:
        libm.fesetround(0)
    assert adjusted_logits.item() == np.float32(5) / np.float32(3)


def test_sample_reads_denormals_in_worker_threads():
    output = run_python(
        """
        import numpy as np, torch, serveops
        logits = torch.from_numpy(np.tile(np.float32([0, 0, 0, 1e-40]), (4000, 1)))
        torch.set_flush_denormal(True)
        torch.set_num_threads(2)
        print(serveops.sample(logits, 0, 0, top_k=1).unique().tolist(), end=" ")
        counts = serveops.sample(torch.zeros(4000, 4), 0, 0, top_p=0.5).bincount()
        print((counts / 2000).round(decimals=1).tolist())
        """
    )
    assert output.endswith("[3] [1.0, 1.0]\n")
