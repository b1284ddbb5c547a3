"""Loading and launching kernels, with the simulated runtime's injected failures and counters."""

import pytest

from serveops.testing.cases import get_example_cases
from serveops.testing.verify import verify_case
from tests.ascend.edge_cases import select_npu_cases
from tests.ascend.simulator.controls import get_allocation_count, take_counters
from tests.support.processes import run_python


def test_failed_load_raises_backend_error_on_every_call_and_in_capture():
    output = run_python("""
        import contextlib, os, pytest, serveops, torch
        from tests.ascend.simulator.controls import simulate_capture

        like = torch.empty(1, device="npu")
        for function_name in ("aclrtBinaryLoadFromData", "aclrtBinaryGetFunction"):
            os.environ["SIMULATED_FAILURE"] = function_name
            for context in (simulate_capture, contextlib.nullcontext):
                with context(), pytest.raises(serveops.BackendError, match="loading the kernels"):
                    serveops.populate_indices(1, 3, like=like)
        with pytest.raises(RuntimeError, match="loading the kernels"):
            torch.ops.serveops.populate_indices(like, 1, 3)

        del os.environ["SIMULATED_FAILURE"]
        print(serveops.populate_indices(1, 3, like=like).tolist(), flush=True)

        os.environ["SIMULATED_FAILURE"] = "aclrtLaunchKernelWithHostArgs"
        with pytest.raises(RuntimeError, match="populate_indices"):
            serveops.populate_indices(1, 3, like=like).tolist()
        os._exit(0)  # torch-npu's task queue does not recover.
    """)
    assert "[[0, 1, 2]]" in output


@pytest.mark.parametrize("case", select_npu_cases(get_example_cases()), ids=str)
def test_launch_allocates_no_device_memory(case, npu):
    verify_case(case, npu)  # Warms up torch's caching allocator.
    take_counters()
    initial_allocation_count = get_allocation_count()
    verify_case(case, npu)
    assert take_counters().launch_count > 0
    assert get_allocation_count() == initial_allocation_count
