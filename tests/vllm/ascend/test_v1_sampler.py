"""vllm-ascend's real V1 sampler on the simulated NPU, against vLLM's own on the host."""

import importlib
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import (
    BatchUpdate,
    LogitBiasLogitsProcessor,
    LogitsProcessors,
    MinPLogitsProcessor,
)
from vllm.v1.sample.metadata import SamplingMetadata

import serveops
from serveops.integrations.vllm.patch_targets import RUNNER
from serveops.integrations.vllm_ascend.patch_targets import V1_SAMPLER
from tests.ascend.host_operators import HostOperatorMode
from tests.vllm.plugin import alter_source, reload_plugin

IS_0_23 = metadata.version("vllm-ascend").startswith("0.23.")
ROW_COUNT, VOCAB_SIZE = 4, 5000
LOGITS = torch.randn(ROW_COUNT, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 3


@pytest.fixture(autouse=True)
def eager_ranks(monkeypatch):
    """Replaces vLLM's `batched_count_greater_than`, whose compilation needs a code generator."""
    monkeypatch.setattr(
        "vllm.v1.sample.sampler.batched_count_greater_than", lambda x, values: (x >= values).sum(-1)
    )
    yield
    serveops.check()


def create_ascend_sampler(**options):
    from vllm_ascend.sample.sampler import AscendSampler

    return AscendSampler(**options)


def create_host_sampler(**options):
    from vllm.v1.sample.sampler import Sampler

    return Sampler(**options)


def create_metadata(device, **fields):
    """Returns vLLM's sampling metadata on `device`, with `fields` overriding the defaults.

    The batch is greedy unless `fields` has a temperature. Lists of numbers become tensors.
    """
    temperature = fields.get("temperature")
    defaults = {
        **dict.fromkeys(("temperature", "top_p", "top_k", "max_num_logprobs", "prompt_token_ids")),
        **dict.fromkeys(("frequency_penalties", "presence_penalties", "repetition_penalties")),
        "all_greedy": temperature is None,
        "all_random": temperature is not None and all(temperature),
        "no_penalties": "prompt_token_ids" not in fields,
        "generators": {},
        "output_token_ids": [],
        "allowed_token_ids_mask": None,
        "bad_words_token_ids": {},
        "logitsprocs": LogitsProcessors(),
    }
    for name, value in fields.items():
        is_table = isinstance(value, list) and name != "output_token_ids"
        defaults[name] = torch.tensor(value).to(device) if is_table else value
    return SamplingMetadata(**defaults)


def run_sampler(logits=LOGITS, sampler=None, **fields):
    sampler, batch = sampler or create_ascend_sampler(), create_metadata("npu", **fields)
    with HostOperatorMode() as operator_mode:
        output = sampler(logits.npu(), batch)
    assert output.sampled_token_ids.dtype == torch.int32
    return SimpleNamespace(
        tokens=output.sampled_token_ids.cpu()[:, 0].tolist(),
        logprobs=output.logprobs_tensors,
        ops={name.partition(".")[0] for name in operator_mode.op_names},
    )


def create_generators(*row_seed_pairs):
    return {row: torch.Generator("npu").manual_seed(seed) for row, seed in row_seed_pairs}


def create_min_p_processor(min_ps):
    vllm_config = SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=8))
    processor = MinPLogitsProcessor(vllm_config, torch.device("npu"), False)
    added_requests = [
        (row, SamplingParams(min_p=min_p), None, []) for row, min_p in enumerate(min_ps)
    ]
    processor.update_state(BatchUpdate(len(min_ps), [], added_requests, []))
    return LogitsProcessors([processor])


def test_seeded_requests_match_sample_without_sort_or_noise_tensor():
    filters = {"temperature": [0, 0.7, 1, 2], "top_k": [VOCAB_SIZE, 20, VOCAB_SIZE, 900]}
    filters["top_p"], min_p = [1, 0.9, 0.5, 1], [0, 0, 0, 0.1]
    generators = create_generators(*enumerate([5, 6, -7, 8]))
    for step in range(3):
        output = run_sampler(
            **filters, generators=generators, logitsprocs=create_min_p_processor(min_p)
        )
        expected = serveops.sample(LOGITS.numpy(), [5, 6, -7, 8], step, **filters, min_p=min_p)
        assert output.tokens == expected.tolist()
    assert "serveops::sample" in output.ops
    assert not output.ops & {"aten::sort", "aten::exponential_", "aten::_softmax", "aten::argmax"}


def test_seeded_request_ignores_other_rows_and_discarded_tokens():
    unbatched_tokens = run_sampler(
        LOGITS[2:3], temperature=[9.0], generators=create_generators((0, 11))
    ).tokens
    generators = create_generators((2, 11))
    run_sampler(temperature=[9.0] * ROW_COUNT, generators=generators)
    generators[2].set_offset(generators[2].get_offset() - 4)  # As the runner does in a prefill.
    assert (
        run_sampler(temperature=[9.0] * ROW_COUNT, generators=generators).tokens[2:3]
        == unbatched_tokens
    )


def test_unseeded_requests_differ_by_row_and_step_but_not_by_rank():
    def sample_two_steps(seed, **fields):
        torch.npu.manual_seed(seed)
        uniform_logits = torch.zeros(ROW_COUNT, VOCAB_SIZE)
        return [
            run_sampler(uniform_logits, temperature=[1.0] * ROW_COUNT, **fields).tokens
            for _ in range(2)
        ]

    seed_0_tokens = sample_two_steps(0)
    assert seed_0_tokens == sample_two_steps(0)
    assert len(np.unique([seed_0_tokens, sample_two_steps(1)])) == 4 * ROW_COUNT
    assert (
        len(np.unique(sample_two_steps(0, generators=create_generators((0, 0))))) == 2 * ROW_COUNT
    )


def test_sampler_penalties_match_upstream():
    top_ids = LOGITS.argsort(descending=True)[:, :3].tolist()
    fields = {
        "prompt_token_ids": [
            [ids[0], VOCAB_SIZE if row else ids[1]] for row, ids in enumerate(top_ids)
        ],
        "repetition_penalties": [1.7, 1, 1.2, 1],
        "frequency_penalties": [0, 0.4, 2, 0],
        "presence_penalties": [0, 1.5, -0.5, 0],
    }
    for output_ids in ([[], top_ids[1] * 2, [top_ids[2][1], -1], [3]], [[]] * ROW_COUNT):
        expected = create_host_sampler().apply_penalties(
            LOGITS.clone(), create_metadata("cpu", **fields), output_ids
        )
        sampler = create_ascend_sampler()
        with HostOperatorMode():
            actual = sampler.apply_penalties(
                LOGITS.npu(), create_metadata("npu", **fields), output_ids
            )
        torch.testing.assert_close(actual.cpu(), expected)
        output = run_sampler(**fields, output_token_ids=output_ids)
        assert output.tokens == expected.argmax(1).tolist() != LOGITS.argmax(1).tolist()
        assert "serveops::apply_penalties_" in output.ops


@pytest.mark.parametrize(
    ("logprobs_mode", "logprob_count", "expected_ops"),
    [
        ("raw_logprobs", 0, {"sample", "top_logprobs"}),
        ("raw_logprobs", 20, {"sample", "top_logprobs"}),
        ("raw_logits", 5, {"sample", "top_logprobs"}),
        ("raw_logprobs", 129, {"sample"}),
        ("processed_logprobs", 5, {"top_logprobs"}),
    ],
)
def test_sampler_logprobs_match_upstream(logprobs_mode, logprob_count, expected_ops):
    expected = create_host_sampler(logprobs_mode=logprobs_mode)(
        LOGITS.clone(), create_metadata("cpu", max_num_logprobs=logprob_count)
    )
    # Rows at temperature 0 in a batch whose `all_greedy` is False.
    greedy_fields = {"temperature": [0.0] * ROW_COUNT} if logprobs_mode.startswith("raw") else {}
    output = run_sampler(
        sampler=create_ascend_sampler(logprobs_mode=logprobs_mode),
        max_num_logprobs=logprob_count,
        **greedy_fields,
    )
    for actual, reference in zip(output.logprobs[:3], expected.logprobs_tensors[:3], strict=True):
        torch.testing.assert_close(actual.cpu(), reference)
    assert {
        op for op in ("sample", "top_logprobs") if f"serveops::{op}" in output.ops
    } == expected_ops


def test_sampler_gives_valid_ids_for_nan_row():
    output = run_sampler(torch.full((1, 9), torch.nan), temperature=[1.0], max_num_logprobs=2)
    assert output.tokens == [0]
    assert output.logprobs.logprob_token_ids.tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("invalid_logit", [torch.inf, torch.nan])
@pytest.mark.parametrize("fields", [{}, {"temperature": [0.0]}, {"temperature": [1.0]}], ids=str)
def test_sampler_gives_allowed_token_for_row_with_invalid_logit(invalid_logit, fields):
    logits = torch.tensor([[0, 3, 0, 0, 0, invalid_logit]])
    forbidden_mask = [[True, False, True, True, True, False]]
    assert run_sampler(logits, allowed_token_ids_mask=forbidden_mask, **fields).tokens == [5]


def test_sampler_returns_token_with_infinite_logit_bias():
    processor = LogitBiasLogitsProcessor(None, torch.device("npu"), False)
    added_requests = [(0, SamplingParams(logit_bias={7: torch.inf}), None, [])]
    processor.update_state(BatchUpdate(1, [], added_requests, []))
    output = run_sampler(LOGITS[:1], temperature=[1.0], logitsprocs=LogitsProcessors([processor]))
    assert output.tokens == [7]


def return_upstream_marker(*arguments):
    return "upstream"


def test_penalties_and_logprobs_fall_back_for_sharded_logits(configure_ascend):
    from serveops.integrations.vllm_ascend import sampler

    configure_ascend(enable_reduce_sample=True)
    batch = create_metadata("npu", prompt_token_ids=[[1]])
    assert (
        sampler._apply_penalties(return_upstream_marker, LOGITS.npu(), batch, [[2]]) == "upstream"
    )
    assert sampler._gather_logprobs(return_upstream_marker, LOGITS.npu(), 2, None) == "upstream"


@pytest.mark.parametrize(
    "reason", ["enable_reduce_sample", "enable_async_exponential", "processor", "all_greedy"]
)
def test_sample_falls_back_for_unsupported_step(reason, configure_ascend):
    from serveops.integrations.vllm_ascend import sampler

    fields = {} if reason == "all_greedy" else {"temperature": [1.0] * ROW_COUNT}
    if reason == "processor":
        fields["logitsprocs"] = LogitsProcessors(
            [SimpleNamespace(is_argmax_invariant=lambda: True)]
        )
    elif reason != "all_greedy":
        configure_ascend(**{reason: True})
    batch = create_metadata("npu", **fields)
    with HostOperatorMode():
        result = sampler._sample_tokens(
            create_ascend_sampler(), return_upstream_marker, LOGITS.npu(), batch
        )
    is_removed_option = reason == "enable_async_exponential" and not IS_0_23
    assert (result == "upstream") is not is_removed_option


def test_greedy_step_on_sharded_logits_runs_no_serveops_op(configure_ascend, monkeypatch):
    configure_ascend(enable_reduce_sample=True)
    single_rank_group = SimpleNamespace(rank_in_group=0, all_gather=lambda tensor, dim: tensor)
    monkeypatch.setattr(f"{V1_SAMPLER.module}.get_tp_group", lambda: single_rank_group)
    output = run_sampler(max_num_logprobs=2)
    assert output.tokens == LOGITS.argmax(1).tolist()
    assert not any(op.startswith("serveops") for op in output.ops)


@pytest.fixture
def unpatched_class(monkeypatch):
    from vllm.v1.sample.sampler import Sampler

    sampler_class = type("AscendSampler", (Sampler,), {})
    monkeypatch.setattr(f"{V1_SAMPLER.module}.AscendSampler", sampler_class)
    return sampler_class


def test_sampler_falls_back_once_if_kernel_is_wrong(unpatched_class, monkeypatch, get_warnings):
    reload_plugin(monkeypatch)
    monkeypatch.setenv("SIMULATED_FAILURE", "Ln")
    unpatched_class(), unpatched_class()
    assert "sample" not in vars(unpatched_class)
    [warning] = get_warnings()
    assert "falls back to vllm-ascend's V1 sampler: on this NPU, sample differs" in warning


def test_sampler_falls_back_if_library_fails_to_load(
    unpatched_class, build_failure_warning, monkeypatch, get_warnings
):
    reload_plugin(monkeypatch)
    unpatched_class()
    assert "sample" not in vars(unpatched_class)
    assert get_warnings() == [build_failure_warning]


def test_sampler_falls_back_for_unknown_signature(
    unpatched_class, monkeypatch, tmp_path, get_warnings
):
    alter_source(monkeypatch, tmp_path, V1_SAMPLER, "output_token_ids: list", "ids: list")
    reload_plugin(monkeypatch)
    unpatched_class()
    assert "sample" not in vars(unpatched_class)
    [warning] = get_warnings()
    assert "V1 sampler: expected AscendSampler.apply_penalties(" in warning


def test_v2_runner_of_this_release_falls_back_with_one_warning(monkeypatch, get_warnings):
    runner_class = importlib.import_module(RUNNER.module).GPUModelRunner
    runner = runner_class.__new__(runner_class)
    runner.device, runner.sampler = torch.device("npu"), object()
    monkeypatch.setattr(runner_class, "load_model", lambda self: None)
    reload_plugin(monkeypatch)
    runner.load_model()
    [warning] = get_warnings()
    assert "vllm-ascend's sampler: the V2 model runner of vLLM 0.35 or later is required" in warning
