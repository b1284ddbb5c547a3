"""Runs the real SGLang on the CPU, with a stub of its native kernels and interpreted Triton."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

sys.path.insert(0, str(Path(__file__).with_name("stubs")))
os.environ.update(
    SERVEOPS_SGLANG="1",
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",  # Otherwise SGLang may probe the network for its address.
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    TRITON_INTERPRET="1",
)


@pytest.fixture
def configure():
    """Returns a function that publishes the server arguments of a scheduler with one rank."""
    from sglang.srt.runtime_context import get_context, get_parallel

    overrides = []

    def publish_arguments(**arguments):
        defaults = {"device": "cpu", "sampling_backend": "pytorch"}
        overrides.append(get_context().override_server_args(**defaults | arguments))
        overrides[-1].install()

    publish_arguments()
    group = SimpleNamespace(device_group=None, world_size=1, rank_in_group=0)
    with get_parallel().override(tp_group=group):
        yield publish_arguments
    for override in reversed(overrides):
        override.restore()
