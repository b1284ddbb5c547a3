import os

import paddle
import pytest

import serveops
from serveops.testing.devices import PaddleDevice
from tests.paddle.predictor import PredictorProcess

# Naming the devices makes a missing one fail instead of going untested.
AVAILABLE_DEVICES = "cpu gpu" if paddle.device.cuda.device_count() else "cpu"
DEVICES = os.environ.get("SERVEOPS_TEST_DEVICES", AVAILABLE_DEVICES).replace("cuda", "gpu").split()
collect_ignore = [] if "gpu" in DEVICES else ["gpu"]


def pytest_configure(config):
    for message in (
        "What you save is a function",
        "no variable in your",
        "No ccache",
        "Tensor do not",
    ):
        config.addinivalue_line("filterwarnings", f"ignore:{message}")


@pytest.fixture(params=DEVICES)
def device(request):
    # `to_static` moves its inputs to the current device.
    paddle.set_device(request.param)
    return PaddleDevice(request.param)


@pytest.fixture(autouse=True)
def no_unread_fault():
    yield
    serveops.check()


@pytest.fixture(scope="session")
def server():
    server = PredictorProcess()
    with server.pool:
        yield server
