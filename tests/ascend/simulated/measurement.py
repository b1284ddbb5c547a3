from serveops.testing.verify import verify_case
from tests.ascend.simulator.controls import take_counters


def run_with_counters(case, npu):
    """Verifies the case, and returns the counters and the results of the op's call."""
    counters = results = None

    def call_with_counters(function, arguments):
        nonlocal counters, results
        take_counters()
        output = function(**arguments)
        npu.synchronize()
        counters = take_counters()
        results = output if isinstance(output, tuple) else (output,)
        return output

    verify_case(case, npu, mode=call_with_counters)
    return counters, results
