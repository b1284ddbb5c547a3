"""The sampling ops on NaN rows, ties, strides and extreme settings."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

import serveops
from serveops.reference.gumbel_max import compute_gumbel_noise, derive_row_seeds

# One setting for each code path of the kernels.
FILTERS = [
    {},
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9},
    {"top_k": 600},
    {"top_p": 0.7},
    {"min_p": 0.01},
]
for_each_filter = pytest.mark.parametrize("settings", FILTERS, ids=str)


@pytest.fixture(autouse=True)
def default_device(device):
    torch.manual_seed(0)
    with device.device:
        yield


@for_each_filter
def test_sample_gives_minus_one_for_nan_row_and_other_ops_skip_it(settings):
    logits = torch.randn(3, 5000)
    baseline_tokens = serveops.sample(logits, 0, 0, **settings).tolist()
    logits[1] = torch.nan
    tokens = serveops.sample(logits, 0, 0, **settings)
    assert tokens.tolist() == [baseline_tokens[0], -1, baseline_tokens[2]]
    assert serveops.top_logprobs(logits, tokens, 2).top_ids[1].tolist() == [-1, -1]
    original_logits = logits.clone()
    serveops.apply_penalties_(logits, tokens[:, None], [0] * 3, [1] * 3, presence=1)
    assert ((original_logits - logits).abs() > 0).nonzero().tolist() == [
        [0, baseline_tokens[0]],
        [2, baseline_tokens[2]],
    ]


@pytest.mark.parametrize("mask_source", ["-inf", "bitmask", "top_k", "large top_k", "min_p"])
def test_sample_excludes_masked_token_with_highest_noise(mask_source):
    first_id, last_id = 320, 959 if mask_source == "large top_k" else 543
    logits = torch.full((50, 1500), -torch.inf if mask_source == "-inf" else -1e-3)
    logits[:, first_id : last_id + 1] = 0
    mask = torch.zeros(50, 47, dtype=torch.int32)
    mask[:, first_id // 32 : last_id // 32 + 1] = -1
    settings = {"-inf": {}, "bitmask": {"token_bitmask": mask}, "min_p": {"min_p": 0.9999}}.get(
        mask_source, {"top_k": last_id - first_id + 1}
    )
    noise = compute_gumbel_noise(
        derive_row_seeds(0, np.arange(50)), 0, np.arange(first_id, last_id + 1)
    )
    assert (
        serveops.sample(logits, 0, 0, **settings).tolist() == (first_id + noise.argmax(1)).tolist()
    )


def test_ops_address_rows_past_2_31_elements():
    # Only the three rows are ever touched, so the host commits no memory for the rest.
    logits = torch.empty(2**31 + 2000, dtype=torch.float16).as_strided((3, 1000), (2**30 + 4, 1))
    contiguous_logits = torch.randn(3, 1000).half()
    assert_same_results(logits.copy_(contiguous_logits), contiguous_logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("offset", "stride"), [(0, 3004), (1, 3004), (0, 3001), (0, 9000)])
def test_ops_accept_row_stride_above_vocab_size(offset, stride, dtype):
    buffer = torch.full((5, stride), 99, dtype=dtype)
    contiguous_logits = torch.randn(5, 3000).to(dtype)
    assert_same_results(
        buffer[:, offset : offset + 3000].copy_(contiguous_logits), contiguous_logits
    )
    assert (buffer == 99).sum() == buffer.numel() - contiguous_logits.numel()


def assert_same_results(view, contiguous_logits):
    def run_ops(logits):
        tokens = torch.stack([serveops.sample(logits, 0, 0, **settings) for settings in FILTERS], 1)
        lengths = torch.full_like(tokens[:, 0], len(FILTERS))
        logprobs = serveops.top_logprobs(logits, tokens[:, 0], 9)
        history = tokens, lengths // 2, lengths
        adjusted_logits = serveops.adjust_logits(logits, *history, repetition=2, presence=1)
        if logits.dtype == torch.float32:
            serveops.apply_penalties_(logits, *history, repetition=2, presence=1)
            assert torch.equal(logits, adjusted_logits)
        return tokens, logprobs, adjusted_logits

    torch.testing.assert_close(run_ops(view), run_ops(contiguous_logits), rtol=0, atol=0)


@pytest.mark.parametrize("batch_size", [1, 2, 33, 300])
def test_ops_break_ties_by_lower_id_at_every_batch_size(batch_size):
    tied_ids = [7, 255, 256, 9000, 19_999]
    logits = (
        torch.zeros(1, 20_000).index_fill_(1, torch.tensor(tied_ids), 30).expand(batch_size, -1)
    )
    for settings, kept_count in (({"temperature": 0}, 1), ({"top_k": 3}, 3), ({"top_p": 0.7}, 4)):
        tokens = [
            serveops.sample(logits, 0, step, **settings) for step in range(60 // batch_size + 1)
        ]
        assert torch.cat(tokens).unique().tolist() == tied_ids[:kept_count]
    top_ids = serveops.top_logprobs(logits, [0] * batch_size, 7).top_ids
    assert top_ids.tolist() == [[*tied_ids, 0, 1]] * batch_size


@pytest.mark.parametrize(("settings", "kept_count"), [({"top_k": 300}, 300), ({"top_p": 0.3}, 300)])
def test_sample_keeps_lowest_ids_of_flat_row(settings, kept_count):
    tokens = serveops.sample(torch.zeros(1, 1000).expand(5000, -1), 0, 0, **settings)
    assert tokens.unique().tolist() == list(range(kept_count))


def test_sample_applies_top_p_to_mass_kept_by_top_k():
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log().expand(7000, -1)
    counts = serveops.sample(logits, 0, 0, top_k=3, top_p=0.75).bincount()
    assert counts.tolist() == pytest.approx([4000, 3000], abs=200)


@pytest.mark.parametrize("top_p", [0, 1e-30, 1e-6])
@pytest.mark.parametrize("top_k", [0, 40, 600])
def test_sample_returns_argmax_for_tiny_top_p(top_p, top_k):
    logits = torch.randn(20, 5000)
    tokens = serveops.sample(logits, 0, 0, temperature=9, top_k=top_k, top_p=top_p)
    assert torch.equal(tokens, logits.argmax(1))


def test_sample_of_seeded_row_is_independent_of_batch():
    requests = [
        {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0} | overrides
        for overrides in FILTERS
    ] * 9
    logits, seeds = torch.randn(len(requests), 30_000), torch.randint(2**62, (len(requests),))
    expected = torch.cat(
        [
            serveops.sample(logits[[row]], seeds[row].item(), row, **settings)
            for row, settings in enumerate(requests)
        ]
    )
    for batch_size in (2, 7, 300):
        rows = torch.randint(len(requests), (batch_size,))
        settings = {name: [requests[row][name] for row in rows.tolist()] for name in requests[0]}
        assert torch.equal(
            serveops.sample(logits[rows], seeds[rows], rows, **settings), expected[rows]
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_greedy_sample_finds_first_maximum_at_block_boundaries(dtype):
    ids = torch.tensor([0, 255, 256, 2047, 2048, 4095, 4096, 4400])
    logits = torch.full((len(ids), 4401), -2.0, dtype=dtype)
    logits[:, -1] = -1
    logits.scatter_(1, ids[:, None], -1.0)
    assert torch.equal(serveops.sample(logits, 0, 0, temperature=0), ids)
    logits.scatter_(1, ids[:, None], torch.nan)
    assert (serveops.sample(logits, 0, 0, temperature=0) == -1).all()


def test_sample_disables_none_setting_for_batch_or_row():
    logits = torch.randn(2, 300)
    enabled_values = {"temperature": 9.0, "top_k": 2, "top_p": 0.1, "min_p": 0.5}
    for name, disabled_value in {
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
    }.items():
        row_values = [disabled_value, enabled_values[name]]
        for value, equivalent_value in (
            (None, disabled_value),
            ([None, enabled_values[name]], row_values),
        ):
            for op, arguments in ((serveops.sample, (1, 2)), (serveops.top_logprobs, ([0, 1], 9))):
                actual, expected = (
                    op(logits, *arguments, **{name: setting})
                    for setting in (value, equivalent_value)
                )
                torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_compiled_step_accepts_new_seeds_steps_and_sizes_without_recompiling():
    def run_step(logits, history, lengths, seed, step, top_k, top_p):
        serveops.apply_penalties_(logits, history, lengths // 2, lengths, repetition=1.5)
        tokens = serveops.sample(logits, seed, step, temperature=0.7, top_k=top_k, top_p=top_p)
        return tokens, serveops.top_logprobs(logits, tokens, top_k)

    torch.compiler.reset()
    counter = CompileCounter()
    compiled_function = torch.compile(run_step, fullgraph=True, dynamic=True, backend=counter)
    for batch_size in (3, 4, 9):
        logits = torch.randn(batch_size, 100 * batch_size)
        history = torch.randint(99, (batch_size, 20))
        other_arguments = (
            history,
            torch.full((batch_size,), 20),
            2**40 + batch_size,
            batch_size + 30,
            batch_size + 40,
        )
        top_p = torch.rand(batch_size)
        actual, expected = (
            call(logits.clone(), *other_arguments, top_p) for call in (compiled_function, run_step)
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert counter.frame_count == 1


def test_ops_reject_invalid_scalar_for_meta_tensors():
    logits = torch.empty(2, 9, device="meta")
    with pytest.raises(ValueError, match=r"sample: top_p value 1\.5 must be in"):
        serveops.sample(logits, 0, 0, top_p=1.5)
    with pytest.raises(ValueError, match="apply_penalties_: frequency value nan must be finite"):
        serveops.apply_penalties_(logits, [[0]] * 2, [0] * 2, [1] * 2, frequency=float("nan"))
