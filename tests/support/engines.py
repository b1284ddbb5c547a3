"""Tiny models and varied requests for the tests of the example engine."""

import numpy as np
import torch
import transformers

from examples.engine import Engine, Limits, Request
from examples.paged_model import PagedModel

VOCAB, MAX_LEN = 48, 64


def make_tiny_llama(device="cpu", vocab_size=VOCAB):
    """Returns a tiny Llama in float64, so that batch-dependent rounding changes no token."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float64)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.float())
    return model.to(device).eval()


def make_tiny_engine(device="cpu", block_count=40, block_size=4, draft_vocab_size=None, **limits):
    """Returns an example `Engine` on a tiny Llama.

    With a `draft_vocab_size` of VOCAB, the draft model has the target model's weights.
    """
    model = PagedModel(make_tiny_llama(device), block_count, block_size)
    draft_model = None
    if draft_vocab_size:
        draft_model = PagedModel(make_tiny_llama(device, draft_vocab_size), block_count, block_size)
    return Engine(model, Limits(max_len=MAX_LEN, **limits), draft_model=draft_model)


def make_varied_requests(request_count):
    """Returns `request_count` requests with random prompts and varied settings.

    A bias towards a few tokens makes the text repeat itself, so that drafts are accepted.
    """
    random = np.random.default_rng(0)
    return [
        Request(
            random.integers(0, 4, random.integers(1, 30)).tolist(),
            max_tokens=int(random.integers(1, 35)),
            seed=int(random.integers(2**64, dtype=np.uint64)),
            temperature=[0, 0.7, 1.5][index % 3],
            top_k=[0, 5][index % 2],
            top_p=[1, 0.9, 1, 0.7][index % 4],
            min_p=0.02 * (index % 5 == 0),
            repetition=[1, 1.2][index % 2],
            frequency=0.1 * (index % 3),
            presence=0.2 * (index % 2),
            logit_bias={0: 6.0, 1: 6.0, 2: 4.0},
            bad_words=[[0, 0, 1], [7]],
            min_tokens=index % 7,
            stop_ids=[2] * (index % 2),
            stop_sequences=[[1, 1, 0], [0, 1, 0, 1]] * (index % 3 == 1),
            logprobs=index % 3,
        )
        for index in range(request_count)
    ]


def get_results(replies):
    return [(reply.tokens, reply.finish) for reply in replies]
