"""The replacement for vLLM's V2 `RejectionSampler`. Importing this imports vLLM."""

from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput, SamplingMaskTensors
from vllm.v1.worker.gpu.spec_decode import rejection_sampler as upstream

from serveops.integrations.vllm.torch_acceptance import expand_request_rows


class RejectionSampler(upstream.RejectionSampler):
    """Accepts a draft that equals the token sampled at its position.

    So the text is the same with any drafts, or with none.
    """

    # The sampling masks of the chunks that this call has verified, or None if none are requested.
    _masks: list[SamplingMaskTensors] | None = None

    def __call__(
        self, logits: torch.Tensor, input_batch: Any, draft_logits: None = None
    ) -> SamplerOutput:
        if not self.sampler.return_sampling_mask:
            return super().__call__(logits, input_batch, draft_logits)
        # vLLM would compute the masks from the logits that `_verify` returns, which are unfiltered.
        self._masks, self._batch_slots = [], input_batch.idx_mapping_np
        self.sampler.return_sampling_mask = False
        try:
            output = super().__call__(logits, input_batch, draft_logits)
            output.sampling_mask_tensors = SamplingMaskTensors.cat(self._masks)
        finally:
            self.sampler.return_sampling_mask, self._masks = True, None
        return output

    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: None,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        sampler, context = self.sampler, None
        if sampler.uses_processors[idx_mapping_np].any():
            context = LogitsContext(
                expanded_idx_mapping=expanded_idx_mapping,
                idx_mapping=idx_mapping,
                idx_mapping_np=idx_mapping_np,
                expanded_local_pos=expanded_local_pos,
                input_ids=draft_sampled,
                pos=pos,
                seq_lens_upper_bound_np=seq_lens_upper_bound_np,
            )
        row_tokens, logits = sampler.process_logits_and_sample_tokens(
            logits, expanded_idx_mapping, idx_mapping_np, pos, context
        )
        # vLLM calls `_get_logprobs_tensors` next, for the same rows.
        self._row_tokens, self._slots = row_tokens, idx_mapping_np
        rows_per_request = self.num_speculative_steps + 1
        tokens, num_sampled = sampler.acceptance.accept_drafts(
            row_tokens, logits, cu_num_logits, draft_sampled, rows_per_request
        )
        if self._masks is not None:
            # The slots of the whole batch give every chunk's masks the same width.
            request_rows = expand_request_rows(cu_num_logits, rows_per_request)
            self._masks.append(
                sampler.compute_sampling_masks(
                    logits, expanded_idx_mapping, self._batch_slots, num_sampled, request_rows
                )
            )
        return logits, tokens, num_sampled

    def _get_logprobs_tensors(
        self,
        sampled: torch.Tensor,
        num_sampled: torch.Tensor,
        logits: torch.Tensor,
        cu_num_logits: torch.Tensor,
        cu_num_logits_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        logprobs_dims: tuple[int, int] | None,
    ) -> LogprobsTensors | None:
        if logprobs_dims is None:
            return None
        row_offsets = cu_num_logits_np.tolist() if len(logits) != len(sampled) else None
        return self.sampler.compute_logprobs(
            logits, self._row_tokens, expanded_idx_mapping, self._slots, logprobs_dims, row_offsets
        )
