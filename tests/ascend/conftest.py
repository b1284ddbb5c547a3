import pytest
import torch

import serveops
from serveops.testing.devices import TorchDevice


@pytest.fixture(scope="session")
def npu():
    return TorchDevice("npu:0")


# The simulator's three devices have 48, 40 and 1 vector cores.
@pytest.fixture(
    scope="session", params=range(min(torch.npu.device_count(), 3) or 1), ids="npu{}".format
)
def each_npu(request):
    return TorchDevice(f"npu:{request.param}")


@pytest.fixture(autouse=True)
def check_fault_records():
    yield
    serveops.check()
