import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from serveops.bench import model_head, model_logits
from serveops.bench.baselines import torch_sampling
from serveops.bench.measure import create_input, measure_workload, verify_baseline
from serveops.bench.sampler_input import Settings
from serveops.bench.workload import Baseline
from serveops.bench.workloads import generate_all_workloads
from serveops.cli import main

# At this scale every batch has one row, so the larger batches would only repeat the first.
WORKLOADS = {
    str(workload): workload
    for workload in generate_all_workloads(0.002)
    if workload.batch_size <= 1
}
COMPUTE_LOGITS = model_logits.compute_logits  # `logits_path` replaces the module's attribute.
EAGER_BASELINES = {
    f"{workload}: {baseline.name}": (workload, baseline)
    for workload in WORKLOADS.values()
    for baseline in workload.get_baselines("cpu")
    if not (baseline.is_factory or baseline.module)
}


@pytest.fixture(autouse=True)
def logits_path(tmp_path, monkeypatch):
    """Empties the logits cache, and stubs the model with logits whose nucleus is small."""
    ranks = np.random.default_rng(0).permuted(np.tile(np.arange(49_152), (4, 1)), axis=1)
    logits = (20 - 1.4 * np.log1p(ranks)).astype(np.float32)
    monkeypatch.setattr(model_logits, "compute_logits", lambda: logits)
    monkeypatch.setattr(model_logits, "get_cache_directory", lambda: tmp_path / "cache")
    head_arrays = np.random.default_rng(0).standard_normal((2, 100, 96)).astype(np.float16)
    monkeypatch.setattr(model_head, "_load_head", lambda path: head_arrays)
    return model_logits.get_logits_path()


@pytest.mark.parametrize("name", EAGER_BASELINES)
def test_eager_baseline_agrees_with_serveops(name, device):
    workload, baseline = EAGER_BASELINES[name]
    if device.kind not in baseline.devices:
        pytest.skip(f"the baseline runs only on {baseline.devices}")
    verify_baseline(workload, baseline, device, create_input(workload, device))


def test_sample_follows_distribution_in_every_edge_case(device):
    workloads = [
        workload
        for workload in WORKLOADS.values()
        if workload.op == "sample" and workload.is_edge_case
    ]
    assert workloads
    for workload in workloads:
        if workload.is_supported(device.kind):
            baseline = Baseline("serveops", workload.function)
            verify_baseline(workload, baseline, device, create_input(workload, device))


def create_sampler(temperature, top_k):
    return lambda inputs: torch_sampling.sample(inputs.logits, temperature, top_k, 1.0)


def mutate_logprobs(field_index, mutate_field):
    def compute_logprobs(*arguments):
        results = list(torch_sampling.top_logprobs(*arguments))
        results[field_index] = mutate_field(results[field_index])
        return results

    return compute_logprobs


WRONG_BASELINES = {
    "argmin": ("sample unfiltered", lambda inputs: inputs.logits.argmin(-1)),
    "uniform": ("sample unfiltered", create_sampler(1e6, 0)),
    "wrong temperature": ("sample unfiltered", create_sampler(0.7, 0)),
    "random for greedy": ("sample greedy", create_sampler(1.0, 2)),
    "argmax for top-p": ("sample top-p 0.9", create_sampler(0, 0)),
    "no top-p": ("sample top-p 0.9", create_sampler(1.0, 0)),
    "no top-p on model logits": ("sample top-p 0.9, model logits", create_sampler(1.0, 0)),
    "top-k without top-p": ("sample top-k 50, top-p 0.9", create_sampler(1.0, 50)),
    "no bitmask": ("sample bitmask of 1%", create_sampler(1.0, 50)),
    "token outside the mask": ("sampling_mask top-k 50", create_sampler(1.0, 100)),
    "ranks from 0": ("top_logprobs k = 20, no filter", mutate_logprobs(1, lambda ranks: ranks - 1)),
    "ids reversed": ("top_logprobs k = 20, no filter", mutate_logprobs(2, lambda ids: ids.flip(1))),
    "no penalties": ("apply_penalties_ 2k of history", lambda logits, *history: logits),
}


@pytest.mark.parametrize("defect", WRONG_BASELINES)
def test_verify_baseline_rejects_wrong_result(defect, device):
    name, function = WRONG_BASELINES[defect]
    workload = WORKLOADS[f"{name}, float32, batch 1"]
    with pytest.raises(AssertionError, match="disagree"):
        verify_baseline(
            workload, Baseline(defect, function), device, create_input(workload, device)
        )


@pytest.mark.parametrize("mode", ["joint", "truncate_top_p"])
def test_mode_workload_rejects_sampler_that_ignores_the_mode(mode, device):
    workload = WORKLOADS[f"sample top-p 0.9, {mode}, float32, batch 1"]
    # Token 0 has probability 0.51 if joint (default 1), and 0.95 if truncated (default 0.51).
    settings = Settings(top_k=2, top_p=0.5) if mode == "joint" else Settings(top_p=0.42)
    (inputs,) = create_input(workload, device)
    logits = torch.tensor([[0.4, 0.39, 0.2, 0.01]], device=device.device).log()
    inputs = replace(
        inputs, logits=logits, masked_logits=logits, settings=settings, keywords=settings._asdict()
    )
    (default_mode,) = workload.baselines
    verify_baseline(workload, default_mode, device, (inputs,))
    with pytest.raises(AssertionError, match="disagree"):
        verify_baseline(
            replace(workload, function=default_mode.function), default_mode, device, (inputs,)
        )


def test_measure_workload_reports_wrong_baseline_and_times_the_rest(device):
    workload = WORKLOADS["shuffle_rows 64 x 152064"]
    identity_baseline = Baseline(
        "identity", lambda x, seed: (x, torch.arange(x.shape[1], device=x.device)[None])
    )
    result = measure_workload(
        workload, device, [identity_baseline, replace(workload.baselines[0], name="correct")]
    )
    assert [baseline["name"] for baseline in result["peers"]] == ["correct"]
    assert [failure.split(": ")[1] for failure in result["failures"]] == ["identity"]


def test_bench_records_failing_workload_and_times_the_rest(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("serveops.gather_last_token", lambda *arguments: 1 / 0)
    options = ["--no-peers", f"--device={device.device}", f"--json={tmp_path / 'run.json'}"]
    assert main(["bench", "gather_last_token", "256 ids", *options]) == 1
    run = json.loads((tmp_path / "run.json").read_text())
    assert [result["op"] for result in run["results"]] == ["get_masked_input_and_mask"]
    (failure,) = run["failures"]
    assert "gather_last_token" in failure
    assert "ZeroDivisionError" in capsys.readouterr().err


def count_nucleus(logits):
    return (logits.double().softmax(1).sort(descending=True).values.cumsum(1) < 0.9).sum(1)


def test_create_model_logits_keeps_values_and_nucleus_size(logits_path):
    original_logits = torch.tensor(model_logits.compute_logits())
    widened_logits = model_logits.create_model_logits(4, 152_064)
    assert widened_logits.shape == (4, 152_064)
    assert logits_path.exists()
    # The maximum absolute error for each pair of a widened row and an original row.
    errors = (widened_logits[:, None, :49_152] - original_logits).abs().amax(2)
    assert errors.amin(0).max() <= 0.126
    ratios = count_nucleus(widened_logits) / count_nucleus(original_logits)
    assert ((ratios > 0.9) & (ratios < 1.5)).all()


def test_top_p_suite_skips_model_logits_when_model_is_unavailable(
    device, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(model_logits, "compute_logits", COMPUTE_LOGITS)
    monkeypatch.setattr(model_logits, "MODEL", str(tmp_path / "missing" / "model"))
    arguments = [
        "0.95",
        "--suite=top-p",
        "--no-peers",
        "--scale=0.002",
        f"--device={device.device}",
    ]
    assert main(["bench", *arguments]) == 0
    output, errors = capsys.readouterr()
    assert "| top-p 0.95, float32 |" in output
    assert "model logits" not in output
    assert f"Copy {model_logits.get_logits_path()}" in errors


def test_compute_logits_returns_256_rows_from_a_transformers_model(tmp_path, monkeypatch):
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(model_logits, "MODEL", str(tmp_path))
    logits = COMPUTE_LOGITS()
    assert logits.shape == (256, 384)
    assert len(np.unique(logits, axis=0)) == 256


def test_bench_show_prints_the_table_of_the_saved_run(device, tmp_path, capsys):
    run_path, copy_path, chart_path = (tmp_path / name for name in ("a.json", "b.json", "c.png"))
    assert main(["bench", "1 image in 1k", f"--device={device.device}", f"--json={run_path}"]) == 0
    table = capsys.readouterr().out
    assert "| `mrope_positions` | 1 image in 1k |" in table
    baselines = json.loads(run_path.read_text())["results"][0]["peers"]
    assert [baseline["name"] for baseline in baselines] == ["transformers", "NumPy"]
    assert (
        main(["bench", f"--show={run_path}", f"--chart={chart_path}", f"--json={copy_path}"]) == 0
    )
    assert capsys.readouterr().out == table
    assert chart_path.read_bytes().startswith(b"\x89PNG")
    assert copy_path.read_text() == run_path.read_text()


@pytest.mark.parametrize(
    ("arguments", "cause", "hint"),
    [
        ("--device gpu", "no device 'gpu'", "Use --device c"),
        ("--device cuda:99", "no device 'cuda:99'", "Use --device c"),
        ("--device meta", "no device 'meta'", "Use --device c"),
        ("nothing", "no workload matches", "part of an op's name"),
        ("--json missing/run.json", "directory does not exist", "Create it"),
        ("--show missing.json", "No such file", "--json FILE"),
        ("--show .", "Is a directory", "--json FILE"),
        ("--show chart.png", "not a benchmark run", "--json FILE"),
        ("--show list.json", "not a benchmark run", "--json FILE"),
        ("--show prefill.json", "not a benchmark run", "--json FILE"),
    ],
)
def test_bench_prints_one_line_for_invalid_argument(
    arguments, cause, hint, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chart.png").write_bytes(b"\x89PNG")
    (tmp_path / "list.json").write_text("[]")
    (tmp_path / "prefill.json").write_text('{"results": [{"workload": "1 prompt"}]}')
    assert main(["bench", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert hint in line
