"""Reads, writes and queries the JSON of a run."""

import json
from pathlib import Path
from typing import Any

# "machine" has the device and versions, "results" is a list of Result, and "failures" has a message
# for each workload that serveops itself could not run.
type Run = dict[str, Any]
type Result = dict[str, Any]  # One workload's timings.
type ResultKey = tuple[str, str, int]  # The op, the workload's name and the batch size.


def write_run(run: Run, path: Path) -> None:
    """Writes `run` to `path` as JSON, with one line for each result."""
    path.write_text(json.dumps(run).replace('{"op"', '\n{"op"') + "\n")


def read_runs(paths: list[Path]) -> Run:
    """Merges runs from one kind of device. A later run's result replaces an earlier run's."""
    runs = [json.loads(path.read_text()) for path in paths]
    results = {get_result_key(result): result for run in runs for result in run["results"]}
    failures = [failure for run in runs for failure in run.get("failures", [])]
    return {"machine": runs[0]["machine"], "failures": failures, "results": list(results.values())}


def get_result_key(result: Result) -> ResultKey:
    return result["op"], result.get("workload", ""), result.get("batch", 0)


def find_fastest_baseline(
    result: Result, metric: str, name_prefix: str = ""
) -> tuple[float | None, str]:
    """Returns the time and name of the fastest baseline in `result`.

    `metric` is "eager_us" or "graph_us".
    """
    timings = [
        (baseline[metric], baseline["name"])
        for baseline in result["peers"]
        if metric in baseline and baseline["name"].startswith(name_prefix)
    ]
    return min(timings, default=(None, "-"))
