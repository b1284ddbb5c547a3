"""The example engine's captured step, against the same engine on the CPU."""

import pytest
import torch

from tests.support.engines import VOCAB, get_results, make_tiny_engine, make_varied_requests


@pytest.mark.filterwarnings("ignore:Synchronization debug")
@pytest.mark.parametrize(
    "draft_settings",
    [{}, {"draft_count": 3}, {"draft_count": 3, "draft_vocab_size": VOCAB + 9}],
    ids=str,
)
def test_captured_step_matches_cpu_while_requests_start_and_finish(draft_settings, monkeypatch):
    requests = make_varied_requests(24)
    expected = make_tiny_engine("cpu", slot_count=2).run_requests(requests)
    engine = make_tiny_engine("cuda", slot_count=5, chunk_size=7, **draft_settings)
    monkeypatch.delattr(type(engine), "run_device_step")  # Only graph replay can now run a step.

    replies = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for request in requests:
            replies.append(engine.submit_request(request))
            for _ in range(3):
                engine.run_step()
                assert len(engine.pending_results) == 1
        engine.run_requests([])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert get_results(replies) == get_results(expected)
    for actual_reply, expected_reply in zip(replies, expected, strict=True):
        assert actual_reply.logprobs == [
            pytest.approx(logprobs, abs=1e-3) for logprobs in expected_reply.logprobs
        ]
