"""The replacement for vLLM's V2 `Sampler`. Importing this imports vLLM."""

from types import ModuleType, SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from vllm import envs
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import sampler as upstream
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import MAX_COMPACT_SUPPORT, SamplerOutput, SamplingMaskTensors

import serveops
from serveops.integrations.vllm import torch_acceptance, triton_acceptance
from serveops.sampling import MAX_LOGPROBS

_TABLE_NAMES = ("seeds", "temperature", "top_k", "top_p", "min_p")


class Sampler(upstream.Sampler):
    logits_processors: list[Any]
    thinking_budget_state: Any
    # For each slot, whether a logits processor modifies that request's logits.
    uses_processors: np.ndarray
    acceptance: ModuleType
    _is_npu: bool
    _device_tables: dict[str, torch.Tensor] | None = None

    @classmethod
    def convert_in_place(cls, sampler: Any) -> Self:
        """Changes the class of an instance of vLLM's sampler that has no requests."""
        sampler.__class__ = cls
        sampler.uses_processors = np.zeros(sampler.sampling_states.max_num_reqs, bool)
        sampler._is_npu = sampler.req_states.device.type == "npu"
        sampler.acceptance = torch_acceptance if sampler._is_npu else triton_acceptance
        if sampler._is_npu:
            sampler.enable_device_tables()
        return sampler

    def enable_device_tables(self) -> dict[str, torch.Tensor]:
        """Keeps copies of the per-request tables at fixed addresses in device memory.

        vLLM's own tables may be in mapped host memory, which the NPU kernels do not read, and move
        whenever a request is added, which invalidates a captured graph.
        """
        if self._device_tables is None:
            states = self.sampling_states
            self._device_tables = {name: getattr(states, name).gpu.clone() for name in _TABLE_NAMES}
        return self._device_tables

    def _get_tables(self, slots: np.ndarray) -> dict[str, Any]:
        """Returns the seeds and filters of the requests in `slots`, as keywords of `sample`."""
        states = self.sampling_states
        if self._device_tables is None:
            return {name: getattr(states, name).gpu for name in _TABLE_NAMES}
        tables = dict(self._device_tables)
        if self._is_npu:
            # The NPU launches a filter's kernels whenever it gets a table for that filter.
            for name, disabled_value in (("top_k", states.vocab_size), ("top_p", 1), ("min_p", 0)):
                if (getattr(states, name).np[slots] == disabled_value).all():
                    del tables[name]
        return tables

    def apply_staged_writes(self) -> None:
        super().apply_staged_writes()
        for name, table in (self._device_tables or {}).items():
            table.copy_(getattr(self.sampling_states, name).gpu)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        """Adds a request, and records whether a logits processor modifies its logits.

        vLLM keeps that flag only combined with the filters' flags.
        """

        def wrap_processor(processor: Any) -> SimpleNamespace:
            def add_and_record_request(*args: Any, **kwargs: Any) -> bool:
                is_active = processor.add_request(*args, **kwargs)
                self.uses_processors[req_idx] |= is_active
                return is_active

            return SimpleNamespace(add_request=add_and_record_request)

        self.uses_processors[req_idx] = False
        processors, thinking_budget = self.logits_processors, self.thinking_budget_state
        self.logits_processors = list(map(wrap_processor, processors))
        self.thinking_budget_state = wrap_processor(thinking_budget)
        try:
            super().add_request(req_idx, sampling_params)
        finally:
            self.logits_processors, self.thinking_budget_state = processors, thinking_budget

    def __call__(self, logits: torch.Tensor, input_batch: Any) -> SamplerOutput:
        row_slots, slots = input_batch.expanded_idx_mapping, input_batch.idx_mapping_np
        num_nans = get_num_nans(logits) if self.compute_nans else None
        positions = input_batch.positions.index_select(0, input_batch.logits_indices)
        context = None
        if self.uses_processors[slots].any():
            context = LogitsContext(
                expanded_idx_mapping=row_slots,
                idx_mapping=input_batch.idx_mapping,
                idx_mapping_np=slots,
                expanded_local_pos=input_batch.expanded_local_pos,
                input_ids=input_batch.input_ids.index_select(0, input_batch.logits_indices),
                pos=positions,
                seq_lens_upper_bound_np=input_batch.seq_lens_cpu_upper_bound.numpy(),
            )
        tokens, processed_logits = self.process_logits_and_sample_tokens(
            logits, row_slots, slots, positions, context
        )
        num_sampled, num_rejected = self.acceptance.accept_tokens(
            tokens,
            processed_logits,
            input_batch.cu_num_logits,
            input_batch.seq_lens,
            input_batch.idx_mapping,
            self.req_states.prefill_len.gpu,
        )
        logprobs = masks = None
        if self.return_sampling_mask:
            masks = self.compute_sampling_masks(processed_logits, row_slots, slots, num_sampled)
        if logprobs_dims := self.get_logprobs_dims(slots):
            logprob_logits = (
                processed_logits if self.logprobs_mode in PROCESSED_LOGPROBS_MODES else logits
            )
            logprobs = self.compute_logprobs(
                logprob_logits, tokens, row_slots, slots, logprobs_dims, None
            )
        return SamplerOutput(
            tokens.view(-1, 1), logprobs, num_nans, num_sampled, num_rejected, masks
        )

    def process_logits_and_sample_tokens(
        self,
        logits: torch.Tensor,
        row_slots: torch.Tensor,
        slots: np.ndarray,
        positions: torch.Tensor,
        context: LogitsContext | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each row's token and logits. The processors run only if `context` is set."""
        if context is None:
            return self.sample_tokens(logits, row_slots, slots, positions), logits
        logits = self.apply_processors(logits, context)
        tokens = self.sample_tokens(logits, row_slots, slots, positions)
        if self._is_npu:
            # A processor may force a token with +inf, or mask the token 0 that replaces a -1.
            tokens = tokens.where(tokens >= 0, logits.argmax(1))
        return tokens, logits

    def apply_processors(self, logits: torch.Tensor, context: LogitsContext) -> torch.Tensor:
        """Runs vLLM's processors on a float32 copy of `logits`.

        vLLM's penalties keep token counts, so they do not read the history at each step.
        """
        logits = logits.to(torch.float32, copy=True)
        for processor in self.logits_processors:
            logits = processor.apply(logits, context)
        self.thinking_budget_state.apply(logits, context)
        return logits

    def sample_tokens(
        self,
        logits: torch.Tensor,
        row_slots: torch.Tensor,
        slots: np.ndarray,
        positions: torch.Tensor,
    ) -> torch.Tensor:
        return serveops.sample(logits, steps=positions, rows=row_slots, **self._get_tables(slots))

    def compute_sampling_masks(
        self,
        logits: torch.Tensor,
        row_slots: torch.Tensor,
        slots: np.ndarray,
        num_sampled: torch.Tensor,
        request_rows: torch.Tensor | None = None,
    ) -> SamplingMaskTensors:
        """Returns the tokens that the filters keep for each request.

        With drafts, `request_rows` is `[B, rows_per_request]`: each request's logits rows.
        """
        max_top_k = int(self.sampling_states.top_k.np[slots].max())
        max_ids = min(max_top_k, logits.shape[1], MAX_COMPACT_SUPPORT)
        mask = serveops.sampling_mask(
            logits, max_ids, **self._get_reported_filters(slots), rows=row_slots
        )
        bitmask, kept_counts, ids = mask
        rows_per_request = 1
        if request_rows is None:
            kept_counts = kept_counts * num_sampled
        else:
            rows_per_request = request_rows.shape[1]
            bitmask, kept_counts, ids = (field[request_rows.flatten()] for field in mask)
            is_sampled = torch.arange(rows_per_request, device=logits.device) < num_sampled[:, None]
            kept_counts = kept_counts * is_sampled.flatten()
        return SamplingMaskTensors(
            ids, bitmask.view(torch.uint8), kept_counts, logits.shape[1], rows_per_request
        )

    def _get_reported_filters(self, slots: np.ndarray) -> dict[str, Any]:
        """Returns the keywords that give the distribution that vLLM reports for each request."""
        filters = self._get_tables(slots)
        del filters["seeds"]
        if self.sampling_states.any_greedy(slots):
            # vLLM reports a greedy request at temperature 1.
            filters["temperature"] = filters["temperature"] + (filters["temperature"] == 0)
        return filters

    def compute_logprobs(
        self,
        logits: torch.Tensor,
        tokens: torch.Tensor,
        row_slots: torch.Tensor,
        slots: np.ndarray,
        logprobs_dims: tuple[int, int],
        cu_num_logits: list[int] | None,
    ) -> LogprobsTensors:
        top_count, requested_id_count = logprobs_dims
        is_processed = self.logprobs_mode in PROCESSED_LOGPROBS_MODES
        returns_logits = self.logprobs_mode.endswith("_logits")
        needs_upstream_kernel = returns_logits or requested_id_count or top_count > MAX_LOGPROBS
        # The two kernels round differently, and any request in a batch may need vLLM's.
        if needs_upstream_kernel or envs.VLLM_BATCH_INVARIANT:
            if is_processed:
                logits = self._apply_filters(logits, row_slots, slots)
            return compute_topk_scores(
                # That kernel's summation order depends on the dtype and the row stride.
                logits.float().contiguous() if envs.VLLM_BATCH_INVARIANT else logits,
                top_count,
                tokens,
                cu_num_logits,
                logprob_token_ids_state=self.logprob_token_ids_state,
                expanded_idx_mapping=row_slots,
                max_per_req_token_ids=requested_id_count,
                logits_mode=returns_logits,
            )
        filters = {**self._get_reported_filters(slots), "rows": row_slots} if is_processed else {}
        result = serveops.top_logprobs(logits, tokens, top_count, **filters)
        return LogprobsTensors(
            # `top_ids` is -1 in a row with a NaN, and vLLM indexes with it.
            torch.cat((tokens[:, None], result.top_ids), 1).clamp_min_(0),
            torch.cat((result.token_logprobs[:, None], result.top_logprobs), 1),
            result.ranks,
            cu_num_logits,
        )

    def _apply_filters(
        self, logits: torch.Tensor, row_slots: torch.Tensor, slots: np.ndarray
    ) -> torch.Tensor:
        """Returns float32 logits divided by the temperature, with -inf for each filtered token.

        vLLM's own filters could resolve a tie differently, and mask the sampled token.
        """
        filters = self._get_reported_filters(slots)
        mask = serveops.sampling_mask(logits, **filters, rows=row_slots)
        bit_values = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (mask.bitmask.view(torch.uint8)[:, :, None] & bit_values).flatten(1)
        # A row with a NaN or +inf has an empty mask, and stays unfiltered.
        is_filtered = (bits[:, : logits.shape[1]] == 0) & (mask.counts[:, None] > 0)
        scaled_logits = logits / filters["temperature"].index_select(0, row_slots)[:, None]
        return scaled_logits.masked_fill_(is_filtered, -torch.inf)
