"""Tokens per second of one vLLM engine with vLLM's sampler, with serveops's, and with no sampling.

Run it as `python -m serveops.integrations.vllm_bench --model MODEL`, with any of vLLM's options.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import serveops
from serveops.core.broken_pipe import exit_on_broken_pipe
from serveops.integrations.vllm import patch_targets

_FILTERED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
SETTINGS: dict[str, dict[str, Any]] = {
    "top-k-top-p": _FILTERED,
    "top-p": {"temperature": 0.8, "top_p": 0.95},
    "temperature": {"temperature": 0.8},
    "unscaled": {"temperature": 1.0},
    "greedy": {"temperature": 0.0},
    "logprobs": {**_FILTERED, "logprobs": 5},
    "penalties": {**_FILTERED, "repetition_penalty": 1.1},
}
WORKER_EXTENSION = "serveops.integrations.vllm.benchmark_worker.WorkerExtension"
RANDOM_PROMPT_LENGTH = 32
# With fewer repeats, no confidence interval of the median reaches 95%.
MIN_REPEATS = 6
# vLLM's dummy weights give nearly equal logits, of which top-p would keep almost all.
DUMMY_LOGIT_DEVIATION = 3.0


def compute_median_and_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """Returns the median of `values` and the bounds of its confidence interval.

    The interval comes from the sign test at 95% or more, which assumes no distribution.
    """
    sorted_values, value_count = sorted(values), len(values)
    tail_probabilities = np.cumsum(
        [math.comb(value_count, rank) / 2**value_count for rank in range(value_count)]
    )
    excluded_count = int((tail_probabilities <= 0.025).sum()) - 1
    return (
        statistics.median(sorted_values),
        sorted_values[excluded_count],
        sorted_values[-1 - excluded_count],
    )


def read_counters(llm: Any) -> np.ndarray:
    """Returns the totals of decode seconds, decode steps, verifications and accepted drafts.

    Each is a sum over requests. vLLM records one inter-token latency for each step of a request
    after its prefill, however many tokens the step accepts.
    """
    metrics = llm.get_metrics()
    return np.array(
        [
            sum(getattr(metric, field) for metric in metrics if metric.name == name)
            for name, field in (
                ("vllm:inter_token_latency_seconds", "sum"),
                ("vllm:inter_token_latency_seconds", "count"),
                ("vllm:spec_decode_num_drafts", "value"),
                ("vllm:spec_decode_num_accepted_tokens", "value"),
            )
        ]
    )


def create_prompts(llm: Any, texts: list[str], prompt_count: int, round_index: int) -> list[Any]:
    """Returns the next `prompt_count` of `texts` as chat turns, or random ids without `texts`."""
    if not texts:
        generator, shape = np.random.default_rng(round_index), (prompt_count, RANDOM_PROMPT_LENGTH)
        prompt_ids = generator.integers(llm.model_config.get_vocab_size(), size=shape).tolist()
        return [{"prompt_token_ids": token_ids} for token_ids in prompt_ids]
    tokenizer, prompts = llm.get_tokenizer(), []
    for index in range(round_index * prompt_count, (round_index + 1) * prompt_count):
        text = texts[index % len(texts)]
        if getattr(tokenizer, "chat_template", None):
            messages = [{"role": "user", "content": text}]
            ids = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=True, return_dict=False
            )
        else:
            ids = tokenizer.encode(text)
        prompts.append({"prompt_token_ids": ids})
    return prompts


def measure_samplers(
    llm: Any,
    sampler_names: list[str],
    settings_name: str,
    request_count: int,
    options: argparse.Namespace,
) -> dict[str, Any]:
    """Runs every sampler in each round, in rotating order. Round 0 is a warm-up."""
    from vllm import SamplingParams

    texts = options.prompts.read_text().splitlines() if options.prompts else []
    texts = [text for text in texts if text.strip()]
    token_rates: dict[str, list[float]] = {sampler_name: [] for sampler_name in sampler_names}
    step_times: dict[str, list[float]] = {sampler_name: [] for sampler_name in sampler_names}
    draft_counts = {sampler_name: np.zeros(2) for sampler_name in sampler_names}
    for round_index in range(options.repeats + 1):
        params = SamplingParams(
            max_tokens=options.tokens if round_index else min(options.tokens, 8),
            ignore_eos=True,
            detokenize=not options.skip_tokenizer_init,
            **SETTINGS[settings_name],
        )
        prompts = create_prompts(llm, texts, request_count, round_index)
        for sampler_name in np.roll(sampler_names, round_index).tolist():
            llm.collective_rpc("select_sampler", args=(sampler_name,))
            llm.reset_prefix_cache()
            initial_counters, start_time = read_counters(llm), time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            elapsed_seconds = time.perf_counter() - start_time
            if round_index:
                token_rates[sampler_name].append(request_count * options.tokens / elapsed_seconds)
                decode_seconds, step_count, *draft_deltas = read_counters(llm) - initial_counters
                if step_count:
                    step_times[sampler_name].append(1000 * decode_seconds / step_count)
                draft_counts[sampler_name] += draft_deltas
    accepted_lengths = {
        sampler_name: 1 + accepted_count / verification_count
        for sampler_name, (verification_count, accepted_count) in draft_counts.items()
        if verification_count
    }
    return {
        "settings": settings_name,
        "requests": request_count,
        "rates": token_rates,
        "step_milliseconds": step_times,
        "accepted_lengths": accepted_lengths,
    }


def format_result(result: dict[str, Any]) -> dict[str, str]:
    """Returns a table row: each sampler's median, the speedups, and the draft statistics."""
    token_rates = result["rates"]
    row = {"Settings": result["settings"], "Requests": str(result["requests"])}
    row |= {name: f"{statistics.median(values):,.0f}" for name, values in token_rates.items()}
    compared_sampler = "lm_head" if "lm_head" in token_rates else "serveops"
    for name, baseline_rates in token_rates.items():
        if name != compared_sampler:
            ratios = np.divide(token_rates[compared_sampler], baseline_rates).tolist()
            ratio_text = "{:.2f} ({:.2f} to {:.2f})".format(*compute_median_and_interval(ratios))
            row[f"{compared_sampler} / {name} (95%)"] = ratio_text
    for name, accepted_length in result.get("accepted_lengths", {}).items():
        row[f"Accepted length, {name}"] = f"{accepted_length:.2f}"
        row[f"Step (ms), {name}"] = f"{statistics.median(result['step_milliseconds'][name]):.2f}"
    return row


def _print_table(rows: list[dict[str, str]]) -> None:
    columns = list({column: None for row in rows for column in row})
    body = ([row.get(column, "-") for column in columns] for row in rows)
    for cells in (columns, ["---"] * len(columns), *body):
        print("|", " | ".join(cells), "|")


def _create_parser() -> argparse.ArgumentParser:
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
    add_argument = parser.add_argument
    add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    add_argument("--requests", nargs="+", type=int, default=[1, 64, 256], help="the batch sizes")
    add_argument("--tokens", type=int, default=96, help="the length of each reply")
    add_argument(
        "--repeats",
        type=int,
        default=12,
        help="a multiple of 6 runs each sampler first equally often",
    )
    add_argument("--prompts", type=Path, help="a file with one prompt a line; default: random ids")
    add_argument("--fp8-head", action="store_true", help="also time vLLM with its FP8 LM head")
    add_argument("--json", type=Path, help="write every measurement to this file")
    return parser


def _start_engine(options: argparse.Namespace) -> Any:
    from vllm import LLM, EngineArgs, SamplingParams

    options.worker_extension_cls = WORKER_EXTENSION
    # `vllm serve` collects statistics by default, and they hold the accepted length.
    options.disable_log_stats = False
    has_dummy_weights = options.load_format == "dummy"
    if has_dummy_weights:
        options.hf_overrides = {**options.hf_overrides, "tie_word_embeddings": False}
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(options))
    if has_dummy_weights:
        llm.collective_rpc("randomize_lm_head", args=(DUMMY_LOGIT_DEVIATION,))
        params = SamplingParams(max_tokens=1, detokenize=False)
        llm.generate(create_prompts(llm, [], 1, 0), params, use_tqdm=False)
    return llm


@exit_on_broken_pipe()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = _create_parser()
    options = parser.parse_args(arguments)
    if options.repeats < MIN_REPEATS:
        parser.error(f"--repeats must be at least {MIN_REPEATS}, got {options.repeats}")
    if cause := patch_targets.get_sampler_incompatibility():
        parser.error(f"serveops cannot sample for this vLLM: {cause}")
    llm = _start_engine(options)
    engine_features = llm.collective_rpc("describe_sampling")[-1]
    if cause := engine_features.pop("fallback_cause"):
        parser.error(f"serveops cannot sample for this engine: {cause}")

    sampler_names = ["vllm", "serveops"]
    if engine_features["has_quantized_head"]:
        sampler_names.append("lm_head")
    elif not engine_features["has_drafts"]:  # A constant token would match every draft.
        sampler_names.append("no sampling")
    if options.fp8_head:
        llm.collective_rpc("create_fp8_heads")
        sampler_names.append("vllm fp8 head")
    results: list[dict[str, Any]] = []
    report = {
        "model": options.model,
        "load_format": options.load_format,
        "vllm": patch_targets.get_version(),
        "serveops": serveops.__version__,
        "tokens": options.tokens,
        **engine_features,
        "results": results,
    }
    for settings_name in options.settings:
        for request_count in options.requests:
            results.append(
                measure_samplers(llm, sampler_names, settings_name, request_count, options)
            )
            if options.json:
                options.json.write_text(json.dumps(report, indent=1))
    uses_flashinfer = engine_features["uses_flashinfer"]
    print(f"Median tokens a second. vLLM's FlashInfer sampler is on: {uses_flashinfer}\n")
    _print_table(list(map(format_result, results)))


if __name__ == "__main__":
    main()
