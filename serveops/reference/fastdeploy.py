import numpy as np

from serveops.reference import faults
from serveops.reference.checks import MAX_INT32, Checks
from serveops.reference.padding import Arrays, Layout, check_ids, check_sizes

# The id that FastDeploy leaves in the unused tail of the packed ids.
_TAIL_TOKEN_ID = 2


class _Slots:
    """The ids of each slot: its drafts if there are any and it is not in prefill."""

    def __init__(
        self,
        checks: Checks,
        input_ids: np.ndarray,
        seq_len: np.ndarray,
        draft_tokens: np.ndarray | None,
        seq_lens_encoder: np.ndarray | None,
        capacity: tuple[str, int],
    ) -> None:
        check_ids(checks, input_ids)
        self.check, self.ids, self.lengths = (
            checks,
            input_ids,
            checks.read_per_row_ints("seq_len", seq_len),
        )
        if seq_lens_encoder is None and draft_tokens is not None:
            checks.reject_argument("seq_lens_encoder must be given with draft_tokens, got None")
        self.encoder = self.read_per_slot_ints("seq_lens_encoder", seq_lens_encoder)
        self.drafts = input_ids if draft_tokens is None else draft_tokens
        checks.expect_rank("draft_tokens", self.drafts, 2, 2, "[R, D]")
        check_sizes(checks, "input_ids", input_ids, len(self.lengths), *capacity)
        checks.read_first_rows("input_ids", input_ids, len(self.lengths))
        checks.read_first_rows("draft_tokens", self.drafts, len(self.lengths))
        self.capacity = capacity[1]

    def read_per_slot_ints(self, name: str, array: np.ndarray | None) -> np.ndarray:
        if array is None:
            return np.zeros(len(self.lengths), np.int64)
        return self.check.read_first_rows(
            name, self.check.read_per_row_ints(name, array), len(self.lengths)
        )

    def pack_ids(
        self, fill: int, cum_offsets: np.ndarray | None = None
    ) -> tuple[np.ndarray, Layout]:
        is_prefill = self.encoder > 0
        max_lengths = np.where(is_prefill, int(self.ids.shape[1]), int(self.drafts.shape[1]))
        layout = Layout(
            self.check.op,
            self.ids,
            self.lengths,
            self.capacity,
            limit=max_lengths,
            cum_offsets=cum_offsets,
        )
        values = np.full(self.capacity, fill, self.ids.dtype)
        layout.copy_rows(self.ids, values, is_prefill)
        layout.copy_rows(self.drafts, values, ~is_prefill)
        return values, layout


def get_padding_offset_v2(
    input_ids: np.ndarray,
    cum_offsets: np.ndarray,
    token_num: int,
    seq_len: np.ndarray,
    draft_tokens: np.ndarray | None,
    seq_lens_encoder: np.ndarray | None,
) -> Arrays:
    checks = Checks("get_padding_offset_v2")
    slots = _Slots(
        checks, input_ids, seq_len, draft_tokens, seq_lens_encoder, ("token_num", token_num)
    )
    values, layout = slots.pack_ids(
        0, checks.read_per_row_ints("cum_offsets", cum_offsets, len(slots.lengths))
    )
    bounds = layout.cu_seqlens
    return values, layout.row_offsets, layout.get_padding_offsets(), bounds, bounds.copy()


def get_padding_offset(
    input_ids: np.ndarray,
    seq_len: np.ndarray,
    draft_tokens: np.ndarray | None,
    seq_lens_encoder: np.ndarray | None,
    seq_lens_decoder: np.ndarray | None,
    cpu_token_num: int,
) -> Arrays:
    checks, capacity = Checks("get_padding_offset"), ("cpu_token_num", cpu_token_num)
    slots = _Slots(checks, input_ids, seq_len, draft_tokens, seq_lens_encoder, capacity)
    if seq_lens_encoder is None and seq_lens_decoder is not None:
        checks.reject_argument("seq_lens_encoder must be given with seq_lens_decoder, got None")
    decoder_lengths = slots.read_per_slot_ints("seq_lens_decoder", seq_lens_decoder)
    values, layout = slots.pack_ids(_TAIL_TOKEN_ID)
    if seq_lens_decoder is None:
        return values, layout.get_batch_ids(), layout.cu_seqlens, layout.cu_seqlens.copy()

    key_lengths = (layout.lengths + decoder_lengths.clip(0, MAX_INT32) * (slots.encoder > 0)).clip(
        max=MAX_INT32
    )
    ends = key_lengths.cumsum()
    faults.report_rows(
        checks.op, ("kCapacity", (ends - key_lengths <= MAX_INT32) & (ends > MAX_INT32), ends)
    )
    cu_seqlens_k = np.concatenate([[0], ends]).clip(max=MAX_INT32).astype(np.int32)
    return values, layout.get_batch_ids(), layout.cu_seqlens, cu_seqlens_k


def speculate_pre_process(
    input_ids: np.ndarray,
    seq_len: np.ndarray,
    draft_tokens: np.ndarray,
    seq_lens_encoder: np.ndarray,
    cpu_token_num: int,
) -> Arrays:
    checks, capacity = Checks("speculate_pre_process"), ("cpu_token_num", cpu_token_num)
    slots = _Slots(checks, input_ids, seq_len, draft_tokens, seq_lens_encoder, capacity)
    batch_size, draft_width = len(slots.lengths), draft_tokens.shape[1]
    if not 1 <= draft_width <= MAX_INT32 // max(batch_size, 1):
        checks.reject_argument(
            "draft_tokens must have at least one column, and under 2^31 tokens for the batch, "
            f"got shape {list(draft_tokens.shape)}"
        )
    values, layout = slots.pack_ids(_TAIL_TOKEN_ID)
    output_lengths = np.where(slots.encoder != 0, layout.lengths.clip(max=1), layout.lengths)
    output_layout = Layout(checks.op, draft_tokens, output_lengths, batch_size * draft_width)
    packed = values, layout.get_batch_ids(), layout.cu_seqlens, layout.cu_seqlens.copy()
    return *packed, output_layout.cu_seqlens, output_layout.get_batch_ids()
