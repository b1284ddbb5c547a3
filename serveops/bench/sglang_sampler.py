"""Times SGLang's `Sampler` beside the plugin's: `python -m serveops.bench.sglang_sampler`."""

import argparse
import itertools
import statistics
import time
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import Sampler as UpstreamSampler
from sglang.srt.runtime_context import get_context, get_parallel

from serveops.bench.logits import create_logits
from serveops.core.broken_pipe import exit_on_broken_pipe
from serveops.integrations.sglang.comparison import Request, make_sampling_info
from serveops.integrations.sglang.sampler import Sampler

_REQUESTS = {
    "greedy": Request(top_k=1),
    "no filter": Request(),
    "top-p 0.9": Request(top_p=0.9),
    "top-k 50, top-p 0.9": Request(top_k=50, top_p=0.9),
    "min-p 0.05": Request(min_p=0.05),
}


def time_samplers(
    samplers: list[Any], logits: torch.Tensor, sampling_info: Any, call_count: int
) -> list[float]:
    """Returns each sampler's median microseconds from an idle device to the finished tokens."""
    synchronize = torch.get_device_module(logits.device).synchronize
    positions = torch.zeros(len(logits), dtype=torch.int64, device=logits.device)
    output = LogitsProcessorOutput(next_token_logits=logits.clone())
    samples: list[list[float]] = [[] for _ in samplers]
    for _ in range(call_count):
        positions += 1
        for sampler, seconds in zip(samplers, samples, strict=True):
            output.next_token_logits.copy_(logits)  # SGLang overwrites the logits in place.
            synchronize()
            start = time.perf_counter()
            sampler(output, sampling_info, False, None, None, positions)
            synchronize()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds) * 1e6 for seconds in samples]


@exit_on_broken_pipe()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backend", choices=["flashinfer", "pytorch"], default="flashinfer")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--calls", type=int, default=101)
    options = parser.parse_args()
    get_context().override_server_args(sampling_backend=options.backend).install()
    # A sampler uses its process group only for grammars.
    with get_parallel().override(tp_group=SimpleNamespace(device_group=None, world_size=1)):
        samplers = [UpstreamSampler(), Sampler()]

    print("| Request | Seeded | Batch | SGLang us | serveops us | Speedup |\n" + "|---" * 6 + "|")
    for (name, request), is_seeded, batch_size in itertools.product(
        _REQUESTS.items(), (False, True), options.batch_sizes
    ):
        with torch.device(options.device):
            logits = create_logits("Zipf", batch_size, torch.float32)
        seeds = range(batch_size) if is_seeded else None
        sampling_info = make_sampling_info(
            [request] * batch_size, logits.shape[1], options.device, seeds
        )
        upstream_us, plugin_us = time_samplers(samplers, logits, sampling_info, options.calls)
        times = f"{upstream_us:.0f} | {plugin_us:.0f} | {upstream_us / plugin_us:.2f}"
        print(f"| {name} | {'yes' if is_seeded else 'no'} | {batch_size} | {times} |")


if __name__ == "__main__":
    main()
