"""The example engine, with its state and its whole step on the NPU, and a toy model on the host."""

import importlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from serveops import Finish
from tests.ascend.host_operators import HostOperatorMode

VOCAB_SIZE = 5000
LOGITS = torch.randn(97, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


class ToyModel:
    """A token's logits depend on every earlier token, read from the paged cache."""

    block_count, block_size = 60, 4

    def __init__(self, device):
        self.device = device
        self.cache = torch.zeros(self.block_count, self.block_size, dtype=torch.int32)
        self.head = lambda hidden_states: LOGITS[hidden_states.cpu()].to(device)
        self.head.out_features = VOCAB_SIZE

    def admit_request(self, slot, token_ids, media):
        pass

    def __call__(self, step, block_table, max_query_len):
        ids, slots, table = step.ids.cpu(), step.slots.cpu(), block_table.cpu()
        self.cache.view(-1)[slots[slots >= 0]] = ids[slots >= 0]
        hidden_states = [
            int(self.cache[table[slot]].flatten()[: position + 1].sum()) % len(LOGITS)
            for slot, position in zip(step.batch_ids.tolist(), step.positions.tolist(), strict=True)
        ]
        return torch.tensor(hidden_states).to(self.device)


@pytest.fixture
def example(monkeypatch):
    """Imports the example engine with `ToyModel` in place of `PagedModel`.

    `PagedModel` needs transformers, and operators that the simulator lacks.
    """
    monkeypatch.setitem(sys.modules, "examples.paged_model", SimpleNamespace(PagedModel=ToyModel))
    yield importlib.import_module("examples.engine")
    del sys.modules["examples.engine"]


def test_engine_with_drafts_and_chunks_matches_cpu_engine(example, npu):
    generator = np.random.default_rng(0)
    # A bias towards a few tokens makes the text repeat itself, so that drafts are accepted.
    requests = [
        example.Request(
            generator.integers(0, 3, generator.integers(1, 40)).tolist(),
            max_tokens=20,
            seed=index,
            temperature=[0, 0.7, 1.2][index % 3],
            top_k=[0, 5][index % 2],
            top_p=[1, 0.9, 0.7, 1][index % 4],
            repetition=[1, 1.1][index % 2],
            frequency=0.1 * (index % 3),
            logit_bias={0: 12.0, 1: 12.0, 2: 10.0},
            bad_words=[[0, 0, 1]],
            min_tokens=index,
            stop_ids=[2] * (index % 2),
            logprobs=2,
        )
        for index in range(8)
    ]

    def run_engine(device, **limits):
        limits = example.Limits(max_len=64, **limits)
        with HostOperatorMode() as mode:
            replies = example.Engine(ToyModel(device), limits).run_requests(requests)
        return replies, mode.op_names.count("serveops::append_tokens_")

    expected_replies, step_count_without_drafts = run_engine(
        torch.device("cpu"), slot_count=3, chunk_size=24
    )
    replies, step_count = run_engine(npu.device, slot_count=3, chunk_size=24, draft_count=3)
    assert step_count < step_count_without_drafts
    assert {reply.finish for reply in replies} == {Finish.STOP, Finish.LENGTH}
    for actual_reply, expected_reply in zip(replies, expected_replies, strict=True):
        assert (actual_reply.tokens, actual_reply.finish) == (
            expected_reply.tokens,
            expected_reply.finish,
        )
        assert actual_reply.logprobs == [
            pytest.approx(logprobs, abs=1e-5) for logprobs in expected_reply.logprobs
        ]
