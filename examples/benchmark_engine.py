"""Times the engine on a GPU, with serveops and with the same ops in plain torch.

    python examples/benchmark_engine.py > engine.json

The model has random weights in the sizes of Qwen2.5-0.5B. Every request has filters, penalties, a
logit bias and log-probabilities, and all are decoding during the timed steps.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))

import serveops
from examples.engine import Engine, Limits, Request
from examples.paged_model import PagedModel
from serveops.bench.baselines import torch_step

CONFIG = transformers.Qwen2Config(
    vocab_size=151_936,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=24,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
)
MAX_LEN, PROMPT_LEN, TIMED_STEPS = 512, 64, 64


def make_request(seed: int) -> Request:
    prompt = torch.randint(CONFIG.vocab_size, (PROMPT_LEN,)).tolist()
    settings: dict[str, Any] = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition": 1.05}
    return Request(prompt, MAX_LEN - PROMPT_LEN, seed, logit_bias={7: -1.0}, logprobs=5, **settings)


def measure_graph_times(engine: Engine) -> tuple[float, float]:
    """Returns the microseconds of a decode step and of its part outside the model, from events.

    Two graphs of the same model can differ by more than the other ops take, so their times cannot
    be subtracted. The events' own cost counts as outside the model.
    """
    events = []

    def record_event() -> None:
        events.append(torch.cuda.Event(enable_timing=True, external=True))
        events[-1].record()

    def wrap_with_events(function: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_events(*arguments: Any) -> Any:
            record_event()
            result = function(*arguments)
            record_event()
            return result

        return call_with_events

    paged_model, graph = engine.model, torch.cuda.CUDAGraph()
    timed_model: Any = wrap_with_events(paged_model)
    timed_model.head, timed_model.block_size = (
        wrap_with_events(paged_model.head),
        paged_model.block_size,
    )
    engine.model = timed_model
    with torch.cuda.graph(graph):
        wrap_with_events(engine.run_device_step)(engine.limits.slot_count, 1)
    step_us, outside_us = [], []
    for _ in range(15):
        graph.replay()
        graph.replay()  # Launched while the first replay runs, so it never waits for the host.
        torch.cuda.synchronize()
        intervals_us = [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]
        step_us.append(sum(intervals_us))
        outside_us.append(sum(intervals_us[::2]))
    return statistics.median(step_us), statistics.median(outside_us)


@torch.inference_mode()
def measure_engine(model: Any, request_count: int, ops: Any) -> dict[str, Any]:
    paged_model = PagedModel(model, block_count=request_count * MAX_LEN // 16)
    engine = Engine(paged_model, Limits(request_count, MAX_LEN, chunk_size=256), ops)
    replies = [engine.submit_request(make_request(seed)) for seed in range(request_count)]
    while not all(reply.tokens for reply in replies):
        engine.run_step()

    initial_token_count = sum(len(reply.tokens) for reply in replies)
    start_time = time.perf_counter()
    for _ in range(TIMED_STEPS):
        engine.run_step()
    seconds = time.perf_counter() - start_time
    token_count = sum(len(reply.tokens) for reply in replies) - initial_token_count
    step_us, outside_us = measure_graph_times(engine)
    if (engine.state.computed_lens == engine.state.total_lens).any():
        raise RuntimeError(f"a request reached MAX_LEN={MAX_LEN} during the timed steps")
    return {
        "requests": request_count,
        "ops": "serveops" if ops is serveops else "torch",
        "tokens_per_second": round(token_count / seconds),
        "step_us": round(step_us, 1),
        "outside_model_us": round(outside_us, 1),
    }


def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    results = [
        measure_engine(model, request_count, ops)
        for request_count in (1, 64, 256)
        for ops in (serveops, torch_step)
    ]
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    print(
        json.dumps({"chip": torch.cuda.get_device_name(), **versions, "engine": results}, indent=1)
    )


if __name__ == "__main__":
    main()
