"""Generates text with the embedding and the head split over the ranks, and gathers no logits.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py

To keep this short, every rank runs all decoder layers, with no KV cache. The ranks communicate by
NCCL on GPUs and gloo on CPUs. Rank 0 then checks the text against that of one process.
"""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import serveops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Write a haiku about rain."
PENALTIES: dict[str, Any] = {"repetition": 1.1}
FILTERS: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9}


class ShardedVocabLayers:
    """One rank's rows of a model's embedding and head."""

    def __init__(self, model: Any) -> None:
        rank, rank_count = dist.get_rank(), dist.get_world_size()
        vocab_size = model.config.vocab_size
        self.shard = serveops.VocabShard.of_rank(
            vocab_size, rank, rank_count, pad_to=64 * rank_count
        )
        local_ids = slice(self.shard.org_vocab_start_index, self.shard.org_vocab_end_index)
        self.table = model.get_input_embeddings().weight[local_ids]
        self.head = model.get_output_embeddings().weight[local_ids]

    def embed_tokens(self, ids: Tensor) -> Tensor:
        rows = serveops.vocab_parallel_embedding(ids, self.table, self.shard)
        # Only one rank has each row, so adding bytes is exact. Floats would turn -0.0 into 0.0.
        dist.all_reduce(rows.view(torch.int8))
        return rows

    def sample_tokens(self, hidden: Tensor, ids: Tensor, prompt_len: int, seed: int) -> Tensor:
        history = ids, [prompt_len], [ids.shape[1]]
        logits = hidden @ self.head.T
        logits = serveops.adjust_logits(logits, *history, shard=self.shard, **PENALTIES)
        return serveops.distributed.sample(logits, self.shard, seed, ids.shape[1], **FILTERS)


class UnshardedVocabLayers:
    def __init__(self, model: Any) -> None:
        self.embed_tokens: Callable[[Tensor], Tensor] = model.get_input_embeddings()
        self.head = model.get_output_embeddings()

    def sample_tokens(self, hidden: Tensor, ids: Tensor, prompt_len: int, seed: int) -> Tensor:
        history = ids, [prompt_len], [ids.shape[1]]
        logits = serveops.adjust_logits(self.head(hidden), *history, **PENALTIES)
        return serveops.sample(logits, seed, ids.shape[1], **FILTERS)


@torch.no_grad()
def generate_tokens(
    model: Any,
    layers: ShardedVocabLayers | UnshardedVocabLayers,
    prompt: list[int],
    max_tokens: int,
    seed: int,
) -> list[int]:
    ids = torch.tensor([prompt], device=model.device)
    for _ in range(max_tokens):
        output = model.base_model(inputs_embeds=layers.embed_tokens(ids), use_cache=False)
        hidden = output.last_hidden_state[:, -1]
        next_ids = layers.sample_tokens(hidden, ids, len(prompt), seed)[:, None]
        # Every rank has the same token, so all of them stop together.
        if next_ids.item() in (-1, *np.ravel(model.generation_config.eos_token_id)):
            break
        ids = torch.cat([ids, next_ids], dim=1)
    return ids[0, len(prompt) :].tolist()


def init_process_group(device_type: str) -> None:
    if device_type != "cpu":
        rank_count = int(os.environ["LOCAL_WORLD_SIZE"])
        device_count = torch.accelerator.device_count()
        if rank_count > device_count:
            sys.exit(
                f"{rank_count} ranks need a device each, and there are {device_count}; "
                "try --device cpu"
            )
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device_type))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default=MODEL, help="a Llama-like chat model, or its directory")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun --standalone --nproc-per-node 2")
    init_process_group(options.device)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = model.to(options.device).requires_grad_(False)
    chat = [{"role": "user", "content": options.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    rank, layers = dist.get_rank(), ShardedVocabLayers(model)
    tokens = generate_tokens(model, layers, prompt, options.max_tokens, options.seed)
    start, end, *_ = layers.shard
    sys.stdout.write(f"rank {rank}, ids [{start}, {end}): {tokenizer.decode(tokens)!r}\n")
    dist.destroy_process_group()
    if rank == 0:
        expected = generate_tokens(
            model, UnshardedVocabLayers(model), prompt, options.max_tokens, options.seed
        )
        if tokens != expected:
            sys.exit(f"one process gives {tokenizer.decode(expected)!r}, which differs")
        print(f"one process gives the same {len(tokens)} tokens")


if __name__ == "__main__":
    main()
