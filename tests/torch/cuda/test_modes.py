import numpy as np
import pytest

from serveops.testing.cases import get_all_cases
from serveops.testing.devices import TorchDevice
from serveops.testing.layouts import get_layouts
from serveops.testing.verify import verify_case
from tests.support import modes

pytestmark = pytest.mark.filterwarnings(
    "ignore:serveops found an invalid input", "ignore:Synchronization debug"
)
ACCEPTED = [case for case in get_all_cases() if not case.argument_error]
WITHOUT_DEVICE_READ = [case for case in ACCEPTED if not case.reads_device]


def needs_host_copy(case):
    """Whether the op makes a tensor from Python values, which a capture rejects."""
    stops = [case.arguments.get(name) for name in ("stop_ids", "stop_sequences")]
    return isinstance(case.arguments.get("repetition"), tuple) or any(
        not isinstance(value, np.ndarray | None) for value in stops
    )


@pytest.mark.parametrize("case", ACCEPTED, ids=str)
def test_op_launches_on_current_stream(case):
    verify_case(case, TorchDevice("cuda"), mode=modes.call_on_side_stream)


@pytest.mark.parametrize(
    "case", [case for case in WITHOUT_DEVICE_READ if not needs_host_copy(case)], ids=str
)
def test_graph_replay_reads_new_tensor_contents(case):
    verify_case(case, TorchDevice("cuda"), mode=modes.call_in_cuda_graph)


@pytest.mark.parametrize("case", WITHOUT_DEVICE_READ, ids=str)
def test_op_does_not_synchronise(case):
    for layout in get_layouts(case):
        verify_case(case, TorchDevice("cuda"), layout, modes.call_without_sync)
