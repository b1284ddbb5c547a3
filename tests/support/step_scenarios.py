"""Whole decode steps on a counting model, which the tests of every backend run."""

import numpy as np

import serveops

VOCAB_SIZE, ROW_LENGTH, WIDTH = 8, 32, 4
INVALID_DRAFTS = (-1, -2, -(2**63), VOCAB_SIZE, 1000, 2**32 + 3, 2**63 - 1)


def run_step(device, prompt, drafts=None, rules=None, stop_ids=None, **sampling_settings):
    """Runs docs/step.md's step on a model that predicts `t + 1` after `t`.

    Returns the appended tokens and the `Finish`. With no `drafts`, `ngram_draft_` generates drafts.
    """
    row, total_length = [*prompt, *(drafts or [])], len(prompt)
    token_ids = device.to_tensor(np.array([row + [0] * (ROW_LENGTH - len(row))]))
    state = (
        token_ids,
        device.to_tensor(np.array([total_length - 1])),
        device.to_tensor(np.array([total_length])),
    )
    if drafts is None:
        draft_lens = serveops.ngram_draft_(*state, [ROW_LENGTH], k=WIDTH - 1)
    else:
        draft_lens = [len(drafts)]
    sizes = {"block_size": ROW_LENGTH, "capacity": WIDTH, "width": WIDTH, "vocab_size": VOCAB_SIZE}
    step = serveops.pack_step(*state, WIDTH, [[0]], draft_lens=draft_lens, **sizes)
    # Like an embedding, `batch_gather` reports an id outside the table.
    embedding = device.to_tensor(np.roll(np.eye(VOCAB_SIZE, dtype=np.float32), 1, 1) * 99)
    assert device.to_numpy(step.ids).min() >= 0
    logits = serveops.batch_gather(serveops.batch_gather(embedding, step.ids), step.logit_indices)
    tables = (
        {f"bias_{name}": table[None] for name, table in rules._asdict().items()} if rules else {}
    )
    rows, logit_lens = step.logit_rows, step.logit_lens
    logits = serveops.adjust_logits(
        logits, token_ids, [total_length], logit_lens, repetition=1.1, rows=rows, **tables
    )
    sampled_tokens = serveops.sample(logits, 0, logit_lens, rows=rows, **sampling_settings)
    serveops.top_logprobs(logits, sampled_tokens, 2, rows=rows)
    tokens, finish = serveops.append_tokens_(
        *state, sampled_tokens, step.kv_lens, [ROW_LENGTH], stop_ids=stop_ids
    )
    serveops.check()
    return [token for token in device.to_numpy(tokens)[0].tolist() if token >= 0], device.to_numpy(
        finish
    )[0]


def check_invalid_drafts_are_rejected(device):
    for draft in INVALID_DRAFTS:
        assert run_step(device, [1, 2], [3, draft, 5]) == ([3, 4], serveops.Finish.NONE)
        # The sample is 0, which is also the id that is packed for the draft.
        assert run_step(device, [7], [draft, 1]) == ([0], serveops.Finish.NONE)
        assert run_step(device, [1, 2, draft, draft, 1, 2]) == ([3], serveops.Finish.NONE)


def check_min_tokens_yields_to_completed_grammar(device):
    prompt = [3, 2]  # The repetition penalty multiplies the bias of the stop id.
    rules = serveops.bias_rules(min_tokens=4, stop_ids=3, prompt_len=len(prompt))
    stop_id_bitmask = np.full((WIDTH, 1), 1 << 3, np.int32)
    for sampling_settings in (
        {"temperature": 0.0},
        {"temperature": 1e-9},
        {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.1},
        {"temperature": 100.0, "top_p": 0.9},
    ):
        result = run_step(
            device, prompt, [], rules, 3, token_bitmask=stop_id_bitmask, **sampling_settings
        )
        assert result == ([3], serveops.Finish.STOP)
        assert (
            run_step(device, prompt, [], rules, 3, **sampling_settings)[1] == serveops.Finish.NONE
        )


SCENARIOS = (check_invalid_drafts_are_rejected, check_min_tokens_yields_to_completed_grammar)
