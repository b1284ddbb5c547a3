"""The benchmark's vllm-ascend baselines, against the installed release's real functions."""

import pytest

from serveops.bench.measure import create_input, verify_baseline
from serveops.bench.workloads import generate_all_workloads
from serveops.integrations.vllm_ascend import has_v1_runner
from serveops.testing.devices import TorchDevice
from tests.ascend.benchmark_mode import BenchmarkMode

WORKLOADS = {str(workload): workload for workload in generate_all_workloads(0.25)}


@pytest.mark.parametrize(
    "workload_name",
    [
        "sample greedy, bfloat16, batch 64",
        "sample unfiltered, float32, batch 64",
        "sample top-k 50, top-p 0.9, bfloat16, batch 64",
        "get_masked_input_and_mask 256 ids",
    ],
)
def test_baseline_agrees_with_serveops(workload_name, monkeypatch):
    if workload_name.startswith("sample") and not has_v1_runner():
        pytest.skip("the V2 runner's sampler needs Triton-Ascend")
    workload, device = WORKLOADS[workload_name], TorchDevice("npu")
    (baseline,) = (
        candidate for candidate in workload.get_baselines("npu") if candidate.name == "vllm-ascend"
    )
    monkeypatch.setattr("serveops.bench.logits.create_logits.__defaults__", (2048,))
    with BenchmarkMode():
        verify_baseline(workload, baseline, device, create_input(workload, device))
