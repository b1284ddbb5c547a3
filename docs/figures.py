"""The manual's tables and chart, from the runs saved in docs/benchmarks."""

import json
from collections.abc import Callable
from pathlib import Path

from serveops.bench.report.chart import draw_chart
from serveops.bench.report.runs import Result, Run
from serveops.bench.report.tables import format_results, format_table
from serveops.cli.environment import format_versions
from serveops.integrations import vllm_bench

RUN_DIRECTORY = Path(__file__).resolve().parent / "benchmarks"
# The rows of docs/performance.md, as "<op> <workload>".
TOP_P_ROWS = (
    "sample top-p 0.9, model logits, float32",
    "sample top-p 0.9, model logits, bfloat16",
    "sample top-p 0.9, float32",
    "sample top-p 0.9, bfloat16",
    "sample top-p 0.9, joint, float32",
    "sample top-p 0.9, truncate_top_p, float32",
    "sampling_mask top-k 1,024, float32",
)
SAMPLING_ROWS = (
    "sample greedy, float32",
    "sample unfiltered, float32",
    "sample unfiltered, bfloat16",
    "sample top-k 50, top-p 0.9, float32",
    "sample top-k 50, top-p 0.9, bfloat16",
    "top_logprobs k = 20, no filter, float32",
    "adjust_logits 2k of history, bfloat16",
    "apply_penalties_ 128k of history, float32",
)
OTHER_ROWS = (
    "pack_step 256 decodes",
    "append_tokens_ 256 slots",
    "mrope_positions 8 images in 8k",
    "remove_padding 64 rows of up to 8k",
    "batch_gather fp16 [32, 4096, 4096], 1024 each",
    "vocab_parallel_embedding 256 tokens, bf16 x 4096",
)
CPU_ROWS = (
    "sample greedy, float32",
    "sample top-k 50, top-p 0.9, float32",
    "sample top-p 0.9, model logits, float32",
    "sample top-p 0.9, float32",
)
PADDLE_ROWS = ("get_padding_offset", "sample")


def read_run(name: str) -> Run:
    return dict(json.loads((RUN_DIRECTORY / f"{name}.json").read_text()))


def draw_charts() -> None:
    draw_chart(read_run("h200"), RUN_DIRECTORY / "h200.png")


def format_rows(run_name: str, row_names: tuple[str, ...], *columns: str) -> str:
    results = [
        result
        for name in row_names
        for result in read_run(run_name)["results"]
        if name == f"{result['op']} {result.get('workload', '')}".strip()
    ]
    return format_results(results, columns)


def format_prefill_row(result: Result) -> dict[str, str]:
    positions, prefill_ms = result["positions"], result["prefill"]["transformers_ms"]
    saved_ms = positions["transformers_ms"] - positions["patched_ms"]
    return {
        "Workload": result["workload"],
        "Positions ms": f"{positions['transformers_ms']:.3g}",
        "Patched positions ms": f"{positions['patched_ms']:.3g}",
        "Prefill ms": f"{prefill_ms:.3g}",
        "Saved": f"{saved_ms / prefill_ms:.0%}",
    }


def format_performance_tables() -> dict[str, str]:
    graph_columns = "Graph us", "Graph speedup", "Graph baseline"
    eager_columns = "Eager us", "Eager speedup", "Eager baseline"
    return {
        "<!-- top-p -->": format_rows(
            "h200", TOP_P_ROWS, "Batch", *graph_columns, *eager_columns[:2]
        ),
        "<!-- sampling -->": format_rows(
            "h200", SAMPLING_ROWS, "Batch", *graph_columns, *eager_columns[:2]
        ),
        "<!-- other ops -->": format_rows("h200", OTHER_ROWS, *graph_columns, *eager_columns),
        "<!-- prefill -->": format_table(
            map(format_prefill_row, read_run("h200-prefill")["results"])
        ),
        "<!-- cpu -->": format_rows("cpu", CPU_ROWS, "Batch", *eager_columns),
        "<!-- paddle -->": format_rows("paddle", PADDLE_ROWS),
        "<!-- machines -->": format_table(
            {"File": f"`{name}.json`", "Machine": format_versions(read_run(name)["machine"])}
            for name in ("h200", "cpu", "paddle")
        ),
    }


def format_shard_tables() -> dict[str, str]:
    results = [row for row in read_run("h200")["results"] if row["op"].startswith("distributed.")]
    return {
        "<!-- one rank -->": format_results(results, ["Batch", "Graph us", "Graph speedup"]),
    }


def format_lm_head_tables() -> dict[str, str]:
    engine_table = format_vllm_runs(
        lambda run: run["has_quantized_head"], "vllm", "serveops", "lm_head"
    )
    return {"<!-- vllm -->": engine_table} | {
        f"<!-- {run_name} -->": format_results(
            [row for row in read_run(run_name)["results"] if row["op"] == "lm_head"],
            ["Batch", f"{mode} us", f"{mode} speedup"],
        )
        for run_name, mode in (("h200", "Graph"), ("cpu", "Eager"))
    }


def format_example_engine_tables() -> dict[str, str]:
    rows = (
        {
            "Requests": str(run["requests"]),
            "Ops": run["ops"],
            "Tokens per second": f"{run['tokens_per_second']:,}",
            "Non-model time, us": f"{run['outside_model_us']:,.0f}",
            "Fraction of step time": f"{run['outside_model_us'] / run['step_us']:.1%}",
        }
        for run in read_run("h200-engine")["engine"]
    )
    return {"<!-- engine -->": format_table(rows)}


def format_vllm_runs(is_selected: Callable[[Run], bool], *column_prefixes: str) -> str:
    """Returns a table of the selected runs, with the columns that match `column_prefixes`."""
    return format_table(
        {
            "Engine": run["engine"],
            **{
                column: cell
                for column, cell in vllm_bench.format_result(result).items()
                if column.startswith(("Settings", "Requests", *column_prefixes))
            },
        }
        for run in filter(is_selected, read_run("vllm")["runs"])
        for result in run["results"]
    )


def format_vllm_tables() -> dict[str, str]:
    return {
        "<!-- vllm -->": format_vllm_runs(
            lambda run: not run["has_drafts"] and not run["has_quantized_head"],
            *("vllm", "serveops", "no sampling"),
        ),
        "<!-- drafts -->": format_vllm_runs(
            lambda run: run["has_drafts"] and not run["has_quantized_head"],
            *("serveops /", "Accepted length", "Step"),
        ),
    }


# For each page, a function that maps the marker line above each table to the table.
TABLES = {
    "docs/performance.md": format_performance_tables,
    "docs/distributed.md": format_shard_tables,
    "docs/lm-head.md": format_lm_head_tables,
    "docs/step.md": format_example_engine_tables,
    "docs/vllm.md": format_vllm_tables,
}
