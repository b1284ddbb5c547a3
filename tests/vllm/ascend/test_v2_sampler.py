"""vllm-ascend's V2 runner with vLLM's real samplers on the simulated NPU, against NumPy.

The runner has no model. The simulator runs no Triton, so torch replaces two of vLLM's kernels.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.config import SpeculativeConfig, VllmConfig

import serveops
from tests.ascend.host_operators import HostOperatorMode
from tests.vllm.plugin import reload_plugin

VOCAB_SIZE, ROWS_PER_REQUEST = 3000, 3
FILTERS = {
    "temperature": [0.7, 1.0, 2.0],
    "top_k": [20, 5, 900],
    "top_p": [0.9, 1.0, 0.5],
    "min_p": [0.0, 0.1, 0.0],
}
SEEDS = [5, 6, -7]
# Row i of a batch is request SLOTS[i], and each request's first logits row has position 4.
SLOTS, POSITION = np.array([2, 0, 1]), 4
LOGITS = (
    torch.randn(3 * ROWS_PER_REQUEST, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)) * 3
)


@pytest.fixture(scope="module", autouse=True)
def worker_patches(started_worker):
    from vllm_ascend.utils import adapt_patch

    adapt_patch()


@pytest.fixture(autouse=True)
def host_operators():
    with HostOperatorMode() as mode:
        yield mode
    serveops.check()


@pytest.fixture
def load_runner(monkeypatch):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
    from vllm_ascend.worker.v2.model_runner import NPUModelRunner
    from vllm_ascend.worker.v2.spec_decode.eagle.speculator import AscendEagleSpeculator
    from vllm_ascend.worker.v2.states import AscendRequestState

    def create_samplers(runner, **options):
        state = AscendRequestState(3, 16, 16, ROWS_PER_REQUEST - 1, VOCAB_SIZE, runner.device)
        runner.sampler = Sampler(VllmConfig(), 3, VOCAB_SIZE, runner.device, state, **options)
        config = runner.speculative_config
        runner.rejection_sampler = RejectionSampler(runner.sampler, config, runner.device)

    def create_and_load_runner(filters=FILTERS, logprobs=None, **options):
        runner = NPUModelRunner.__new__(NPUModelRunner)
        runner.device = torch.device("npu", 0)
        config = SpeculativeConfig(method="ngram_gpu", num_speculative_tokens=ROWS_PER_REQUEST - 1)
        runner.speculator = AscendEagleSpeculator.__new__(AscendEagleSpeculator)
        runner.speculative_config = runner.speculator.speculative_config = config
        # The stub draft model returns its hidden states as the logits.
        runner.speculator.model = SimpleNamespace(compute_logits=lambda states: states)
        runner.speculator.method = "eagle"
        # `NPUModelRunner.load_model` calls this method, which the plugin wraps.
        GPUModelRunner.load_model(runner, **options)
        for slot, seed in enumerate(SEEDS):
            request = {name: values[slot] for name, values in filters.items()}
            runner.sampler.add_request(
                slot, SamplingParams(seed=seed, logprobs=logprobs, **request)
            )
        runner.sampler.req_states.prefill_len.np[:] = [POSITION, 9, POSITION]
        runner.sampler.req_states.apply_staged_writes()
        runner.sampler.apply_staged_writes()
        return runner

    monkeypatch.setattr(GPUModelRunner, "load_model", create_samplers)
    reload_plugin(monkeypatch)
    return create_and_load_runner


def create_batch(rows_per_request, input_ids=None):
    row_offsets, columns = (
        np.arange(4, dtype=np.int32) * rows_per_request,
        np.tile(np.arange(rows_per_request), 3),
    )
    arrays = {
        "idx_mapping": SLOTS,
        "expanded_idx_mapping": SLOTS.repeat(rows_per_request),
        "expanded_local_pos": columns,
        "input_ids": np.zeros(3 * rows_per_request, np.int32) if input_ids is None else input_ids,
        "positions": POSITION + columns,
        "logits_indices": np.arange(3 * rows_per_request),
        "cu_num_logits": row_offsets,
        "seq_lens": np.full(3, POSITION + rows_per_request, np.int32),
    }
    return SimpleNamespace(
        **{name: torch.from_numpy(array).npu() for name, array in arrays.items()},
        num_reqs=3,
        idx_mapping_np=SLOTS,
        cu_num_logits_np=row_offsets,
        seq_lens_cpu_upper_bound=torch.from_numpy(arrays["seq_lens"]),
    )


def sample_tokens_on_host(rows_per_request):
    steps = POSITION + np.tile(np.arange(rows_per_request), 3)
    logits = LOGITS[: 3 * rows_per_request].numpy()
    return serveops.sample(logits, SEEDS, steps, **FILTERS, rows=SLOTS.repeat(rows_per_request))


def test_sampler_matches_numpy_for_tokens_logprobs_and_masks(
    load_runner, get_warnings, host_operators
):
    runner = load_runner(logprobs=4, logprobs_mode="processed_logprobs", return_sampling_mask=True)
    assert get_warnings() == []
    output = runner.sampler(LOGITS[:3].npu(), create_batch(1))
    tokens, logits = sample_tokens_on_host(1), LOGITS[:3].numpy()
    assert output.sampled_token_ids.cpu()[:, 0].tolist() == tokens.tolist()
    assert output.num_sampled.tolist() == [1, 1, 0]
    assert output.num_rejected.tolist() == [0, 0, 0]
    expected = serveops.top_logprobs(logits, tokens, 4, **FILTERS, rows=SLOTS)
    actual = output.logprobs_tensors.logprobs.cpu()[:, 1:]
    np.testing.assert_allclose(actual, expected.top_logprobs, atol=1e-4)
    mask = serveops.sampling_mask(logits, 900, **FILTERS, rows=SLOTS)
    mask_lists = output.sampling_mask_tensors.tolists()
    assert mask_lists.token_ids.tolist() == mask.ids[:2][mask.ids[:2] >= 0].tolist()
    assert not {name.partition(".")[0] for name in host_operators.op_names} & {
        "aten::sort",
        "aten::argmax",
    }


def test_sampler_passes_no_table_for_unused_filter(load_runner, monkeypatch):
    runner, keywords, sample = load_runner({"top_p": FILTERS["top_p"]}), [], serveops.sample
    monkeypatch.setattr(
        serveops,
        "sample",
        lambda logits, **kwargs: keywords.extend(kwargs) or sample(logits, **kwargs),
    )
    runner.sampler(LOGITS[:3].npu(), create_batch(1))
    assert {"top_k", "top_p", "min_p"}.intersection(keywords) == {"top_p"}


def test_rejection_sampler_accepts_drafts_that_share_noise(load_runner, monkeypatch):
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler as upstream

    runner = load_runner(return_sampling_mask=True)
    speculator, batch = runner.speculator, create_batch(ROWS_PER_REQUEST)
    states = runner.sampler.sampling_states
    drafts = speculator.sample_draft(
        *(LOGITS.npu(), batch.positions, batch.expanded_idx_mapping),
        *(states.temperature.gpu, states.seeds.gpu, None, None),
    )
    input_ids = np.roll(drafts.cpu().numpy(), 1).astype(np.int32)
    input_ids[[ROWS_PER_REQUEST + 2, 2 * ROWS_PER_REQUEST + 1]] += 1
    monkeypatch.setattr(
        upstream, "gather_draft_sampled", lambda ids, positions, *_: (ids, positions)
    )
    monkeypatch.setattr(
        upstream, "get_num_sampled_and_rejected", lambda num_sampled, *_: (num_sampled, None)
    )
    output = runner.rejection_sampler(LOGITS.npu(), create_batch(ROWS_PER_REQUEST, input_ids))
    assert output.num_sampled.tolist() == [3, 2, 1]
    assert (
        output.sampled_token_ids.cpu().flatten().tolist()
        == sample_tokens_on_host(ROWS_PER_REQUEST).tolist()
    )
    kept_counts = serveops.sampling_mask(
        LOGITS.numpy(), **FILTERS, rows=SLOTS.repeat(ROWS_PER_REQUEST)
    ).counts
    expected = kept_counts * [1, 1, 1, 1, 1, 0, 1, 0, 0]
    assert output.sampling_mask_tensors.counts.tolist() == expected.tolist()


def test_sampler_keeps_token_that_processor_forces_with_infinity(load_runner):
    sampler = load_runner().sampler
    sampler.uses_processors[:] = True
    sampler.logits_processors = [
        SimpleNamespace(
            apply=lambda logits, context: logits.index_fill_(1, torch.tensor([7]).npu(), torch.inf)
        )
    ]
    assert sampler(LOGITS[:3].npu(), create_batch(1)).sampled_token_ids.tolist() == [[7]] * 3


def test_sampler_falls_back_if_kernel_is_wrong(load_runner, monkeypatch, get_warnings):
    monkeypatch.setenv("SIMULATED_FAILURE", "Ln")
    assert type(load_runner().sampler).__module__.startswith("vllm.")
    [warning] = get_warnings()
    assert "falls back to vllm-ascend's sampler: on this NPU, sample differs" in warning
