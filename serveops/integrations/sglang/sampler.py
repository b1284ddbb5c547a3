"""SGLang's `Sampler` on the serveops kernels. Importing this imports SGLang."""

from typing import Any

import torch
from sglang.srt.layers import sampler as upstream
from sglang.srt.layers.logprob_processor import LogprobResult
from torch import Tensor

import serveops
from serveops.integrations.sglang.seeds import draw_seed
from serveops.sampling import MAX_LOGPROBS

_MIN_LOGPROB = torch.finfo(torch.float32).min  # SGLang reports this value instead of -inf.


def get_filters(sampling_info: Any) -> dict[str, Any]:
    """Returns the keywords that give SGLang's distribution. A filter that no row uses is None."""
    facts = sampling_info.facts
    return {
        "temperature": sampling_info.temperatures,
        "top_k": sampling_info.top_ks if facts.need_top_k else None,
        "top_p": sampling_info.top_ps if facts.need_top_p else None,
        "min_p": sampling_info.min_ps if facts.need_min_p else None,
        "filter_order": "joint",
    }


def sample_tokens(
    logits: Tensor, sampling_info: Any, positions: Tensor, rows: Tensor | None = None
) -> Tensor:
    """Returns a valid token id for each row. `rows` has each row's request, if they differ."""
    seeds = sampling_info.sampling_seeds
    if seeds is None:
        seeds = draw_seed(logits.device)
    tokens = serveops.sample(logits, seeds, positions, rows=rows, **get_filters(sampling_info))
    # A row with a NaN gives -1, which would fail the whole batch in the embedding.
    return tokens.clamp_(min=0)


class Sampler(upstream.Sampler):
    def forward(
        self,
        logits_output: Any,
        sampling_info: Any,
        return_logprob: bool,
        top_logprobs_nums: list[int],
        token_ids_logprobs: list[list[int] | None],
        positions: Tensor,
        *,
        logprob_logits: Tensor | None = None,
    ) -> Tensor:
        logits = logits_output.next_token_logits
        if sampling_info.facts.all_greedy:
            # SGLang's argmax is one kernel, and has the same tie rule.
            tokens = super().forward(logits_output, sampling_info, False, [], [], positions)
        else:
            tokens = sample_tokens(logits, sampling_info, positions)
            self._sync_token_ids_across_tp(tokens, sampling_info)
            if sampling_info.sampling_mask_batch_indices is not None:
                logits_output.sampling_mask_output = self._build_mask(logits, sampling_info, tokens)
        if return_logprob:
            is_unscaled = sampling_info.facts.all_greedy or upstream.SGLANG_RETURN_ORIGINAL_LOGPROB
            self._compute_logprobs(
                logits if logprob_logits is None else logprob_logits,
                1.0 if is_unscaled else sampling_info.temperatures,
                tokens,
                top_logprobs_nums,
                token_ids_logprobs,
            ).write_output_to(logits_output)
        return tokens

    def _compute_logprobs(
        self,
        logits: Tensor,
        temperature: Tensor | float,
        tokens: Tensor,
        top_counts: list[int],
        requested_ids: list[list[int] | None],
    ) -> Any:
        """Computes log-probabilities after `temperature` and before the filters, like SGLang."""
        max_count = max(top_counts, default=0)
        # Deterministic mode guarantees the bits of `log_softmax`, which SGLang's prefill uses.
        if (
            self.enable_deterministic
            or max_count > min(MAX_LOGPROBS, logits.shape[1])
            or any(ids is not None for ids in requested_ids)
        ):
            logprobs = torch.log_softmax(logits / temperature, dim=-1)
            return self.output_logprob_processor.compute_logprobs(
                logprobs, top_counts, requested_ids, tokens
            )
        top_result = serveops.top_logprobs(logits, tokens, max_count, temperature=temperature)
        result = LogprobResult(token_logprobs=top_result.token_logprobs.clamp_(min=_MIN_LOGPROB))
        if max_count:
            values = top_result.top_logprobs.clamp_(min=_MIN_LOGPROB)
            ids = top_result.top_ids.clamp_(min=0)
            result.top_logprobs_val = _slice_rows(values, top_counts)
            result.top_logprobs_idx = _slice_rows(ids, top_counts)
        return result

    def _build_mask(self, logits: Tensor, sampling_info: Any, tokens: Tensor) -> Any:
        """Returns the output of `return_sampling_mask` for the requests that set it."""
        rows = sampling_info.sampling_mask_batch_indices
        logits, filters = logits[rows], get_filters(sampling_info)
        bitmask = serveops.sampling_mask(logits, rows=rows, **filters).bitmask
        bit_indices = torch.arange(32, dtype=torch.int32, device=logits.device)
        is_kept = (bitmask[..., None] >> bit_indices & 1).flatten(1)[:, : logits.shape[1]]
        weights = torch.softmax(logits / sampling_info.temperatures[rows], dim=-1) * is_kept
        return self._build_sampling_mask_output(
            tokens,
            upstream._SamplingMaskCapture(weights, None, None, rows),
            sampling_info.sampling_support_logprobs_capture_indices,
        )


def _slice_rows(matrix: Tensor, lengths: list[int]) -> list[Tensor]:
    width = matrix.shape[1]
    return [
        row if length == width else row[:length]
        for row, length in zip(matrix.unbind(), lengths, strict=False)
    ]
