"""The plugin's distributions, the passes that it skips, and its fallbacks."""

import logging
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from serveops import BackendError
from serveops.integrations.fastdeploy import readiness
from serveops.testing.devices import PaddleDevice
from tests.paddle.fastdeploy_plugin.oracle import compute_distribution

PROBABILITIES = [0.07, 0.38, 0.02, 0.22, 0.12, 0.16, 0.03]
REQUESTS = [
    {},
    {"top_k": 1, "top_p": 0.7},
    {"top_p": 0.7},
    {"top_p": 1e-5},
    {"top_k": 3},
    {"top_k": 3, "top_p": 0.7},
    {"top_k": 7, "top_p": 0.7, "min_p": 0.3},
    {"min_p": 0.4},
    {"min_p": 0.3, "top_p": 0.65},
    {"min_p": 0.5, "top_p": 0.9},
    {"min_p": 0.1, "top_k": 3, "top_p": 0.65},
    # Min-p leaves fewer than k tokens, so top-k does not renormalise.
    {"min_p": 0.4, "top_k": 4, "top_p": 0.65},
]
GREEDY = {"top_k": 1, "top_p": 0.7}


def make_metadata(requests, **flags):
    """Returns FastDeploy's sampling metadata with one slot for each of `requests`.

    Seeds differ by 4, which is the engine's seed increment per step.
    """
    fields = {"enable_early_stop": False, "keep_sampling_mask": False, **flags}
    for name, default in {"top_k": 0, "top_p": 1.0, "min_p": 0.0}.items():
        fields[f"{name}_list"] = [request.get(name, default) for request in requests]
        fields[name] = paddle.to_tensor(fields[f"{name}_list"]).unsqueeze(1)
    return SimpleNamespace(seed=paddle.arange(len(requests)).unsqueeze(1) * 4, **fields)


def make_logits(row_count):
    return paddle.to_tensor(PROBABILITIES).log().tile([row_count, 1]) + 3


def make_speculative_sampler(module, method="MTP", verify_strategy="TARGET_MATCH"):
    return module.SpeculativeSampler(
        SimpleNamespace(method=method, verify_strategy=verify_strategy)
    )


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def assert_frequencies(tokens, expected):
    frequencies = np.bincount(tokens, minlength=len(expected)) / len(tokens)
    assert frequencies == pytest.approx(expected, abs=0.02)
    assert ((frequencies == 0) == (expected == 0)).all()


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_packing_ops_run_speculative_step_on_engine_buffers(start_engine, is_imported_first):
    engine = start_engine(is_imported_first=is_imported_first)
    ids = paddle.to_tensor([[5, 6, 7], [0, 0, 0], [9, 0, 0], [0, 0, 0]])
    drafts = paddle.to_tensor([[0, 0], [0, 0], [8, 4], [0, 0]])
    seq_lens_this_time, encoder_lens, decoder_lens = (
        paddle.to_tensor(lengths, "int32") for lengths in ([3, 0, 2], [3, 0, 0, 0], [0, 0, 6, 0])
    )
    packed = engine.step.get_padding_offset(ids, seq_lens_this_time, None, None, 5)[0]
    assert packed.tolist() == [5, 6, 7, 9, 0]
    packed, _, cu_seqlens, _, output_cu_seqlens, slots, output_count = (
        engine.step.speculate_pre_process(
            5, ids, seq_lens_this_time, drafts, encoder_lens, decoder_lens
        )
    )
    output_arguments = slots[: output_count.item()], output_cu_seqlens, None, False
    rows = engine.ops.rebuild_padding(
        packed[:, None],
        cu_seqlens,
        seq_lens_this_time,
        decoder_lens,
        encoder_lens,
        *output_arguments,
    )
    assert rows.tolist() == [[7], [8], [4]]
    assert engine.ops.get_position_ids() == "upstream"


@pytest.mark.parametrize(
    ("sampling_class", "has_early_stop"),
    [
        *((name, False) for name in ("base", "air", "base_non_truncated", "rejection", "triton")),
        ("base", True),
        ("rejection", True),
    ],
)
def test_sampler_matches_engine_distribution_in_mixed_batch(
    start_engine, sampling_class, has_early_stop
):
    module = start_engine(('"base"', repr(sampling_class))).sampler
    row_count = 8000 * len(REQUESTS)
    # The engine's tables have more slots than the batch has rows.
    metadata = make_metadata(REQUESTS * 8001, enable_early_stop=has_early_stop)
    tokens = module.Sampler().forward(make_logits(row_count), metadata).tokens
    assert (tokens.shape, tokens.dtype) == ([row_count, 1], paddle.int64)
    for index, request in enumerate(REQUESTS):
        expected = compute_distribution(PROBABILITIES, sampling_class, **request)
        assert_frequencies(tokens.numpy()[index :: len(REQUESTS), 0], expected)
    assert module.calls[:2] == (["softmax", "min_p"] if has_early_stop else [])


@pytest.mark.parametrize("has_early_stop", [False, True])
def test_sampling_mask_has_kept_ids_and_their_log_mass(start_engine, has_early_stop):
    sampler = start_engine().sampler.Sampler()
    metadata = make_metadata(REQUESTS, keep_sampling_mask=True, enable_early_stop=has_early_stop)
    ids, is_valid, log_mass, row_count = sampler.forward(make_logits(len(REQUESTS)), metadata).mask
    assert (row_count, ids.dtype, is_valid.dtype) == (len(REQUESTS), paddle.int64, paddle.bool)
    for row, request in enumerate(REQUESTS):
        distribution = compute_distribution(PROBABILITIES, "base", **request)
        expected = [token for token in np.argsort(PROBABILITIES)[::-1] if distribution[token]]
        assert ids.numpy()[row, is_valid.numpy()[row]].tolist() == expected
        assert log_mass[row].exp().item() == pytest.approx(np.take(PROBABILITIES, expected).sum())


def test_sampler_keeps_logits_and_logs_each_replacement_once(start_engine, caplog):
    sampler, logits = start_engine().sampler.Sampler(), make_logits(2)
    for _ in range(2):
        output = sampler.forward(logits, make_metadata([{"top_p": 0.7}] * 2))
    assert output.logits.tolist() == make_logits(2).tolist()
    assert output.logprobs[0].exp().tolist() == pytest.approx(PROBABILITIES, rel=1e-5)
    assert caplog.messages == [
        "serveops replaces FastDeploy's softmax, min-p and top-k passes",
        "serveops replaces FastDeploy's sampling, with the distribution of the base class",
    ]


@pytest.mark.parametrize("has_early_stop", [False, True])
def test_sampler_returns_token_zero_for_nan_row(start_engine, has_early_stop):
    logits = make_logits(2)
    logits[1, 3] = np.nan
    metadata = make_metadata([GREEDY, {"top_p": 0.7}], enable_early_stop=has_early_stop)
    assert start_engine().sampler.Sampler().forward(logits, metadata).tokens.tolist() == [[1], [0]]


def test_early_stopper_receives_probabilities_and_logs_reason_once(start_engine, caplog):
    module = start_engine().sampler
    for _ in range(2):
        module.Sampler().forward(make_logits(1), make_metadata([{}], enable_early_stop=True))
    assert module.calls[-1][0].tolist() == pytest.approx(PROBABILITIES, rel=1e-5)
    [warning] = get_warnings(caplog)
    assert "early stopping reads the probabilities" in warning


def test_triton_class_keeps_filtered_logits_for_entropy(start_engine):
    module = start_engine(('"base"', '"triton"')).sampler
    sampler = module.Sampler(SimpleNamespace(model_config=SimpleNamespace(enable_entropy=True)))
    output = sampler.forward(make_logits(8000), make_metadata([{"top_k": 2}] * 8000))
    assert output.logits[0].isfinite().sum() == 2
    expected = compute_distribution(PROBABILITIES, "triton", top_k=2)
    assert_frequencies(output.tokens.numpy()[:, 0], expected)


@pytest.mark.parametrize("skips_softmax", [True, False])
@pytest.mark.parametrize(("method", "slots"), [("MTP", [3, 3]), ("NAIVE", [3])])
def test_speculative_sampler_applies_top_k_after_idle_slots(
    start_engine, method, slots, skips_softmax
):
    module = start_engine().sampler
    module.envs.FD_DETERMINISTIC_LOG_MODE = not skips_softmax
    sampler = make_speculative_sampler(module, method)
    share_inputs = {"batch_id_per_token_output": paddle.to_tensor([*slots, -1, -1], "int32")}
    metadata = make_metadata([{}, {}, {}, GREEDY], share_inputs=share_inputs)
    for _ in range(20):
        metadata.seed += 16
        tokens = sampler.forward(make_logits(len(slots)), metadata, 64, share_inputs).tokens
        assert tokens.tolist() == [[1]] * len(slots)
    assert ("softmax" not in module.calls) is skips_softmax


@pytest.mark.parametrize(("method", "min_p"), [("MTP", 0.0), ("NAIVE", 0.4)])
def test_speculative_sampler_applies_min_p_only_for_naive_method(start_engine, method, min_p):
    sampler = make_speculative_sampler(start_engine().sampler, method)
    metadata = make_metadata([GREEDY] + [{"top_p": 0.9, "min_p": 0.4}] * 8000)
    # Under MTP all rows belong to one slot, and differ only in their seeds.
    slots = paddle.arange(1, 8001) if method == "NAIVE" else paddle.ones([8000], "int64")
    output = sampler.forward(make_logits(8000), metadata, 64, {"batch_id_per_token_output": slots})
    expected = compute_distribution(PROBABILITIES, "base", top_p=0.9, min_p=min_p)
    assert_frequencies(output.tokens.numpy()[:, 0], expected)


def test_speculative_sampling_mask_uses_slot_of_each_accepted_token(start_engine):
    sampler = make_speculative_sampler(start_engine().sampler)
    share_inputs = {
        "batch_id_per_token_output": paddle.to_tensor([0, 0, 2, 2], "int32"),
        "seq_lens_this_time": paddle.to_tensor([2, 0, 2], "int32"),
        "accept_num": paddle.to_tensor([1, 0, 2, 0], "int32"),
        "accepted_rows": paddle.to_tensor([0, 2, 3]),
    }
    metadata = make_metadata([GREEDY, {}, {"top_k": 3}, {}], keep_sampling_mask=True)
    output = sampler.forward(make_logits(4), metadata, 64, share_inputs=share_inputs)
    assert output.mask[1].sum(1).tolist() == [1, 3, 3]


def test_verification_strategies_receive_their_inputs(start_engine, caplog):
    module, share_inputs = start_engine().sampler, {"batch_id_per_token_output": paddle.arange(1)}
    arguments = make_logits(1), make_metadata([{}]), 64, share_inputs
    greedy_output = make_speculative_sampler(module, verify_strategy="GREEDY").forward(*arguments)
    assert (greedy_output.tokens.tolist(), module.calls) == ([1], [])
    top_p_output = make_speculative_sampler(module, verify_strategy="TOPP").forward(*arguments)
    assert top_p_output.tokens[0].tolist() == pytest.approx(PROBABILITIES, rel=1e-5)
    [warning] = get_warnings(caplog)
    assert "topp verification strategy" in warning


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("output.logits = logits", "output.logits = probs.log()"), "in `output.logits = probs"),
        (("F.log_softmax(logits)", "F.softmax(logits).log()"), "uses probabilities in"),
        (("p_done_idxs=()", "p_done_idxs=(), *, unknown=None"), None),
        (("return_mask=False", "return_mask=False, order=None"), "expected _apply_triton"),
    ],
)
def test_sampler_keeps_softmax_when_engine_code_is_unknown(start_engine, edit, reason, caplog):
    module = start_engine(edit).sampler
    assert module.Sampler().forward(make_logits(1), make_metadata([GREEDY])).tokens.item() == 1
    assert ("softmax" in module.calls) is bool(reason)
    assert [reason in warning for warning in get_warnings(caplog)] == [True] * bool(reason)


@pytest.mark.parametrize(
    ("edit", "reason", "is_packing_replaced", "is_sampling_replaced"),
    [
        (("lambda: True", "lambda: False"), "the platform is not CUDA", False, False),
        (("rebuild_padding =", "rebuild ="), "has no rebuild_padding", False, True),
        (("top_k=None, topp_seed=None", "seed=None"), "expected _sample_from_probs(", True, False),
    ],
)
def test_register_skips_unknown_engine_parts_with_one_warning(
    start_engine, edit, reason, is_packing_replaced, is_sampling_replaced, caplog
):
    engine = start_engine(edit)
    [warning] = caplog.messages
    assert reason in warning
    assert hasattr(engine.ops.get_padding_offset, "__wrapped__") is is_packing_replaced
    assert hasattr(engine.sampler._sample_from_probs, "__wrapped__") is is_sampling_replaced


def raise_build_error(*arguments):
    raise BackendError("building paddle_cuda failed")


@pytest.mark.parametrize(
    ("target", "replacement", "reason"),
    [
        ((PaddleDevice, "to_numpy"), lambda self, x: x.numpy() + 1, "differs from its reference"),
        (("serveops.fastdeploy.get_backend",), raise_build_error, "building paddle_cuda failed"),
    ],
    ids=["mismatch", "build"],
)
def test_plugin_falls_back_with_one_warning_when_startup_check_fails(
    start_engine, target, replacement, reason, monkeypatch, caplog, request
):
    readiness.are_kernels_verified.cache_clear()
    request.addfinalizer(readiness.are_kernels_verified.cache_clear)
    monkeypatch.setattr(*target, replacement)
    engine = start_engine()
    output = engine.sampler.Sampler().forward(
        make_logits(1), make_metadata([{}], keep_sampling_mask=True)
    )
    assert engine.ops.rebuild_padding() == output.tokens == output.mask == "upstream"
    [warning] = caplog.messages
    assert reason in warning
