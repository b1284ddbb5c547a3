"""Compares serveops's samplers with those of an untested vLLM release, in a starting worker.

The samplers use different random numbers, so the check compares each request's log-probabilities
and the tokens of the greedy requests. Importing this imports vLLM.
"""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.sampler import Sampler as UpstreamSampler
from vllm.v1.worker.gpu.states import RequestState

from serveops.integrations.vllm.rejection_sampler import RejectionSampler
from serveops.integrations.vllm.sampler import Sampler

_VOCAB_SIZE, _LOGPROB_COUNT, _TOLERANCE = 1024, 32, 1e-3
# Every row has Zipf logits that descend from id 100, so no filter's threshold is near a tie.
_LOGITS = np.roll(-2 * np.log1p(np.arange(_VOCAB_SIZE, dtype=np.float32)), 100)
_TOKEN_IDS, _PROMPT_LENGTH = [101, 104, 7, 100, 102, 102], 3
_PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
# Combinations make the result depend on the order of the stages.
_REQUESTS: list[dict[str, Any]] = [
    {"temperature": 0},  # This request's prefill is unfinished.
    {"temperature": 0},
    {"temperature": 0, "logit_bias": {105: 5.0}},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 2, "min_p": 0.15},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.8},
    {"temperature": 1.5, "min_p": 0.1, "top_p": 0.8},
    {"temperature": 1.5, "top_k": 8, "logit_bias": {101: 2.5}, **_PENALTIES},
    {
        "temperature": 0.8,
        "allowed_token_ids": [100, 103, 120],
        "min_tokens": 8,
        "stop_token_ids": [100],
    },
]


@torch.inference_mode()
def find_sampler_mismatch(runner: Any) -> str | None:
    """Returns the first difference between vLLM's and serveops's samplers, or None.

    It creates separate samplers with a small vocabulary, and does not modify `runner`.
    """
    upstream_sampler, slots = _create_sampler(runner, is_converted=False)
    serveops_sampler, _ = _create_sampler(runner, is_converted=True)
    comparisons = {"sampler": (upstream_sampler, serveops_sampler, 1)}
    if runner.rejection_sampler is not None:
        rejection_samplers = (
            copy.copy(runner.rejection_sampler),
            copy.copy(runner.rejection_sampler),
        )
        rejection_samplers[0].sampler, rejection_samplers[1].sampler = (
            upstream_sampler,
            serveops_sampler,
        )
        rejection_samplers[1].__class__ = RejectionSampler
        comparisons["rejection sampler"] = (
            *rejection_samplers,
            rejection_samplers[0].num_speculative_steps + 1,
        )

    for name, (expected_sampler, actual_sampler, rows_per_request) in comparisons.items():
        batch = _create_batch(slots, rows_per_request, runner.device)
        logits = (
            torch.from_numpy(_LOGITS).repeat(len(slots) * rows_per_request, 1).to(runner.device)
        )
        for logprobs_mode in ("raw_logprobs", "processed_logprobs"):
            upstream_sampler.logprobs_mode = serveops_sampler.logprobs_mode = logprobs_mode
            expected = _summarize_output(expected_sampler(logits.clone(), batch), rows_per_request)
            actual = _summarize_output(actual_sampler(logits.clone(), batch), rows_per_request)
            for request, *summaries in zip(_REQUESTS, expected, actual, strict=True):
                if field := _find_different_field(*summaries):
                    return (
                        f"its {name} returns different {field} for {request} with {logprobs_mode}"
                    )
    return None


def _create_sampler(runner: Any, is_converted: bool) -> tuple[Any, np.ndarray]:
    """Returns a sampler that holds `_REQUESTS`, and their slots."""
    request_count, draft_count = len(_REQUESTS), runner.num_speculative_steps
    max_length = len(_TOKEN_IDS) + draft_count + 1
    state = RequestState(
        request_count, max_length, max_length, draft_count, _VOCAB_SIZE, runner.device
    )
    sampler = UpstreamSampler(
        *(runner.vllm_config, request_count, _VOCAB_SIZE, runner.device, state),
        num_speculative_tokens=draft_count + 1,
        return_sampling_mask=runner.sampler.return_sampling_mask,
    )
    if is_converted:
        Sampler.convert_in_place(sampler)
    slots = []
    for index, request in enumerate(_REQUESTS):
        state.add_request(str(index), _PROMPT_LENGTH, _TOKEN_IDS, 0, draft_count + 1)
        slots.append(state.req_id_to_index[str(index)])
        sampler.add_request(slots[-1], SamplingParams(seed=0, logprobs=_LOGPROB_COUNT, **request))
    state.apply_staged_writes()
    sampler.apply_staged_writes()
    return sampler, np.array(slots)


def _create_batch(slots: np.ndarray, rows_per_request: int, device: torch.device) -> InputBatch:
    """Returns a batch with `rows_per_request` logits rows for each of `slots`.

    Only the first draft of each request equals the argmax of the unmodified logits.
    """
    request_count = len(slots)
    columns = np.tile(np.arange(rows_per_request), request_count)
    seq_lens = np.full(request_count, len(_TOKEN_IDS) + rows_per_request, np.int32)
    seq_lens[0] = len(_TOKEN_IDS) - 1
    row_offsets = np.arange(request_count + 1, dtype=np.int32) * rows_per_request
    arrays = {
        "idx_mapping": slots,
        "expanded_idx_mapping": slots.repeat(rows_per_request),
        "expanded_local_pos": columns.astype(np.int32),
        "input_ids": np.where(columns == 1, 100, 102).astype(np.int32),
        "positions": len(_TOKEN_IDS) + columns,
        "logits_indices": np.arange(request_count * rows_per_request),
        "cu_num_logits": row_offsets,
        "seq_lens": seq_lens,
    }
    return dataclasses.replace(
        InputBatch.make_dummy(
            request_count,
            request_count * rows_per_request,
            InputBuffers(request_count, request_count * rows_per_request, device),
        ),
        **{name: torch.from_numpy(array).to(device) for name, array in arrays.items()},
        idx_mapping_np=slots,
        cu_num_logits_np=row_offsets,
        seq_lens_cpu_upper_bound=torch.from_numpy(seq_lens),
        num_draft_tokens=request_count * (rows_per_request - 1),
    )


def _summarize_output(output: Any, rows_per_request: int) -> Iterator[dict[str, np.ndarray]]:
    """Yields, for each request, the results that do not depend on the random numbers."""
    ids, logprobs, ranks = (tensor.cpu().numpy() for tensor in output.logprobs_tensors[:3])
    # Column 0 is the sampled token's. The ids of masked tokens are arbitrary.
    dense_logprobs = np.full((len(ids), _VOCAB_SIZE), -np.inf)
    np.put_along_axis(dense_logprobs, ids[:, 1:], logprobs[:, 1:], 1)
    tokens, num_sampled, num_rejected = (
        tensor.cpu().numpy()
        for tensor in (output.sampled_token_ids, output.num_sampled, output.num_rejected)
    )
    masks = output.sampling_mask_tensors and output.sampling_mask_tensors.tolists(num_sampled)
    for index, request in enumerate(_REQUESTS):
        first_row, token_count = index * rows_per_request, num_sampled[index]
        summary = {"log-probabilities": dense_logprobs[first_row : first_row + rows_per_request]}
        if masks and "top_k" in request:
            row = masks.cu_num_generated_tokens[index] if rows_per_request > 1 else index
            kept_ids = masks.token_ids[masks.offsets[row] : masks.offsets[row + 1]]
            summary["sampling masks"] = np.bincount(kept_ids, minlength=_VOCAB_SIZE)
        if request["temperature"] == 0:
            summary |= {
                "token counts": np.array([token_count, num_rejected[index]]),
                "tokens": tokens[index, :token_count],
                "ranks": ranks[first_row : first_row + token_count],
                "sampled log-probabilities": logprobs[first_row : first_row + token_count, 0],
            }
        yield summary


def _find_different_field(
    expected: dict[str, np.ndarray], actual: dict[str, np.ndarray]
) -> str | None:
    for field, values in expected.items():
        if not np.allclose(actual[field], values, rtol=0, atol=_TOLERANCE):
            return field
    return None
