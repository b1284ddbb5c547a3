import os

import pytest
import torch

import serveops
from serveops.testing.devices import TorchDevice

# Naming the devices makes a missing one fail, rather than go untested.
DEVICES = os.environ.get(
    "SERVEOPS_TEST_DEVICES", "cpu cuda" if torch.cuda.is_available() else "cpu"
).split()
collect_ignore = [] if "cuda" in DEVICES else ["cuda"]


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return TorchDevice(request.param)


@pytest.fixture(autouse=True)
def no_unread_fault():
    yield
    serveops.check()
