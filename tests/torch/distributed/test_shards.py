"""The kernels of serveops.distributed, with every rank in one process."""

import numpy as np
import pytest
import torch

import serveops
from serveops import VocabShard
from serveops.distributed.rank_state import RankState
from serveops.reference.gumbel_max import compute_gumbel_noise
from serveops.testing.ranks import run_exchanges, run_on_each_rank, slice_shard_columns
from tests.support.shard_inputs import (
    assert_logprobs_match,
    assert_results_identical,
    make_edge_case_rows,
    make_even_shards,
    make_filter_combinations,
    make_random_bitmask,
    make_uneven_shards,
)

VOCAB_SIZE = 3001
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
HALVES = [VocabShard(0, 150), VocabShard(150, 300)]
FULL_MASK = torch.full((2, 10), -1, dtype=torch.int32)


def assert_matches_unsharded_ops(logits, shards, k=5, max_top_k=None, **keywords):
    sampled_tokens = run_on_each_rank(
        logits, shards, seeds=3, steps=9, max_top_k=max_top_k, **keywords
    )
    assert_results_identical(sampled_tokens)
    assert sampled_tokens[0].tolist() == serveops.sample(logits, 3, 9, **keywords).tolist()
    # `tokens` mixes sampled ids, arbitrary ids and padding.
    tokens = sampled_tokens[0].clone()
    tokens[::2] = torch.arange(len(tokens))[::2] * 37 % (logits.shape[1] + 1) - 1
    logprobs = run_on_each_rank(logits, shards, tokens=tokens, k=k, max_top_k=max_top_k, **keywords)
    assert_results_identical(logprobs)
    assert_logprobs_match(logprobs[0], logits, tokens, k, **keywords)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rank_count", [1, 3, 8])
@pytest.mark.compute_sanitizer
def test_sharded_ops_match_unsharded_for_mixed_batch(device, rank_count, dtype):
    filters = make_filter_combinations(VOCAB_SIZE)
    logits = make_edge_case_rows(VOCAB_SIZE).to(device.kind, dtype)
    rows = torch.arange(len(filters["top_k"])).repeat(len(logits))
    logits = logits.repeat_interleave(len(filters["top_k"]), dim=0)
    rows[5] = -1
    mask = make_random_bitmask(len(rows), VOCAB_SIZE - 40) if rank_count == 3 else None
    assert_matches_unsharded_ops(
        logits,
        make_uneven_shards(VOCAB_SIZE, rank_count),
        70,
        rows=rows,
        token_bitmask=mask,
        **filters,
    )


@pytest.mark.parametrize("max_top_k", [None, 0, 20, 128, 500])
@pytest.mark.parametrize("tensor_names", ["", "top_k", "top_p", "temperature min_p", "top_k top_p"])
def test_sharded_ops_match_unsharded_for_scalar_and_tensor_filters(device, tensor_names, max_top_k):
    logits = make_edge_case_rows(1000).to(device.kind)
    for values in zip(
        *(column.tolist() for column in make_filter_combinations(1000).values()), strict=True
    ):
        settings = dict(zip(("temperature", "top_k", "top_p", "min_p"), values, strict=True))
        if max_top_k is None or not max_top_k < settings["top_k"] < 1000:
            settings.update({name: torch.tensor(settings[name]) for name in tensor_names.split()})
            assert_matches_unsharded_ops(
                logits, make_even_shards(1000, 2), max_top_k=max_top_k, **settings
            )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("filter_order", ["min_p_last", "joint"])
@pytest.mark.compute_sanitizer
def test_sharded_ops_match_unsharded_in_each_filter_order_for_mixed_batch(
    device, filter_order, dtype
):
    filters = make_filter_combinations(VOCAB_SIZE)
    row_count = len(filters["top_k"])
    logits = make_edge_case_rows(VOCAB_SIZE).to(device.kind, dtype)
    rows = torch.arange(row_count).repeat(len(logits))
    logits = logits.repeat_interleave(row_count, dim=0)
    keywords = {
        "rows": rows,
        "token_bitmask": make_random_bitmask(len(rows), VOCAB_SIZE),
        **filters,
    }
    shards = make_uneven_shards(VOCAB_SIZE, 3)
    assert_matches_unsharded_ops(logits, shards, 70, filter_order=filter_order, **keywords)
    default_order_tokens = serveops.sample(logits, 3, 9, **keywords)
    reordered_tokens = serveops.sample(logits, 3, 9, filter_order=filter_order, **keywords)
    assert not torch.equal(reordered_tokens, default_order_tokens)


@pytest.mark.parametrize("filter_order", ["min_p_last", "joint"])
@pytest.mark.parametrize("top_k", [0, 7, 128, 300])
@pytest.mark.parametrize(("min_p", "max_top_k"), [(0.0, None), (0.2, None), (0.2, 300)])
def test_sharded_ops_match_unsharded_in_each_filter_order_for_scalars(
    device, filter_order, top_k, min_p, max_top_k
):
    logits = make_edge_case_rows(1000).to(device.kind).repeat(4, 1)
    settings = {"top_k": top_k, "top_p": 0.3, "min_p": min_p, "filter_order": filter_order}
    assert_matches_unsharded_ops(logits, make_even_shards(1000, 2), max_top_k=max_top_k, **settings)


@pytest.mark.parametrize(
    ("settings", "filter_order", "expected"),
    [
        ({"top_k": 3, "min_p": 0.6}, "min_p_first", [1, 0]),
        ({"top_k": 3, "min_p": 0.6}, "min_p_last", [4 / 7, 3 / 7]),
        ({"top_k": 2}, "min_p_last", [1, 0]),
        ({"top_k": 2}, "joint", [4 / 7, 3 / 7]),
    ],
)
def test_top_logprobs_gives_distribution_of_filter_order(device, settings, filter_order, expected):
    logits = torch.tensor([[0.1, 0.3, 0.2, 0.4]], device=device.kind).log()
    keywords = {"tokens": [3], "k": 2, "top_p": 0.5, "filter_order": filter_order, **settings}
    for result in run_on_each_rank(logits, [VocabShard(0, 2), VocabShard(2, 4)], **keywords):
        assert result.top_logprobs[0].exp().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("vocab_size", [0, 1, 2, 33])
def test_sharded_ops_accept_more_ranks_than_tokens(device, vocab_size):
    logits = torch.arange(54.0 * vocab_size).view(54, vocab_size).sin().to(device.kind)
    assert_matches_unsharded_ops(
        logits,
        make_uneven_shards(vocab_size, 5),
        k=vocab_size,
        **make_filter_combinations(vocab_size),
    )
    assert_matches_unsharded_ops(
        logits, make_uneven_shards(vocab_size, 5), k=vocab_size, temperature=0.0
    )
    assert_matches_unsharded_ops(
        logits[:0], make_uneven_shards(vocab_size, 5), k=vocab_size, top_p=0.5
    )


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0}, {"top_k": 9}, {"top_p": 0.5}], ids=str
)
def test_sharded_ops_invalidate_row_that_is_nonfinite_on_one_rank(device, settings):
    logits = torch.arange(6 * 300.0).view(6, 300).sin().to(device.kind)
    logits[0, 299], logits[1, 0], logits[2], logits[3, :150] = np.nan, np.inf, -np.inf, -np.inf
    logits[4, 160] = np.nan
    mask = torch.full((6, 10), -1, dtype=torch.int32)
    mask[4, 5] = -2
    assert_matches_unsharded_ops(logits, HALVES, token_bitmask=mask, **settings)
    assert (serveops.sample(logits, 0, 0, token_bitmask=mask) >= 0).tolist() == [0, 0, 0, 1, 1, 1]


def test_sample_accepts_strided_logits_with_surplus_columns(device):
    logits = make_edge_case_rows(VOCAB_SIZE).to(device.kind)
    rank_states = []
    for shard in make_uneven_shards(VOCAB_SIZE, 2):
        padded_logits = torch.nn.functional.pad(
            slice_shard_columns(logits, shard), (0, 5), value=np.inf
        )
        rank_states.append(RankState(padded_logits.T.contiguous().T, shard, top_p=0.9))
    run_exchanges(rank_states)
    assert rank_states[1].get_result().tolist() == serveops.sample(logits, 0, 0, top_p=0.9).tolist()


def call_and_check_faults(function, *arguments, **keywords):
    """Calls `function` and then `serveops.check`, so that an invalid value raises on any device."""
    function(*arguments, **keywords)
    serveops.check()


def assert_every_rank_reports(device, rank_states, message, fallback_value):
    summaries = torch.stack([rank_state.summary for rank_state in rank_states])
    for rank_state in rank_states:
        with pytest.raises(ValueError, match=message):
            call_and_check_faults(rank_state.merge_message, summaries)
        if device.defers_faults:
            result = rank_state.get_result()
            assert (result if fallback_value == -1 else result.ranks)[-1].item() == fallback_value


@pytest.mark.parametrize(
    ("shared_keywords", "second_rank_keywords", "message"),
    [
        ({}, {"temperature": [1, -1]}, "sample: row 1: temperature value -1 must be >= 0"),
        ({"seeds": [1, 2], "rows": [0, 1]}, {"rows": [0, 2]}, "row 1: rows value 2 must be"),
        (
            {"seeds": [1, 2]},
            {"seeds": [1, 3]},
            "row 1: the settings, seeds, steps and tokens of rank 1 must equal",
        ),
        (
            {"rows": [0, 1]},
            {"rows": [0, -1]},
            "row 1: the settings, seeds, steps and tokens of rank 1 must equal",
        ),
        (
            {"top_k": [300, 21], "max_top_k": 20},
            {},
            "row 1: top_k value 21 must be at most max_top_k",
        ),
        ({}, {"shard": HALVES[0]}, "150. with no overlap or gap"),
        ({"token_bitmask": torch.ones(2, 300).int()}, {}, "token_bitmask has 300 columns"),
        ({"token_bitmask": FULL_MASK[:, :5]}, {}, "token_bitmask has 5 columns, about the width"),
        ({}, {"token_bitmask": FULL_MASK}, "token_bitmask differs between rank 1 and"),
        (
            {"token_bitmask": FULL_MASK},
            {"token_bitmask": FULL_MASK - torch.eye(10, dtype=torch.int32)[[3, 9]]},
            "token_bitmask differs between rank 1 and",
        ),
        (
            {"top_p": 0.9, "min_p": 0.1},
            {"filter_order": "min_p_last"},
            "tokens of rank 1 must equal",
        ),
        ({"top_k": 20}, {"top_k": 50}, "rank 1 differs from rank 0"),
        ({"tokens": [0, 300]}, {}, "top_logprobs: row 1: token id 300 must be in"),
    ],
)
def test_merge_reports_invalid_value_on_every_rank(
    device, shared_keywords, second_rank_keywords, message
):
    logits = torch.zeros(2, 150, device=device.kind)
    rank_states = [
        RankState(logits, HALVES[0], **shared_keywords),
        RankState(logits, **{"shard": HALVES[1], **shared_keywords, **second_rank_keywords}),
    ]
    assert_every_rank_reports(
        device, rank_states, message, 0 if "tokens" in shared_keywords else -1
    )


@pytest.mark.parametrize(
    "bounds",
    [
        [(0, 64), (0, 64), (128, 192)],
        [(0, 64), (32, 64, 0, 96, 128)],
        [(0, 64), (63, 127), (128, 192)],
        [(0, 48), (16, 32), (32, 48), (80, 128)],
    ],
)
def test_merge_rejects_overlap_and_gap_of_equal_size(device, bounds):
    logits = torch.zeros(1, 64, device=device.kind)
    rank_states = [RankState(logits, VocabShard(*shard_bounds)) for shard_bounds in bounds]
    assert_every_rank_reports(device, rank_states, "no overlap or gap", -1)


@pytest.mark.parametrize(
    ("vocab_size", "rank_count", "column_count"),
    [(1024, 2, 1024), (1000, 2, 1024), (1000, 2, 1000), (1000, 8, 1000), (1024, 4, 512)],
)
def test_merge_rejects_gathered_logits(device, vocab_size, rank_count, column_count):
    logits = torch.zeros(1, column_count, device=device.kind)
    shards = [VocabShard.of_rank(vocab_size, rank, rank_count) for rank in range(rank_count)]
    rank_states = [RankState(logits, shard) for shard in shards]
    assert_every_rank_reports(device, rank_states, "as wide as the vocabulary or as two shards", -1)


def test_merge_accepts_padding_after_added_ids(device):
    logits = make_edge_case_rows(1026).to(device.kind)
    rank_states = []
    for rank in range(2):
        shard = VocabShard.of_rank(1010, rank, 2, added_vocab_size=16)
        columns = slice_shard_columns(logits, shard)
        padded_logits = torch.nn.functional.pad(columns, (0, 544 - columns.shape[1]), value=np.inf)
        rank_states.append(RankState(padded_logits, shard))
    run_exchanges(rank_states)
    assert rank_states[1].get_result().tolist() == serveops.sample(logits, 0, 0).tolist()


@pytest.mark.parametrize(
    ("vocab_size", "rank_count"), [(1024, 2), (1000, 4), (50257, 2), (3001, 8)]
)
def test_merge_rejects_bitmask_split_like_logits(device, vocab_size, rank_count):
    logits = torch.zeros(1, vocab_size, device=device.kind)
    mask = make_random_bitmask(1, vocab_size)
    rank_states = []
    for rank, mask_part in enumerate(mask.chunk(rank_count, 1)):
        shard = VocabShard.of_rank(vocab_size, rank, rank_count)
        rank_states.append(
            RankState(slice_shard_columns(logits, shard), shard, token_bitmask=mask_part)
        )
    assert_every_rank_reports(device, rank_states, "about the width of one shard", -1)


@pytest.mark.parametrize("word_count", [1, 6, 9])
def test_merge_accepts_narrow_bitmask_of_whole_vocabulary(device, word_count):
    mask = make_random_bitmask(9, 32 * word_count)
    assert_matches_unsharded_ops(
        make_edge_case_rows(300).to(device.kind), HALVES, token_bitmask=mask
    )


def test_merge_reports_different_batch_size_before_reading_other_fields(device):
    rank_states = [
        RankState(torch.zeros(batch_size, 150, device=device.kind), shard)
        for batch_size, shard in zip((3, 1), HALVES, strict=True)
    ]
    # A transport that delivers a short message leaves the rest of the buffer uninitialised.
    received_summaries = torch.full(
        (2, *rank_states[0].summary.shape), -(2**55) - 1, device=device.kind
    )
    received_summaries[0], received_summaries[1, :1] = (
        rank_states[0].summary,
        rank_states[1].summary,
    )
    with pytest.raises(ValueError, match=r"sample: row \d: rank 1 differs from rank 0"):
        call_and_check_faults(rank_states[0].merge_message, received_summaries)


def test_merge_rejects_k_above_vocabulary_size(device):
    rank_state = RankState(torch.zeros(1, 3, device=device.kind), VocabShard(0, 3), tokens=[0], k=4)
    assert_every_rank_reports(
        device, [rank_state], "k value 4 must be at most the vocabulary size", 0
    )


@pytest.mark.parametrize(("vocab_size", "rank_count"), [(3000, 1), (120, 4)])
def test_merge_reports_candidate_overflow_for_logits_derived_from_noise(
    device, vocab_size, rank_count
):
    """Each token outscores all tokens with higher logits. With 4 ranks only the merge overflows."""
    logits = -0.5 * compute_gumbel_noise(np.array([0]), np.array([0]), np.arange(vocab_size))
    logits = torch.tensor(logits, dtype=torch.float32, device=device.kind)
    shards = make_even_shards(vocab_size, rank_count)
    rank_states = [
        RankState(slice_shard_columns(logits, shard), shard, top_p=0.9) for shard in shards
    ]
    assert_every_rank_reports(device, rank_states, "sampling candidates", -1)


@pytest.mark.parametrize(
    ("keywords", "error_type", "message"),
    [
        ({"shard": VocabShard(0, 4, 1, 9, 10)}, ValueError, "at least the shard's 6 columns"),
        ({"shard": VocabShard(2**31 - 1, 2**31)}, ValueError, "the end of the shard"),
        ({"shard": 4}, TypeError, "shard must be a VocabShard"),
        ({"top_p": 2.0}, ValueError, "sample: top_p value 2 must be in"),
        ({"filter_order": "top_k_first"}, ValueError, "filter_order must be"),
        ({"max_top_k": -1}, ValueError, "max_top_k must be at least 0"),
        ({"tokens": [0], "k": 129}, ValueError, "top_logprobs: k must be between 0 and 128"),
        ({"logits": np.zeros((1, 5), np.float32)}, TypeError, "must be a torch tensor"),
    ],
)
def test_rank_state_rejects_invalid_arguments(device, keywords, error_type, message):
    logits = torch.zeros(1, 5, device=device.kind)
    with pytest.raises(error_type, match=message):
        RankState(**{"logits": logits, "shard": VocabShard(0, 5), **keywords})


def test_rank_state_rejects_unsupported_device():
    with torch._subclasses.FakeTensorMode():
        logits = torch.empty(1, 5, device="xla")
    with pytest.raises(NotImplementedError, match="no kernel for shards on the xla device"):
        RankState(logits, VocabShard(0, 5))


@pytest.mark.parametrize("rank_count", [1, 4])
def test_adjust_logits_on_shards_matches_unsharded(device, rank_count):
    generator = torch.Generator().manual_seed(rank_count)
    logits = make_edge_case_rows(VOCAB_SIZE).half()
    history = torch.randint(-1, VOCAB_SIZE, (9, 900), generator=generator), [300] * 9, [800] * 9
    sequences = torch.randint(VOCAB_SIZE, (9, 200, 2), generator=generator)
    sequences[:, :80, 1], sequences[:, 80:160, 0] = -1, history[0][:, 799:800].clamp(min=0)
    values = torch.randn(9, 200, generator=generator)
    keywords = {"repetition": 1.3, "frequency": 0.1, "bias_sequences": sequences}
    unsharded_logits = serveops.adjust_logits(logits, *history, bias_values=values, **keywords)
    for shard in make_uneven_shards(VOCAB_SIZE, rank_count):
        local_logits = slice_shard_columns(logits, shard)
        for input_logits in (local_logits.to(device.kind), local_logits.numpy()):
            actual = serveops.adjust_logits(
                input_logits, *history, bias_values=values, shard=shard, **keywords
            )
            assert_results_identical(
                [torch.as_tensor(actual).cpu(), slice_shard_columns(unsharded_logits, shard)]
            )


def test_adjust_logits_on_shard_rejects_narrow_logits_and_invalid_ids(device):
    logits = torch.zeros(1, 150)
    for input_logits in (logits.to(device.kind), logits.numpy()):
        with pytest.raises(ValueError, match="at least the shard's 151 columns"):
            serveops.adjust_logits(input_logits, [[0]], [0], [1], shard=VocabShard(0, 151))
        for shard in HALVES:
            rules = {"bias_sequences": [[[299], [-2]]], "bias_values": [[1.0, 1.0]]}
            with pytest.raises(ValueError, match="token id -2 must be in"):
                call_and_check_faults(
                    serveops.adjust_logits, input_logits, [[7]], [0], [1], shard=shard, **rules
                )


@pytest.mark.parametrize(("rank", "rank_count"), [(0, 2), (1, 2), (0, 4), (2, 4)])
def test_adjust_logits_on_shard_rejects_gathered_logits(device, rank, rank_count):
    logits, shard = torch.zeros(1, 1000), VocabShard.of_rank(1000, rank, rank_count)
    for input_logits in (logits.to(device.kind), logits.numpy()):
        with pytest.raises(ValueError, match="not the whole vocabulary"):
            serveops.adjust_logits(input_logits, [[0]], [0], [1], shard=shard)
