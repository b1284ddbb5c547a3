import functools
import json
import os

import pytest
import torch
from vllm import LLM, SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

import serveops

RELEASE_ONLY = pytest.mark.skipif(
    not os.environ.get("SERVEOPS_TEST_RELEASE"), reason="slow; `make test-release` runs it"
)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 16,
    "block_size": 32,
    "kv_cache_memory_bytes": 64 << 20,
    "enable_prefix_caching": False,
    "worker_cls": "tests.vllm.engine.worker.Worker",
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"custom_ops": ["none"]},
}
NGRAM_DRAFTS = {
    "method": "ngram_gpu",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 2,
}
SEEDED_SETTINGS = {"seed": 5, "temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.01}


class OverwriteLogits(LogitsProcessor):
    """A user's processor: `extra_args={"set": (ids, value)}` gives those ids that logit."""

    def __init__(self, vllm_config, req_states):
        self.overwrites = {}

    def add_request(self, req_idx, sampling_params):
        self.overwrites[req_idx] = (sampling_params.extra_args or {}).get("set")
        return self.overwrites[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if overwrite := self.overwrites[slot]:
                logits[row, list(overwrite[0])] = overwrite[1]
        return logits


_running_engines = []


def stop_engines():
    """Shuts down every running engine.

    A garbage-collected engine would destroy the next engine's process groups.
    """
    while _running_engines:
        _running_engines.pop().llm_engine.engine_core.shutdown()


def start_engine(model=MODEL, **options):
    stop_engines()
    _running_engines.append(
        LLM(model, **{**CPU_OPTIONS, "skip_tokenizer_init": model != MODEL, **options})
    )
    return _running_engines[0]


def format_cpu_options():
    """Returns `CPU_OPTIONS` as command-line arguments."""
    return [
        f"--{'' if value else 'no-'}{name.replace('_', '-')}"
        if isinstance(value, bool)
        else f"--{name}={value if isinstance(value, str) else json.dumps(value)}"
        for name, value in CPU_OPTIONS.items()
    ]


def get_runner(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def record_token_counts(llm, monkeypatch):
    """Returns a list that receives each request's number of new tokens at each step."""
    runner, token_counts = get_runner(llm), []
    sample = runner.sample

    def sample_and_count_tokens(*arguments):
        results = sample(*arguments)
        token_counts.extend(results[1].tolist())
        return results

    monkeypatch.setattr(runner, "sample", sample_and_count_tokens)
    return token_counts


def generate_replies(llm, requests, max_tokens=6):
    """Runs `requests`, pairs of a prompt and its settings, as one batch. Returns the outputs."""
    prompts = [prompt for prompt, _ in requests]
    params = [SamplingParams(**{"max_tokens": max_tokens, **settings}) for _, settings in requests]
    return [reply.outputs[0] for reply in llm.generate(prompts, params, use_tqdm=False)]


def generate_tokens(llm, requests, max_tokens=6):
    return [list(reply.token_ids) for reply in generate_replies(llm, requests, max_tokens)]


@functools.cache
@torch.no_grad()
def sample_reference_tokens(reference_model, ids, token_count=6):
    """Returns the tokens of the `SEEDED_SETTINGS` request. `steps` is the last token's position."""
    ids, settings = list(ids), dict(SEEDED_SETTINGS)
    seed = settings.pop("seed")
    for _ in range(token_count):
        logits = reference_model(torch.tensor([ids]), logits_to_keep=1).logits[:, -1]
        ids += serveops.sample(logits, [seed], len(ids) - 1, **settings).tolist()
    return ids[-token_count:]
