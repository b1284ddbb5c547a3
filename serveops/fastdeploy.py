"""The packing ops of FastDeploy and PaddleNLP, in their own argument orders.

`paddle_ops` exports these for Paddle graphs. They accept torch tensors and NumPy arrays too.
"""

from typing import Any, NamedTuple

from serveops.arguments.scalars import select_token_num_overload, to_int, to_optional_tensor
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.backends.paddle.tracing_attributes import mark_paddle_api


class PaddingOffsets(NamedTuple):
    """`x_remove_padding` is `[cpu_token_num]` in the ids' dtype. The rest are int32:
    `[cpu_token_num]` for the batch ids, and `[B + 1]` for the two cumulative lengths.
    """

    x_remove_padding: Tensor
    batch_id_per_token: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor


class PaddingOffsetsV2(NamedTuple):
    """`x_remove_padding` is `[token_num]` in the ids' dtype. The rest are int32: `cum_offsets_out`
    is `[B]`, `padding_offset` is `[token_num]`, and the two cumulative lengths are `[B + 1]`.
    """

    x_remove_padding: Tensor
    cum_offsets_out: Tensor
    padding_offset: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor


class SpeculativeOffsets(NamedTuple):
    """The first four are those of `PaddingOffsets`. The rest are int32, and describe the rows of
    logits: their offsets, `[B + 1]`; their slots, `[B * K]` with a tail of -1; their number, `[1]`.
    """

    ids_remove_padding: Tensor
    batch_id_per_token: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    cu_seqlens_q_output: Tensor
    batch_id_per_token_output: Tensor
    real_output_token_num: Tensor


_RELEASE_PARAMETERS = ("draft_tokens", "seq_lens_encoder", "cpu_token_num")
_DEVELOP_PARAMETERS = ("seq_lens_encoder", "seq_lens_decoder", "draft_tokens", "cpu_token_num")


@mark_paddle_api
def get_padding_offset(
    input_ids: Tensor, seq_len: Tensor, *rest: Any, **named: Any
) -> PaddingOffsets:
    """FastDeploy's packing of `[R, M]` ids, with either of its two signatures:

        get_padding_offset(input_ids, seq_len, draft_tokens, seq_lens_encoder, cpu_token_num)
        get_padding_offset(input_ids, seq_len, seq_lens_encoder, seq_lens_decoder, draft_tokens,
                           cpu_token_num)

    The lengths are `[B]`, int32 or int64, and `draft_tokens` is a matrix in the ids' dtype.
    `cpu_token_num` is a capacity; the tail holds id 2 and batch id -1. With `draft_tokens`, a row
    whose encoder length is 0 or less reads from it instead. `cu_seqlens_k` also counts
    `seq_lens_decoder[b]` for a row whose encoder and decoder lengths are both positive.
    Invalid input values and the fallback output are those of `remove_padding`.

    >>> results = get_padding_offset(np.array([[5, 6, 0], [7, 0, 0]]), [2, 1], None, None, 4)
    >>> [result.tolist() for result in results]
    [[5, 6, 7, 2], [0, 0, 1, -1], [0, 2, 3], [0, 2, 3]]
    """
    op = "get_padding_offset"
    backend = get_backend(op, "input_ids", input_ids)
    names = (
        _DEVELOP_PARAMETERS
        if len(rest) + len(named) > 3 or "seq_lens_decoder" in named
        else _RELEASE_PARAMETERS
    )
    arguments = {**dict(zip(names, rest)), **named}  # noqa: B905 - the rest may be named.
    if len(arguments) != len(rest) + len(named) or any(name not in names for name in named):
        raise TypeError(
            f"{op}: expected (input_ids, seq_len, {', '.join(names)}) once each, got "
            f"{len(rest) + 2} positional arguments and the keywords {list(named)}"
        )
    if "cpu_token_num" not in arguments:
        raise TypeError(
            f"{op}: expected (input_ids, seq_len, {', '.join(names)}); a call with three or four "
            "arguments is from an older FastDeploy, and get_padding_offset_v2 accepts the "
            "signature with cum_offsets"
        )
    results = backend.ops.get_padding_offset(
        input_ids,
        backend.to_device(op, "seq_len", seq_len, input_ids),
        to_optional_tensor(
            backend, op, "draft_tokens", arguments.get("draft_tokens"), input_ids, input_ids.dtype
        ),
        to_optional_tensor(
            backend, op, "seq_lens_encoder", arguments.get("seq_lens_encoder"), input_ids
        ),
        to_optional_tensor(
            backend, op, "seq_lens_decoder", arguments.get("seq_lens_decoder"), input_ids
        ),
        to_int(op, "cpu_token_num", arguments["cpu_token_num"]),
    )
    return PaddingOffsets(*results)


@mark_paddle_api
def get_padding_offset_v2(
    input_ids: Tensor,
    cum_offsets: Tensor,
    token_num: int | Tensor,
    seq_len: Tensor,
    draft_tokens: Tensor | None = None,
    seq_lens_encoder: Tensor | None = None,
) -> PaddingOffsetsV2:
    """PaddleNLP's packing: `get_padding_offset_system` without the mapping and the merged half.

    `input_ids` is `[R, M]`, and `cum_offsets` and `seq_len` are `[B]`, int32 or int64.
    With `draft_tokens`, a row whose encoder length is 0 or less reads its ids from there. The
    offsets still count the width of `input_ids`. Without it `seq_lens_encoder` has no effect.
    Invalid input values and the fallback output are those of `get_padding_offset_system`.

    >>> results = get_padding_offset_v2(np.array([[5, 6, 0], [7, 0, 0]]), [1, 3], 3, [2, 1])
    >>> [result.tolist() for result in results]
    [[5, 6, 7], [0, 1], [0, 0, 1], [0, 2, 3], [0, 2, 3]]
    """
    op = "get_padding_offset_v2"
    backend = get_backend(op, "input_ids", input_ids)
    if draft_tokens is None:
        seq_lens_encoder = None
    native_op, token_count = select_token_num_overload(backend, op, token_num, input_ids)
    results = native_op(
        input_ids,
        backend.to_device(op, "cum_offsets", cum_offsets, input_ids),
        token_count,
        backend.to_device(op, "seq_len", seq_len, input_ids),
        to_optional_tensor(backend, op, "draft_tokens", draft_tokens, input_ids, input_ids.dtype),
        to_optional_tensor(backend, op, "seq_lens_encoder", seq_lens_encoder, input_ids),
    )
    return PaddingOffsetsV2(*results)


@mark_paddle_api
def rebuild_padding(
    tmp_out: Tensor,
    cu_seqlens_q: Tensor,
    seq_len_this_time: Tensor,
    seq_lens_decoder: Tensor,
    seq_lens_encoder: Tensor,
    batch_id_per_token_output: Tensor | None = None,
    cu_seqlens_q_output: Tensor | None = None,
    first_token_out: Tensor | None = None,
    enable_logprob: bool = False,
) -> Tensor:
    """FastDeploy's last hidden state of each slot: `[N, D]` of any dtype becomes `[B, D]`.

    `cu_seqlens_q` is `[B + 1]` and the lengths are `[B]`, int32 or int64.
    Slot `b` gets row `cu_seqlens_q[b] + max(seq_lens_encoder[b] - 1, 0)`, or zeros if it has no
    token this step or both its lengths are 0.

    With the `[O]` slots and the offsets from `speculate_pre_process`, the result is `[O, D]`.
    Row `o` of a slot that is not in prefill is then `o - cu_seqlens_q_output[b]` rows later,
    and a negative slot gives zeros. The last two arguments have no effect, as in FastDeploy.

    Invalid input values: a row outside `tmp_out`, a slot of B or more.
    Fallback output: zeros.

    >>> rebuild_padding(np.array([[1], [2], [3]]), [0, 2, 3], [2, 1], [0, 9], [2, 0]).tolist()
    [[2], [3]]
    """
    op = "rebuild_padding"
    backend = get_backend(op, "tmp_out", tmp_out)
    if int in (type(cu_seqlens_q_output), type(first_token_out)):
        raise TypeError(
            f"{op}: an int after the lengths is the max_input_length of an older FastDeploy; "
            "expected the arguments of FastDeploy 2.6"
        )
    return backend.ops.rebuild_padding(
        tmp_out,
        backend.to_device(op, "cu_seqlens_q", cu_seqlens_q, tmp_out),
        backend.to_device(op, "seq_len_this_time", seq_len_this_time, tmp_out),
        backend.to_device(op, "seq_lens_decoder", seq_lens_decoder, tmp_out),
        backend.to_device(op, "seq_lens_encoder", seq_lens_encoder, tmp_out),
        to_optional_tensor(
            backend, op, "batch_id_per_token_output", batch_id_per_token_output, tmp_out
        ),
        to_optional_tensor(backend, op, "cu_seqlens_q_output", cu_seqlens_q_output, tmp_out),
    )


@mark_paddle_api
def speculate_pre_process(
    cpu_token_num: int,
    input_ids: Tensor,
    seq_len: Tensor,
    draft_tokens: Tensor,
    seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor | None = None,
) -> SpeculativeOffsets:
    """FastDeploy's packing under speculation: `get_padding_offset`, and the rows of logits too.

    `draft_tokens` is `[R, K]`, with K at least 1. A slot has a row of logits for each token,
    but at most one if its encoder length is not 0. `seq_lens_decoder` has no effect, as in
    FastDeploy. Invalid input values and the fallback output are those of `get_padding_offset`.

    >>> ids, drafts = np.array([[5, 6, 7], [0, 0, 0]]), [[0, 0], [8, 9]]
    >>> [result.tolist() for result in speculate_pre_process(5, ids, [3, 2], drafts, [3, 0])[3:]]
    [[0, 3, 5], [0, 1, 3], [0, 1, 1, -1], [3]]
    """
    op = "speculate_pre_process"
    backend = get_backend(op, "input_ids", input_ids)
    *packed, output_cu_seqlens, output_slots = backend.ops.speculate_pre_process(
        input_ids,
        backend.to_device(op, "seq_len", seq_len, input_ids),
        backend.to_device(op, "draft_tokens", draft_tokens, input_ids, input_ids.dtype),
        backend.to_device(op, "seq_lens_encoder", seq_lens_encoder, input_ids),
        to_int(op, "cpu_token_num", cpu_token_num),
    )
    return SpeculativeOffsets._make(
        (*packed, output_cu_seqlens, output_slots, output_cu_seqlens[-1:])
    )
