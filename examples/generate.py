"""Answers prompts with a small serving engine.

    python examples/generate.py "What is the capital of France?" "Write a haiku about rain."

transformers supplies the decoder layers and torch the attention. The rest of a step is serveops:
see engine.py.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))

from examples.engine import Engine, Limits, Request
from examples.paged_model import PagedModel, QuantizedLinear
from serveops.builder.torch_libraries import get_best_device
from serveops.reference.gumbel_max import derive_row_seeds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Hi!",
    "What is the capital of France?",
    "Explain in two sentences why the sky is blue by day and red at sunset.",
]
BLOCK_SIZE = 16


def parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (AssertionError, RuntimeError) as error:
        raise argparse.ArgumentTypeError(str(error).splitlines()[0]) from None


def load_model(name: str, device: torch.device, block_count: int) -> tuple[PagedModel, list[int]]:
    """Returns the model with a cache of `block_count` blocks, and its stop ids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="sdpa"
    ).to(device)
    eos_ids = model.generation_config.eos_token_id
    return PagedModel(model, block_count, BLOCK_SIZE), [] if eos_ids is None else np.ravel(
        eos_ids
    ).tolist()


def encode_stop_sequences(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Encodes each of `texts` with and without a leading space, which changes its ids."""
    if "" in texts:
        raise ValueError(f"--stop must not be empty, got {texts}")
    variants = [prefix + text for text in texts for prefix in ("", " ")]
    return [tokenizer.encode(text, add_special_tokens=False) for text in variants]


def main(argv: Sequence[str] | None = None) -> list[str]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default=MODEL, help="a Llama-like chat model, or its directory")
    parser.add_argument("--device", type=parse_device, default=get_best_device())
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slots", type=int, default=8, help="requests that run at once")
    parser.add_argument("--chunk", type=int, default=64, help="prompt tokens in one step")
    parser.add_argument("--drafts", type=int, help="drafts in one step; 0, or 3 with --draft-model")
    parser.add_argument("--draft-model", help="drafts with this model instead of n-grams")
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="ends a reply; repeatable"
    )
    parser.add_argument(
        "--quantize-lm-head", action="store_true", help="reads an int8 copy of the LM head"
    )
    options = parser.parse_args(argv)
    if options.drafts is None:
        options.drafts = 3 if options.draft_model else 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    stop_sequences = encode_stop_sequences(tokenizer, options.stop)
    limits = Limits(
        slot_count=min(options.slots, len(prompts)),
        max_len=max(map(len, prompts)) + max(options.max_tokens, 0),
        chunk_size=options.chunk,
        draft_count=options.drafts,
        stop_sequences=max(len(stop_sequences), 1),
        stop_sequence_len=max(map(len, stop_sequences), default=1),
    )
    block_count = limits.slot_count * -(-limits.max_len // BLOCK_SIZE)
    model, stop_ids = load_model(options.model, options.device, block_count)
    draft_model = None
    if options.draft_model:
        draft_model, _ = load_model(options.draft_model, options.device, block_count)
    if options.quantize_lm_head:
        for paged_model in filter(None, (model, draft_model)):
            paged_model.head = QuantizedLinear(
                paged_model.head, k=min(max(options.top_k, 64), 1024)
            )
    requests = [
        Request(
            prompt,
            options.max_tokens,
            # As for a scalar seed of `sample`, so that nearby values of --seed share no noise.
            seed=derive_row_seeds(options.seed % 2**64, np.array([index])).item(),
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            stop_ids=stop_ids,
            stop_sequences=stop_sequences,
        )
        for index, prompt in enumerate(prompts)
    ]
    engine = Engine(model, limits, draft_model=draft_model)
    replies = [
        tokenizer.decode(reply.tokens, skip_special_tokens=True)
        for reply in engine.run_requests(requests)
    ]
    for prompt, reply in zip(options.prompts, replies, strict=True):
        print(f"> {prompt}\n{reply}\n")
    return replies


if __name__ == "__main__":
    try:
        main()
    except ValueError as error:
        sys.exit(str(error))
