"""A small serving engine: continuous batching, a paged cache, chunked prefill and speculation.

Request state is stored in slots on the device, which `Engine.run_device_step` updates. The host
only admits requests, schedules the tokens of each step and collects the results one step later.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import index
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import serveops
from examples.paged_model import PagedModel


@dataclass
class Request:
    prompt: Sequence[int]
    max_tokens: int = 16
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    bad_words: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    stop_ids: Sequence[int] = ()
    logprobs: int | None = None  # The number of most likely tokens to report with each token.
    media: dict[str, Tensor] = field(default_factory=dict)  # A processor's pixels and grids.
    stop_sequences: Sequence[Sequence[int]] = ()


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    # For each token, a map from id to raw log-probability: of that token and of the most likely.
    logprobs: list[dict[int, float]] = field(default_factory=list)
    finish: serveops.Finish = serveops.Finish.NONE


@dataclass(frozen=True)
class Limits:
    """The sizes that a captured graph fixes."""

    slot_count: int = 8
    max_len: int = 512  # The maximum token count of a prompt plus its output.
    chunk_size: int = 64  # Prompt tokens in one step, over all requests.
    draft_count: int = 0
    logprobs: int = 5
    stop_ids: int = 8
    bias_rules: int = 32
    bad_word_len: int = 8
    stop_sequences: int = 4
    stop_sequence_len: int = 8

    def __post_init__(self) -> None:
        if min(self.slot_count, self.chunk_size) < 1 or self.draft_count < 0:
            raise ValueError(
                f"slot_count and chunk_size must be >= 1, and draft_count >= 0, got {self}"
            )


@dataclass
class RequestState:
    """The host's state for one request."""

    request: Request
    row: dict[str, np.ndarray]
    unscheduled_count: int  # The number of prompt tokens not yet scheduled.
    reply: Reply = field(default_factory=Reply)
    blocks: list[int] = field(default_factory=list)


class Engine:
    @torch.inference_mode()
    def __init__(
        self,
        model: PagedModel,
        limits: Limits,
        ops: Any = serveops,
        draft_model: PagedModel | None = None,
    ) -> None:
        """Drafts come from `draft_model` if it is given, and otherwise from n-grams."""
        if draft_model:
            sizes = [
                (paged_model.block_count, paged_model.block_size)
                for paged_model in (model, draft_model)
            ]
            if sizes[0] != sizes[1]:
                raise ValueError(
                    f"both models must have the same block_count and block_size, got {sizes}"
                )
        self.model, self.draft_model, self.limits, self.ops = model, draft_model, limits, ops
        self.width, self.vocab_size = limits.draft_count + 1, model.head.out_features
        self.on_cuda = model.device.type == "cuda"
        self.free_blocks = list(range(model.block_count))
        self.waiting: deque[RequestState] = deque()
        self.running: dict[int, RequestState] = {}  # Keyed by slot, in order of admission.
        self.pending_results: deque[tuple[list[Tensor], Any]] = deque()

        # A request with no prompt is idle.
        self.state = SimpleNamespace()
        for name, value in self.make_slot_row(Request([], max_tokens=0)).items():
            table = torch.from_numpy(np.stack([value] * limits.slot_count))
            setattr(self.state, name, table.to(model.device))
        self.quotas = torch.zeros_like(self.state.total_lens)
        decode_capacity = limits.slot_count * self.width
        self.decode_step = self.build_step(decode_capacity, self.width)
        self.mixed_step = self.build_step(
            decode_capacity + limits.chunk_size, max(limits.chunk_size, self.width)
        )

    def run_device_step(self, capacity: int, max_query_len: int) -> list[Tensor]:
        """Runs one step with static shapes and no host synchronisation."""
        ops, state, model = self.ops, self.state, self.model
        sequences = state.token_ids, state.computed_lens, state.total_lens
        draft_lens = None
        if self.limits.draft_count and self.draft_model:
            draft_lens = self.run_draft_model(self.draft_model, capacity, max_query_len)
        elif self.limits.draft_count:
            draft_lens = ops.ngram_draft_(*sequences, state.max_lens, k=self.limits.draft_count)
        step = ops.pack_step(
            *sequences,
            self.quotas,
            state.block_table,
            block_size=model.block_size,
            capacity=capacity,
            draft_lens=draft_lens,
            width=self.width,
            vocab_size=self.vocab_size,
        )
        hidden = model(step, state.block_table, max_query_len)
        logits = model.head(ops.batch_gather(hidden, step.logit_indices))
        sampled_tokens = self.sample_tokens(logits, step)
        logprobs = ops.top_logprobs(
            logits, sampled_tokens, self.limits.logprobs, rows=step.logit_rows
        )
        tokens, finish = ops.append_tokens_(
            *sequences,
            sampled_tokens,
            step.kv_lens,
            state.max_lens,
            stop_ids=state.stop_ids,
            stop_sequences=state.stop_sequences,
            prompt_lens=state.prompt_lens,
        )
        return [tokens, finish, logprobs.token_logprobs, logprobs.top_ids, logprobs.top_logprobs]

    def sample_tokens(self, logits: Tensor, step: serveops.PackedStep) -> Tensor:
        ops, state = self.ops, self.state
        adjusted_logits = ops.adjust_logits(
            logits,
            state.token_ids,
            state.prompt_lens,
            step.logit_lens,
            repetition=state.repetition,
            frequency=state.frequency,
            presence=state.presence,
            bias_sequences=state.bias_sequences,
            bias_values=state.bias_values,
            bias_until=state.bias_until,
            rows=step.logit_rows,
        )
        # The noise is keyed by the token's position, so drafts and chunks cannot change a sample.
        return ops.sample(
            adjusted_logits,
            state.seeds,
            step.logit_lens,
            temperature=state.temperature,
            top_k=state.top_k,
            top_p=state.top_p,
            min_p=state.min_p,
            rows=step.logit_rows,
        )

    def run_draft_model(self, model: PagedModel, capacity: int, max_query_len: int) -> Tensor:
        """Writes each decoding slot's drafts to `token_ids`, and returns their counts.

        The drafts are sampled with the request's seed, position and settings, so the two models
        use the same noise. The draft model advances copies of the lengths.
        """
        ops, state, limits = self.ops, self.state, self.limits
        is_decoding = (state.computed_lens == state.total_lens - 1) & (self.quotas > 0)
        decode_counts = is_decoding.int()
        # The first pass also runs the prefill chunks. For a decode it packs the last two tokens,
        # since the draft model has not run on a last draft that was accepted.
        computed_lens = (state.computed_lens - decode_counts).clamp(min=0)
        quotas = self.quotas.masked_fill(is_decoding, 2)
        sequences = state.token_ids, computed_lens, state.total_lens.clone()
        # The target model's sample must fit after the drafts.
        max_lens = (state.max_lens - 1) * decode_counts
        for _ in range(limits.draft_count):
            step = ops.pack_step(
                *sequences,
                quotas,
                state.block_table,
                block_size=model.block_size,
                capacity=capacity,
            )
            # Models with one tokenizer may still pad their vocabularies to different sizes.
            vocab_size = model.head.out_features
            step = step._replace(ids=step.ids.clamp(max=vocab_size - 1))
            hidden = model(step, state.block_table, max_query_len)
            logits = model.head(ops.batch_gather(hidden, step.logit_indices))
            if vocab_size != self.vocab_size:
                logits = pad(logits, (0, self.vocab_size - vocab_size), value=-torch.inf)
            ops.append_tokens_(*sequences, self.sample_tokens(logits, step), step.kv_lens, max_lens)
            quotas, capacity, max_query_len = decode_counts, limits.slot_count, 1
        return sequences[2] - state.total_lens

    def build_step(self, capacity: int, max_query_len: int) -> Callable[[], list[Tensor]]:
        """Returns a function that runs a step of that size. On CUDA it replays one graph."""
        if not self.on_cuda:
            return partial(self.run_device_step, capacity, max_query_len)
        self.run_device_step(
            capacity, max_query_len
        )  # Loads the kernels. Every slot is still idle.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = self.run_device_step(capacity, max_query_len)

        def replay_graph() -> list[Tensor]:
            graph.replay()
            return results

        return replay_graph

    def make_slot_row(self, request: Request) -> dict[str, np.ndarray]:
        """Returns the row of each state table for `request`."""
        limits, prompt_len = self.limits, len(request.prompt)
        max_len = prompt_len + max(request.max_tokens, 0)
        rules = serveops.bias_rules(
            logit_bias=request.logit_bias,
            bad_words=request.bad_words,
            min_tokens=request.min_tokens,
            stop_ids=request.stop_ids,
            prompt_len=prompt_len,
            count=limits.bias_rules,
            length=limits.bad_word_len,
        )
        stop_sequences = np.full((limits.stop_sequences, limits.stop_sequence_len), -1, np.int32)
        for row, sequence in zip(stop_sequences, request.stop_sequences, strict=False):
            row[: len(sequence)] = sequence
        lengths = {"computed_lens": 0, "prompt_lens": prompt_len, "total_lens": prompt_len}
        float_names = ("temperature", "top_p", "min_p", "repetition", "frequency", "presence")
        return {
            "token_ids": pad_ids(request.prompt, limits.max_len),
            "block_table": pad_ids([], self.get_block_count(limits.max_len)),
            "stop_ids": pad_ids(request.stop_ids, limits.stop_ids),
            "stop_sequences": stop_sequences,
            "max_lens": np.array(max_len, np.int32),
            "seeds": np.array(int(request.seed) % 2**64, np.uint64).view(np.int64),
            "top_k": np.array(request.top_k, np.int64),
            **{name: np.array(length, np.int32) for name, length in lengths.items()},
            **{name: np.array(getattr(request, name), np.float32) for name in float_names},
            **{f"bias_{name}": table for name, table in rules._asdict().items()},
        }

    def get_block_count(self, token_count: int) -> int:
        return -(-token_count // self.model.block_size)

    def validate_request(self, request: Request) -> None:
        """Rejects an invalid request at submission, so that it cannot fail a shared step."""
        limits, model = self.limits, self.model
        if len(request.prompt) == 0:
            raise ValueError("prompt must have at least one token, got none")
        token_count = len(request.prompt) + max(request.max_tokens, 0)
        for name, value, max_value in (
            (
                "len(prompt) + max_tokens",
                token_count,
                min(limits.max_len, model.block_count * model.block_size),
            ),
            ("len(stop_ids)", len(request.stop_ids), limits.stop_ids),
            ("len(stop_sequences)", len(request.stop_sequences), limits.stop_sequences),
            (
                "the length of each of stop_sequences",
                max(map(len, request.stop_sequences), default=0),
                limits.stop_sequence_len,
            ),
            ("logprobs", request.logprobs or 0, limits.logprobs),
        ):
            if not 0 <= index(value) <= max_value:
                raise ValueError(f"{name} must be in [0, {max_value}], got {value}")
        # JSON encodes the token ids in `logit_bias` keys as strings.
        biased_ids = map(int, request.logit_bias)
        sequences = *request.bad_words, *request.stop_sequences
        for token in chain(request.prompt, request.stop_ids, biased_ids, *sequences):
            if not 0 <= token < self.vocab_size:
                raise ValueError(f"token {token} must be in the vocabulary, [0, {self.vocab_size})")
        penalties = torch.tensor([request.repetition, request.frequency, request.presence]).float()
        if not penalties.isfinite().all():
            raise ValueError(
                "repetition, frequency and presence must be finite as float32, "
                f"got {penalties.tolist()}"
            )
        if not (request.temperature >= 0 and penalties[0] > 0):
            raise ValueError(
                "temperature must be 0 or more, and repetition positive, got "
                f"{request.temperature} and {request.repetition}"
            )
        if not (0 <= request.top_p <= 1 and 0 <= request.min_p <= 1):
            raise ValueError(
                f"top_p and min_p must be in [0, 1], got {request.top_p} and {request.min_p}"
            )
        if request.media and not model.takes_media:
            raise ValueError(
                f"media must be empty for a text-only model, got {', '.join(request.media)}"
            )

    def submit_request(self, request: Request) -> Reply:
        """Queues `request`, and returns a reply to which later steps append."""
        self.validate_request(request)
        self.waiting.append(
            request_state := RequestState(request, self.make_slot_row(request), len(request.prompt))
        )
        return request_state.reply

    def run_requests(self, requests: Iterable[Request]) -> list[Reply]:
        replies = [self.submit_request(request) for request in requests]
        while self.waiting or self.running:
            self.run_step()
        return replies

    @torch.inference_mode()
    def run_step(self) -> None:
        self.admit_requests()
        results = self.mixed_step() if self.schedule_tokens() else self.decode_step()
        copies = [result.to("cpu", non_blocking=self.on_cuda) for result in results]
        copy_event = torch.cuda.current_stream().record_event() if self.on_cuda else None
        self.pending_results.append((copies, copy_event))
        # The device runs this step while the host reads the previous step's results.
        if len(self.pending_results) > 1:
            self.collect_results(*self.pending_results.popleft())

    def admit_requests(self) -> None:
        """Admits requests in FIFO order, and reserves all the blocks that each can need."""
        while self.waiting and len(self.running) < self.limits.slot_count:
            block_count = self.get_block_count(int(self.waiting[0].row["max_lens"]))
            if block_count > len(self.free_blocks):
                return
            slot = min(set(range(self.limits.slot_count)) - set(self.running))
            request_state = self.running[slot] = self.waiting.popleft()
            request_state.blocks = [self.free_blocks.pop() for _ in range(block_count)]
            request_state.row["block_table"][:block_count] = request_state.blocks
            for name, value in request_state.row.items():
                self.copy_to_device(getattr(self.state, name)[slot], value)
            self.model.admit_request(slot, self.state.token_ids[slot], request_state.request.media)

    def schedule_tokens(self) -> bool:
        """Sets each slot's quota, and returns whether the step has prompt tokens."""
        quotas = np.zeros(self.limits.slot_count, np.int32)
        remaining_token_count = self.limits.chunk_size
        for slot, request_state in self.running.items():
            chunk_length = min(request_state.unscheduled_count, remaining_token_count)
            quotas[slot] = chunk_length if request_state.unscheduled_count else self.width
            request_state.unscheduled_count -= chunk_length
            remaining_token_count -= chunk_length
        self.copy_to_device(self.quotas, quotas)
        return remaining_token_count < self.limits.chunk_size

    def copy_to_device(self, target: Tensor, value: np.ndarray) -> None:
        source = torch.from_numpy(value)
        target.copy_(source.pin_memory() if self.on_cuda else source, non_blocking=self.on_cuda)

    def collect_results(self, results: list[Tensor], copy_event: Any) -> None:
        """Appends a step's `results` to the replies, and frees the slots of finished requests.

        A finished slot is idle in the step that is running, so it can be reused immediately.
        """
        if copy_event:
            copy_event.synchronize()
        serveops.check(wait=False)
        tokens, finish, token_logprobs, top_ids, top_logprobs = (
            result.tolist() for result in results
        )
        for slot, request_state in list(self.running.items()):
            for row, token in enumerate(tokens[slot], slot * self.width):
                if token < 0:
                    break
                request_state.reply.tokens.append(token)
                if (logprob_count := request_state.request.logprobs) is not None:
                    top_pairs = zip(top_ids[row][:logprob_count], top_logprobs[row], strict=False)
                    request_state.reply.logprobs.append(
                        {token: token_logprobs[row], **dict(top_pairs)}
                    )
            if finish[slot]:
                request_state.reply.finish = serveops.Finish(finish[slot])
                self.free_blocks += self.running.pop(slot).blocks


def pad_ids(ids: Sequence[int], padded_length: int) -> np.ndarray:
    return np.array([*ids, *[-1] * (padded_length - len(ids))], np.int32)
