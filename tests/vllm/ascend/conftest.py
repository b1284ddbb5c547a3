"""The real vllm-ascend on the simulated NPU. Each release is tested in its own process."""

import sys
from unittest import mock

import pytest
import vllm.plugins

import ascend_ops

# vllm-ascend 0.35 imports these compiled linear-attention kernels, which no test calls.
sys.modules.update(
    dict.fromkeys(("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"), mock.MagicMock())
)


@pytest.fixture(scope="session", autouse=True)
def started_worker():
    """Runs the steps of an Ascend worker's start that concern the embedding and the sampler."""
    with mock.patch.dict("os.environ", SERVEOPS_VLLM="1"):
        vllm.plugins.load_general_plugins()
        ascend_ops.register()
        from vllm_ascend.utils import register_ascend_customop

        register_ascend_customop()
        yield


@pytest.fixture(autouse=True)
def configure_ascend(started_worker):
    """Installs vllm-ascend's real default configuration, and returns a function to change it."""
    from vllm.config import VllmConfig
    from vllm_ascend.ascend_config import init_ascend_config

    def install_config(**additional_config):
        return init_ascend_config(VllmConfig(additional_config=additional_config))

    install_config()
    return install_config
