"""The hook on `eagle_sample`, with SGLang's own tree kernel in Triton's interpreter."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sglang.kernels.ops.speculative import spec_tree
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.sampling import sampling_params_pool
from sglang.srt.speculative import eagle_worker_common
from sglang.srt.speculative.ngram_info import NgramVerifyInput

import serveops
from serveops.integrations.sglang.comparison import Request, make_sampling_info
from serveops.integrations.sglang.verification import install_hooks

VOCAB_SIZE, PROMPT_END = 3, 9
# Each node's parent; node 0 is the last accepted token.
CHAIN, TREE = [-1, 0, 1, 2], [-1, 0, 0, 1, 1, 2]
# A bigram model: row t has the logits that follow token t.
TRANSITIONS = torch.tensor([[0.2, 0.5, 0.3], [0.6, 0.1, 0.3], [0.3, 0.3, 0.4]]).log()


@pytest.fixture(scope="module", autouse=True)
def hooks():
    install_hooks()


@pytest.fixture(autouse=True)
def speculative_scheduler(configure, monkeypatch):
    configure(speculative_algorithm="NGRAM")

    def verify_tree(**arguments):
        renamed_arguments = {
            name.replace("retrive", "retrieve"): value for name, value in arguments.items()
        }
        spec_tree.verify_tree_greedy_triton(**renamed_arguments)

    monkeypatch.setattr(spec_tree, "sgl_verify_tree_greedy_cpu", verify_tree)


def verify_nodes(parents, node_tokens, requests, seeds):
    """Returns the tokens that each request accepts, if all have the same tree."""
    request_count, node_count = len(requests), len(parents)
    depths = [0]
    for parent in parents[1:]:
        depths.append(depths[parent] + 1)

    def find_child(parent, start):
        return next((node for node in range(start, node_count) if parents[node] == parent), -1)

    def repeat_rows(values):
        return torch.tensor(values).repeat(request_count, 1)

    verify_input = NgramVerifyInput(
        draft_token=repeat_rows(node_tokens).flatten(),
        custom_mask=torch.empty(0),
        positions=repeat_rows(depths).flatten() + PROMPT_END,
        retrieve_index=torch.arange(request_count * node_count).view(request_count, -1),
        retrieve_next_token=repeat_rows([find_child(node, 0) for node in range(node_count)]),
        retrieve_next_sibling=repeat_rows(
            [find_child(parent, node + 1) for node, parent in enumerate(parents)]
        ),
        draft_token_num=node_count,
    )
    logits = TRANSITIONS[verify_input.draft_token]
    batch = SimpleNamespace(
        device="cpu", forward_mode=ForwardMode.TARGET_VERIFY, seq_lens=torch.ones(request_count)
    )
    verification_result = eagle_worker_common.accept_draft_tree(
        batch,
        logits,
        make_sampling_info(requests, VOCAB_SIZE, "cpu", seeds),
        watermark=False,
        verify_input=verify_input,
        logits_output=LogitsProcessorOutput(next_token_logits=logits),
        speculative_runtime_hooks=None,
    )
    rows = zip(
        verification_result.accept_tokens().tolist(),
        verification_result.accept_lens.tolist(),
        strict=True,
    )
    return [tokens[:length] for tokens, length in rows]


def sample_without_drafts(request, seed, token_count):
    tokens = [0]
    for position in range(PROMPT_END, PROMPT_END + token_count):
        logits = TRANSITIONS[tokens[-1:]]
        keywords = {"filter_order": "joint", **request._asdict()}
        tokens += serveops.sample(logits, [seed], position, **keywords).tolist()
    return tokens[1:]


@pytest.mark.parametrize(
    ("parents", "node_tokens"), [(CHAIN, [0, 1, 0, 1]), (TREE, [0, 1, 2, 0, 2, 2])]
)
def test_seeded_verification_gives_text_without_drafts(parents, node_tokens):
    requests = [Request(), Request(0.8, top_k=2, top_p=0.7), Request(top_k=1)] * 10
    accepted_tokens = verify_nodes(parents, node_tokens, requests, range(30))
    assert {1, 2, 3} <= {len(tokens) for tokens in accepted_tokens}
    for seed, (request, tokens) in enumerate(zip(requests, accepted_tokens, strict=True)):
        assert tokens == sample_without_drafts(request, seed, len(tokens))


def test_unseeded_verification_uses_independent_noise_at_each_depth():
    torch.manual_seed(0)
    accepted_tokens = verify_nodes([-1, 0], [0, 0], [Request()] * 400, None)
    # With one noise for both nodes, a request that accepts the draft 0 would sample 0 again.
    assert {tokens[1] for tokens in accepted_tokens if len(tokens) == 2} == {0, 1, 2}
    frequencies = np.bincount([tokens[0] for tokens in accepted_tokens]) / 400
    assert frequencies == pytest.approx([0.2, 0.5, 0.3], abs=0.08)


def test_greedy_verification_accepts_argmax_path():
    assert verify_nodes(TREE, [0, 2, 1, 0, 2, 0], [Request(top_k=1)], None) == [[1, 0, 1]]


def test_any_row_with_seed_is_true_for_seeded_non_greedy_row():
    has_seed = np.array([True, False])
    assert sampling_params_pool._any_row_with_seed(has_seed, np.array([50, 50]))
    assert not sampling_params_pool._any_row_with_seed(has_seed, np.array([1, 50]))
