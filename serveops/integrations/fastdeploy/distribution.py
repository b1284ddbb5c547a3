"""FastDeploy's sampling distributions, expressed as arguments of `sample`.

FastDeploy applies temperature before the filters. Its min-p zeroes probabilities without
renormalising, its top-k renormalises if at least k tokens remain, and its top-p compares the
resulting mass. The `triton` class applies top-k, top-p and then min-p.
"""

from typing import Any, NamedTuple

import paddle

import serveops
from serveops.backends.frameworks import Tensor

# Every other sampling class, known or not, gives top-p's last token only its mass below `top_p`.
_UNTRUNCATED_CLASSES = ("base_non_truncated", "rejection", "triton")


class Distribution(NamedTuple):
    """`[B, V]` logits, and each row's filters."""

    logits: Tensor
    filters: dict[str, Any]
    # The log of each row's total probability, which is negative after FastDeploy's min-p.
    log_mass: Tensor | float = 0.0

    def sample_tokens(self, seeds: Tensor, sampling_class: str) -> Tensor:
        """Samples int64 `[B, 1]` tokens. The engine advances `seeds` at each step."""
        is_truncated = sampling_class not in _UNTRUNCATED_CLASSES
        tokens = serveops.sample(self.logits, seeds, 0, truncate_top_p=is_truncated, **self.filters)
        # The engine would use -1, the result for a row with a NaN, as its next input.
        return tokens.clip(min=0).unsqueeze(1)

    def compute_mask(self) -> tuple[Tensor, Tensor, Tensor, int]:
        """Returns the results of FastDeploy's `_compute_sampling_mask`.

        They are the kept ids in descending order of probability, int64 `[B, N]`; which of those
        entries are valid; the log of each row's kept probability; and B.
        """
        logits, row_count = self.logits, self.logits.shape[0]
        bitmask, kept_counts, _ = serveops.sampling_mask(logits, **self.filters)
        # FastDeploy also waits for the device here, to learn N.
        max_count = max([1, *kept_counts.tolist()])
        ids = serveops.sampling_mask(logits, max_count, token_bitmask=bitmask).ids.astype("int64")
        kept_logits = logits.take_along_axis(ids.clip(min=0), 1, broadcast=False).astype("float32")
        kept_logits = kept_logits.masked_fill(ids < 0, float("-inf"))
        order = kept_logits.argsort(axis=1, descending=True, stable=True)
        ids = ids.take_along_axis(order, 1, broadcast=False)
        # The argmax token's log-probabilities before and after the mask differ by the kept mass.
        unmasked_logprobs, masked_logprobs = (
            serveops.top_logprobs(logits, ids[:, 0], 0, token_bitmask=mask).token_logprobs
            for mask in (None, bitmask)
        )
        return (
            ids.clip(min=0),
            ids >= 0,
            unmasked_logprobs - masked_logprobs + self.log_mass,
            row_count,
        )


def select_rows(table: Tensor | None, row_count: int, slots: Tensor | None = None) -> Tensor | None:
    """Returns `[row_count, 1]` settings: the rows `slots` of `table`, or its first rows."""
    if table is None:
        return None
    rows = table[:row_count] if slots is None else serveops.batch_gather(table, slots)
    return rows.reshape([row_count, 1])


def describe_logits(
    logits: Tensor, metadata: Any, slots: Tensor | None, has_min_p: bool, sampling_class: str
) -> Distribution:
    """Returns the `Distribution` of unfiltered `logits`. `slots` has each row's slot."""
    top_k, top_p, min_p = (
        select_rows(table, logits.shape[0], slots)
        for table in (metadata.top_k, metadata.top_p, metadata.min_p if has_min_p else None)
    )
    is_min_p_first = min_p is not None and sampling_class != "triton"
    if is_min_p_first and top_k is not None and _has_request_with_top_k_and_min_p(metadata):
        # Where min-p leaves fewer than k tokens, top-k does not renormalise, as if it were off.
        kept_counts = serveops.sampling_mask(logits, min_p=min_p).counts
        top_k = top_k.masked_fill(kept_counts.astype(top_k.dtype).unsqueeze(1) < top_k, 0)
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "filter_order": "min_p_last"}
    return Distribution(logits, filters)


def _has_request_with_top_k_and_min_p(metadata: Any) -> bool:
    """Whether a request in `metadata` may have both `top_k` and `min_p` enabled.

    It reads every slot of the host's tables, because rows need not be in slot order.
    """
    if metadata.top_k_list is None or metadata.min_p_list is None:
        return True
    pairs = zip(metadata.top_k_list, metadata.min_p_list, strict=True)
    return any(metadata.min_p_list) and any(top_k > 0 and min_p > 0 for top_k, min_p in pairs)


def describe_probabilities(
    probs: Tensor, top_k: Tensor | None = None, top_p: Tensor | None = None
) -> Distribution:
    """Returns the `Distribution` of `probs`, the output of FastDeploy's softmax and min-p.

    `top_k` and `top_p` are `[B, 1]`.
    """
    total_probability = probs.sum(1, keepdim=True)
    if top_p is not None:
        is_absolute = top_p < 1
        if top_k is not None:
            kept_counts = probs.count_nonzero(1, keepdim=True)
            is_absolute &= (top_k <= 0) | (top_k > kept_counts) | (top_k >= probs.shape[1])
        # `fmin` ignores the NaN of an invalid row, for which `sample` gives -1 anyway.
        relative_top_p = paddle.fmin(top_p / total_probability, paddle.ones_like(top_p))
        top_p = paddle.where(is_absolute, relative_top_p, top_p)
    return Distribution(
        probs.log(), {"top_k": top_k, "top_p": top_p}, total_probability.log().squeeze(1)
    )
