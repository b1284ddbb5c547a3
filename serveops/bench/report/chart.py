"""A bar chart of speedups."""

from pathlib import Path

from serveops.bench.report.runs import ResultKey, Run, find_fastest_baseline, get_result_key
from serveops.bench.report.tables import format_measurement

_HEADLINE_KEYS: list[ResultKey] = [
    ("sample", "unfiltered, float32", 64),
    ("sample", "unfiltered, bfloat16", 64),
    ("sample", "top-k 50, top-p 0.9, float32", 64),
    ("sample", "top-p 0.9, model logits, float32", 64),
    ("sample", "top-p 0.9, float32", 64),
    ("top_logprobs", "k = 20, no filter, float32", 64),
    ("adjust_logits", "2k of history, float32", 64),
    ("apply_penalties_", "128k of history, float32", 64),
    ("remove_padding", "bf16 [8, 4096, 1024]", 0),
    ("batch_gather", "fp16 [32, 4096, 4096], 1024 each", 0),
]


def _format_label(op: str, workload: str, batch_size: int) -> str:
    return f"{op}\n{workload}" + f", batch {batch_size}" * bool(batch_size)


def draw_chart(run: Run, path: Path) -> None:
    """Draws the headline workloads, or the first ten of a run that has none of them."""
    from matplotlib.figure import Figure

    results = {get_result_key(result): result for result in run["results"] if result.get("peers")}
    keys = [key for key in _HEADLINE_KEYS if key in results] or list(results)[:10]
    figure = Figure(figsize=(9, 1.3 + 0.5 * len(keys)), layout="constrained")
    axes = figure.subplots()
    for bar_offset, metric, legend in (
        (-0.2, "eager_us", "eager"),
        (0.2, "graph_us", "in a CUDA graph"),
    ):
        positions, widths = [], []
        for index, key in enumerate(keys):
            baseline_us, baseline_name = find_fastest_baseline(results[key], metric)
            if baseline_us:
                speedup = baseline_us / results[key]["ours"][metric]
                positions.append(index + bar_offset)
                widths.append(speedup - 1)  # Bars start at 1, so a loss extends to the left.
                label = f" {format_measurement(speedup)}x  {baseline_name}"
                axes.text(max(speedup, 1), index + bar_offset, label, verticalalignment="center")
        if positions:
            axes.barh(positions, widths, 0.4, 1, label=legend)
    axes.set_yticks(range(len(keys)), [_format_label(*key) for key in keys])
    axes.set(xscale="log", ylim=(len(keys) - 0.4, -0.6), xticks=[])
    axes.set_xlim(right=2 * axes.get_xlim()[1] ** 1.1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)
    figure.suptitle(f"Speedup over the fastest baseline, {run['machine']['device']} (log scale)")
    figure.legend(loc="outside lower right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
