"""`vllm_bench`, and the vLLM baseline of `serveops bench`."""

import itertools
import json
from unittest import mock

import pytest
import torch

import serveops
from serveops.bench.baselines import vllm_sampling
from serveops.bench.distribution_check import follows_distribution
from serveops.bench.sampler_input import SAMPLE_COUNT, SamplerInput, Settings
from serveops.integrations import vllm_bench
from tests.vllm.engine.engines import format_cpu_options, generate_tokens, get_runner, stop_engines


@pytest.fixture
def run_benchmark(tiny_model, tmp_path, monkeypatch):
    start_engine, engines = vllm_bench._start_engine, []

    def start_and_record_engine(options):
        engines.append(start_engine(options))
        return engines[-1]

    def run_and_read_result(*options):
        stop_engines()
        path = tmp_path / "run.json"
        common_options = ["--skip-tokenizer-init", "--requests=1", "--repeats=6", f"--json={path}"]
        vllm_bench.main([f"--model={tiny_model}", *format_cpu_options(), *common_options, *options])
        [result] = json.loads(path.read_text())["results"]
        return engines[-1], result

    monkeypatch.setattr(vllm_bench, "_start_engine", start_and_record_engine)
    yield run_and_read_result
    for llm in engines:
        llm.llm_engine.engine_core.shutdown()


def test_benchmark_reports_each_sampler_and_rescales_dummy_head(run_benchmark, capsys):
    llm, result = run_benchmark("--settings=top-p", "--tokens=1", "--load-format=dummy")
    repeat_counts = {name: len(rates) for name, rates in result["rates"].items()}
    assert repeat_counts == {"vllm": 6, "serveops": 6, "no sampling": 6}
    assert "| top-p | 1 |" in capsys.readouterr().out
    runner, deviations = get_runner(llm), []
    runner.model.logits_processor.register_forward_hook(
        lambda module, inputs, logits: deviations.append(logits.std().item())
    )
    llm.generate({"prompt_token_ids": [1, 2]}, use_tqdm=False)
    assert deviations[0] == pytest.approx(vllm_bench.DUMMY_LOGIT_DEVIATION, rel=0.4)


def test_benchmark_reports_drafts_and_lm_head(run_benchmark, tiny_model, capsys, monkeypatch):
    """`tiny_model` is both target and draft model, so every draft with shared noise is accepted."""
    monkeypatch.setenv("SERVEOPS_VLLM_LM_HEAD", "1")
    speculative_config = json.dumps({"model": tiny_model, "num_speculative_tokens": 1})
    llm, result = run_benchmark(
        "--settings=unscaled",
        "--tokens=3",
        "--load-format=dummy",
        f"--speculative-config={speculative_config}",
    )
    assert 1 <= result["accepted_lengths"]["vllm"] < result["accepted_lengths"]["serveops"] == 2
    assert "| Accepted length, serveops | Step (ms), serveops |" in capsys.readouterr().out
    # After the prefill, one step verifies the draft.
    rate, step_time = result["rates"]["serveops"][0], result["step_milliseconds"]["serveops"][0]
    assert 0 < step_time < 1000 * 3 / rate
    assert list(result["rates"]) == ["vllm", "serveops", "lm_head"]
    check_draft_graphs_follow_sampler(llm)
    check_only_lm_head_column_calls_lm_head(llm, monkeypatch)


def check_only_lm_head_column_calls_lm_head(llm, monkeypatch):
    lm_head = mock.Mock(wraps=serveops.lm_head)
    monkeypatch.setattr(serveops, "lm_head", lm_head)
    for name, expected_count in (("vllm", 0), ("serveops", 0), ("lm_head", 2)):
        llm.collective_rpc("select_sampler", args=(name,))
        generate_tokens(llm, [({"prompt_token_ids": [1, 2]}, {})], 1)
        assert lm_head.call_count == expected_count


def check_draft_graphs_follow_sampler(llm):
    """Checks that `select_sampler` restores each sampler's draft graphs.

    The CPU captures no graphs, so strings replace them.
    """
    speculator = get_runner(llm).speculator
    manager = speculator.prefill_cudagraph_manager
    captured_names = iter(["serveops", "lm_head", "vllm fp8 head"])
    llm.collective_rpc("select_sampler", args=("vllm",))
    manager.graphs["batch"] = "vllm"
    speculator.capture = lambda: manager.graphs.setdefault("batch", next(captured_names))
    for name in ("serveops", "serveops", "lm_head", "vllm", "vllm fp8 head", "serveops", "lm_head"):
        llm.collective_rpc("select_sampler", args=(name,))
        assert manager.graphs == {"batch": name}
    manager.graphs = {}


@pytest.mark.parametrize(
    ("value_count", "expected_interval"), [(6, (1, 6)), (9, (2, 8)), (20, (6, 15))]
)
def test_compute_median_and_interval_matches_sign_test(value_count, expected_interval):
    values = range(value_count, 0, -1)
    assert vllm_bench.compute_median_and_interval(values) == (
        (value_count + 1) / 2,
        *expected_interval,
    )


@pytest.fixture
def logits(monkeypatch):
    import tests.vllm.engine.worker  # noqa: F401 (The import patches vLLM for the CPU.)

    # The baseline sets this variable.
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")
    return torch.randn(2, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("settings", [Settings(0.0), Settings(1.0, 10, 0.9, 0.3)], ids=str)
def test_sample_baseline_follows_distribution(logits, settings):
    steps = (torch.full((2,), step) for step in itertools.count())
    inputs = SamplerInput(logits, logits, torch.arange(2), steps, settings, {})
    sample = vllm_sampling.SAMPLE.create_function((inputs,))
    tokens = torch.stack([sample(inputs) for _ in range(SAMPLE_COUNT // 2)])
    assert follows_distribution(tokens, inputs)


def test_logprobs_baseline_matches_top_logprobs(logits):
    arguments = (logits, logits.argmax(1), 3, 10, 0.9)
    actual = vllm_sampling.TOP_LOGPROBS.create_function(arguments)(*arguments)
    expected = serveops.top_logprobs(*arguments[:3], top_k=10, top_p=0.9)
    torch.testing.assert_close(actual, tuple(expected))


@pytest.mark.parametrize("is_in_place", [False, True])
def test_penalties_baseline_matches_apply_penalties(logits, is_in_place):
    history = torch.tensor([[1, 2, 2], [5, 5, 6]]), torch.tensor([1, 1]), torch.tensor([3, 3])
    penalties = {"repetition": 1.5, "frequency": 0.25}
    baseline = vllm_sampling.create_penalty_baseline(penalties, is_in_place).create_function(
        (logits, *history)
    )
    expected = serveops.apply_penalties_(logits.clone(), *history, **penalties)
    torch.testing.assert_close(baseline(logits, *history), expected)
