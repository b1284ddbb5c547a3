"""A whole decode step as one Paddle graph: saved once, then run by the Predictor at any size.

    python examples/paddle_serving.py

The graph drafts, packs, runs a small model over a paged cache, samples and appends. It takes and
returns the state, so the surrounding loop only checks whether every request has finished.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.static import InputSpec

import serveops

VOCAB, HIDDEN, MAX_LEN, BLOCK_SIZE, DRAFTS, CHUNK, STOP_ID = 12, 32, 48, 8, 2, 6, 0
BLOCKS_PER_SLOT = MAX_LEN // BLOCK_SIZE

# A step updates STATE, and only reads SETTINGS.
STATE = [
    InputSpec([None, MAX_LEN], "int64", "token_ids"),
    InputSpec([None], "int32", "computed_lens"),
    InputSpec([None], "int32", "total_lens"),
    InputSpec([None, 2 * HIDDEN], "float32", "cache"),
]
SETTINGS = [
    InputSpec([None], "int32", "prompt_lens"),
    InputSpec([None], "int32", "max_lens"),
    InputSpec([None, BLOCKS_PER_SLOT], "int32", "block_table"),
    InputSpec([None], "int64", "seeds"),
    InputSpec([None], "float32", "temperature"),
]


class Step(paddle.nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCAB, HIDDEN)
        self.position = paddle.nn.Embedding(MAX_LEN, HIDDEN)
        self.query = paddle.nn.Linear(HIDDEN, HIDDEN)
        self.key_value = paddle.nn.Linear(HIDDEN, 2 * HIDDEN)
        self.norm = paddle.nn.LayerNorm(HIDDEN)
        self.head = paddle.nn.Linear(HIDDEN, VOCAB)

    def forward(
        self,
        token_ids: Any,
        computed_lens: Any,
        total_lens: Any,
        cache: Any,
        prompt_lens: Any,
        max_lens: Any,
        block_table: Any,
        seeds: Any,
        temperature: Any,
    ) -> tuple[Any, ...]:
        draft_lens = serveops.ngram_draft_(token_ids, computed_lens, total_lens, max_lens, k=DRAFTS)
        step = serveops.pack_step(
            token_ids,
            computed_lens,
            total_lens,
            CHUNK,
            block_table,
            block_size=BLOCK_SIZE,
            capacity=token_ids.shape[0] * CHUNK,
            draft_lens=draft_lens,
            width=DRAFTS + 1,
            vocab_size=VOCAB,
        )
        hidden, cache = self.run_model(step, cache, block_table)
        logits = self.head(serveops.batch_gather(hidden, step.logit_indices))
        rows, logit_lens = step.logit_rows, step.logit_lens
        logits = serveops.adjust_logits(
            logits, token_ids, prompt_lens, logit_lens, repetition=1.1, rows=rows
        )
        sampled_tokens = serveops.sample(
            logits, seeds, logit_lens, temperature=temperature, top_k=4, rows=rows
        )
        tokens, finish = serveops.append_tokens_(
            token_ids,
            computed_lens,
            total_lens,
            sampled_tokens,
            step.kv_lens,
            max_lens,
            stop_ids=[STOP_ID],
        )
        return tokens, finish, token_ids, computed_lens, total_lens, cache

    def run_model(self, step: serveops.PackedStep, cache: Any, block_table: Any) -> tuple[Any, Any]:
        """Runs one attention layer. An engine would call its paged attention kernel here."""
        hidden = self.norm(self.embedding(step.ids) + self.position(step.positions))
        # Padding has cache index -1, which is in the last block. No request uses that block.
        # Not index_put, which after a Predictor's first run leaves the other rows uncopied.
        cache = paddle.scatter(cache, step.slots, self.key_value(hidden))
        blocks = serveops.batch_gather(block_table, step.batch_ids).flatten()
        pages = serveops.batch_gather(cache.reshape([-1, BLOCK_SIZE, 2 * HIDDEN]), blocks)
        keys, values = pages.reshape([-1, MAX_LEN, 2 * HIDDEN]).split(2, axis=-1)
        scores = (keys * self.query(hidden).unsqueeze(1)).sum(-1) / HIDDEN**0.5
        is_future = paddle.arange(MAX_LEN) > step.positions.unsqueeze(1)
        weights = paddle.nn.functional.softmax(scores - is_future.astype("float32") * 1e9)
        return hidden + (weights.unsqueeze(2) * values).sum(1), cache


def create_requests(request_count: int) -> list[Any]:
    """Returns the STATE and SETTINGS tensors of new requests. Even-numbered ones are greedy."""
    random = np.random.default_rng(request_count)
    prompt_lens = random.integers(1, MAX_LEN // 2, request_count)
    arrays = [
        random.integers(1, VOCAB, (request_count, MAX_LEN)),
        np.zeros(request_count),
        prompt_lens,
        np.zeros(((request_count * BLOCKS_PER_SLOT + 1) * BLOCK_SIZE, 2 * HIDDEN)),
        prompt_lens,
        prompt_lens + random.integers(1, MAX_LEN // 2, request_count),
        random.permutation(request_count * BLOCKS_PER_SLOT).reshape(request_count, -1),
        np.arange(request_count),
        np.arange(request_count) % 2 * 0.8,
    ]
    specs = STATE + SETTINGS
    return [paddle.to_tensor(array, spec.dtype) for array, spec in zip(arrays, specs, strict=True)]


def serve_requests(
    run_step: Callable[[list[Any]], Any], request_count: int
) -> tuple[list[list[int]], int]:
    """Returns each request's output tokens, and the number of steps."""
    inputs, finished_count, step_count = create_requests(request_count), 0, 0
    replies: list[list[int]] = [[] for _ in range(request_count)]
    while finished_count < request_count:
        tokens, finish, *inputs[: len(STATE)] = run_step(inputs)
        serveops.check()
        for reply, new_tokens in zip(replies, tokens.tolist(), strict=True):
            reply += [token for token in new_tokens if token >= 0]
        finished_count = finished_count + int(np.count_nonzero(finish.numpy()))
        step_count = step_count + 1
    return replies, step_count


def open_predictor(prefix: Path) -> Any:
    """Creates a Predictor for the graph saved at `prefix`.

    The process must have imported `paddle_ops` or called an op, which registers the ops.
    """
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    if paddle.get_device().startswith("gpu"):
        config.enable_use_gpu(64, 0)
    return paddle.inference.create_predictor(config)


def main() -> None:
    paddle.seed(0)
    step = Step()
    step.eval()
    with paddle.no_grad():
        eager_results = {
            request_count: serve_requests(lambda inputs: step(*inputs), request_count)
            for request_count in (1, 3, 8, 32)
        }
    with tempfile.TemporaryDirectory() as directory:
        graph = paddle.jit.to_static(step, STATE + SETTINGS, full_graph=True)
        paddle.jit.save(graph, str(Path(directory, "step")))
        predictor = open_predictor(Path(directory, "step"))
    for request_count, expected in eager_results.items():
        replies, step_count = serve_requests(predictor.run, request_count)
        np.testing.assert_equal((replies, step_count), expected)
        token_count = sum(map(len, replies))
        print(
            f"{request_count} requests, {token_count} tokens in {step_count} steps: "
            "the same as eager mode"
        )


if __name__ == "__main__":
    main()
