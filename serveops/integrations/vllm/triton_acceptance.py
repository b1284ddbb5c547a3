"""Converts the token sampled for each logits row into each request's new tokens, in one launch.

The kernel is in Triton, like vLLM's kernels for request state. Importing this imports vLLM.
"""

import torch
from vllm.triton_utils import tl, triton


@triton.jit
def _find_argmax(row_logits: tl.tensor, vocab_size: int, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    max_logit = tl.full((), float("-inf"), tl.float32)
    token = tl.zeros((), tl.int64)
    for first_id in range(0, vocab_size, BLOCK_SIZE):
        ids = first_id + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(row_logits + ids, mask=ids < vocab_size, other=float("-inf")).to(
            tl.float32
        )
        logits = tl.where(logits == logits, logits, float("-inf"))
        block_max = tl.max(logits, 0)
        block_argmax = tl.min(tl.where(logits == block_max, ids, vocab_size), 0)
        token = tl.where(block_max > max_logit, block_argmax.to(tl.int64), token)
        max_logit = tl.maximum(block_max, max_logit)
    return token


@triton.jit
def _accept_tokens_kernel(
    tokens: tl.tensor,
    num_sampled: tl.tensor,
    num_rejected: tl.tensor,
    row_tokens: tl.tensor,
    draft_tokens: tl.tensor,
    logits: tl.tensor,
    cu_num_logits: tl.tensor,
    seq_lens: tl.tensor,
    slots: tl.tensor,
    prefill_lens: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    ROWS_PER_REQUEST: tl.constexpr,
) -> None:
    request_index = tl.program_id(0)
    first_row = tl.load(cu_num_logits + request_index).to(tl.int32)
    row_count = tl.load(cu_num_logits + request_index + 1).to(tl.int32) - first_row
    token_count = row_count
    for column in range(row_count):
        row = (first_row + column).to(tl.int64)
        token = tl.load(row_tokens + row)
        # `sample` returns -1 for a row with NaN or +inf, and vLLM indexes with the token unchecked.
        if token < 0:
            token = _find_argmax(logits + row * ROW_STRIDE, VOCAB_SIZE, 1024)
            tl.store(row_tokens + row, token)
        if ROWS_PER_REQUEST > 1:
            tl.store(tokens + request_index * ROWS_PER_REQUEST + column, token)
            draft_token = tl.load(draft_tokens + row + 1, mask=column + 1 < row_count, other=-1)
            token_count = tl.where(
                draft_token == token, token_count, tl.minimum(token_count, column + 1)
            )
    if num_rejected is not None:
        # A request with an unfinished prefill gets no token.
        prefill_len = tl.load(prefill_lens + tl.load(slots + request_index))
        is_prefilled = tl.load(seq_lens + request_index) >= prefill_len
        tl.store(num_rejected + request_index, tl.where(is_prefilled, row_count - token_count, 0))
        token_count = tl.where(is_prefilled, token_count, 0)
    tl.store(num_sampled + request_index, token_count)


def accept_tokens(
    row_tokens: torch.Tensor,
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    prefill_lens: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns vLLM's `num_sampled` and `num_rejected` for a step with no drafts.

    Replaces each -1 in `row_tokens` with the argmax of the row's logits that are not NaN.
    """
    request_count = row_tokens.shape[0]
    num_sampled, num_rejected = seq_lens.new_empty(request_count), seq_lens.new_empty(request_count)
    _accept_tokens_kernel[(request_count,)](
        *(None, num_sampled, num_rejected, row_tokens, None, logits, cu_num_logits),
        *(seq_lens, slots, prefill_lens, logits.stride(0), logits.shape[1], 1),
        num_warps=1,
    )
    return num_sampled, num_rejected


def accept_drafts(
    row_tokens: torch.Tensor,
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    draft_tokens: torch.Tensor,
    rows_per_request: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `[B, rows_per_request]` tokens, and their counts up to the first draft mismatch.

    `draft_tokens` has each row's input token. Replaces each -1 in `row_tokens`, as
    `accept_tokens` does.
    """
    request_count = cu_num_logits.shape[0] - 1
    tokens = row_tokens.new_empty(request_count, rows_per_request)
    num_sampled = row_tokens.new_empty(request_count, dtype=torch.int32)
    _accept_tokens_kernel[(request_count,)](
        *(tokens, num_sampled, None, row_tokens, draft_tokens, logits, cu_num_logits),
        *(None, None, None, logits.stride(0), logits.shape[1], rows_per_request),
        num_warps=1,
    )
    return tokens, num_sampled
