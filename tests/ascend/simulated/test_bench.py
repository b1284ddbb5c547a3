import json

from serveops.bench.workloads import generate_all_workloads
from serveops.cli import main
from tests.ascend.benchmark_mode import BenchmarkMode


def test_bench_times_serveops_and_torch_npu_baselines(tmp_path, monkeypatch):
    # A small vocabulary and one round keep the simulation short.
    monkeypatch.setattr("serveops.bench.logits.create_logits.__defaults__", (2048,))
    monkeypatch.setattr("serveops.bench.timing._ROUND_COUNT", 1)
    expected_baselines = {
        "sample top-k 50, top-p 0.9, bfloat16, batch 64": ["torch", "torch-npu", "torch-npu fused"],
        "sample top-p 0.9, float32, batch 64": ["torch", "torch-npu", "torch-npu fused"],
        "get_masked_input_and_mask 256 ids": ["torch"],
        "pack_step 256 decodes": ["torch"],
    }
    report_path = tmp_path / "run.json"
    with BenchmarkMode():
        exit_status = main(
            ["bench", *expected_baselines, "--device=npu", "--scale=0.25", f"--json={report_path}"]
        )
    report = json.loads(report_path.read_text())
    assert (exit_status, report["failures"]) == (0, [])
    assert report["machine"]["device"] == "Ascend910B1"
    assert report["machine"]["cann"].startswith("simulated")
    baselines = [[baseline["name"] for baseline in result["peers"]] for result in report["results"]]
    assert sorted(baselines) == sorted(expected_baselines.values())
    assert all(result["ours"]["eager_us"] > 0 for result in report["results"])


def test_npu_workloads_exclude_shards_and_pinned_tables():
    names = [
        str(workload) for workload in generate_all_workloads(1) if workload.is_supported("npu")
    ]
    assert "sample unfiltered, bfloat16, batch 256" in names
    assert not [name for name in names if "distributed" in name or "pinned" in name]
