"""Markdown tables of results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from serveops.bench.report.runs import Result, find_fastest_baseline


def format_measurement(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 30 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"


def format_table(rows: Iterable[dict[str, str]]) -> str:
    """Formats `rows` as a Markdown table, without the columns that are empty in every row."""
    rows = list(rows)
    header = [name for name in rows[0] if any(row[name].strip("-/ ") for row in rows)]
    body = ([row[name] for name in header] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def format_results(results: list[Result], columns: Sequence[str] = ()) -> str:
    """Formats `results` with one row per workload, whose batch sizes share a cell.

    `columns` defaults to all columns.
    """
    if "empty_op_us" in results[0]:
        return format_table(map(_format_paddle_row, results))
    groups = defaultdict(list)
    for result in results:
        groups[result["op"], result["workload"]].append(_format_cells(result))
    rows = []
    for (op, workload), group in groups.items():
        rows.append(row := {"Op": f"`{op}`", "Workload": workload})
        for name in columns or group[0]:
            values = [cells[name] for cells in group]
            row[name] = " / ".join(values[:1] if len(set(values)) == 1 else values)
    return format_table(rows)


def _format_cells(result: Result) -> dict[str, str]:
    timing, cells = result["ours"], {"Batch": str(result.get("batch") or "-")}
    for label, metric in (("Eager", "eager_us"), ("Graph", "graph_us")):
        baseline_us, baseline_name = find_fastest_baseline(result, metric)
        cells[f"{label} us"] = format_measurement(timing.get(metric))
        cells[f"{label} speedup"] = format_measurement(baseline_us and baseline_us / timing[metric])
        cells[f"{label} baseline"] = baseline_name
    for library in ("FlashInfer", "vLLM"):
        library_us, _ = find_fastest_baseline(result, "graph_us", library)
        cells[f"{library} graph us"] = format_measurement(library_us)
    bandwidth = result.get("uncached_bytes", 0) / timing.get("graph_us", timing["eager_us"]) / 1e3
    cells["GB/s"] = format_measurement(bandwidth or None)
    cells["Extra KiB"] = f"{timing['extra_bytes'] / 1024:,.0f}" if "extra_bytes" in timing else "-"
    return cells


def _format_paddle_row(result: Result) -> dict[str, str]:
    return {
        "Op": f"`{result['op']}`",
        "Results": str(result["outputs"]),
        "Eager us": format_measurement(result["eager_us"]),
        "Empty op us": format_measurement(result["empty_op_us"]),
        "Ratio": format_measurement(result["eager_us"] / result["empty_op_us"]),
        "Empty op us, serveops loaded": format_measurement(result["empty_op_after_loading_us"]),
    }
