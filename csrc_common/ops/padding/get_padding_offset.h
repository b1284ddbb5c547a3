#pragma once

#include "csrc_common/ops/padding/pack.h"

namespace serveops {

// The token id that FastDeploy writes to the unused tail of the output.
constexpr int kTailTokenId = 2;

// An engine allocates these buffers for the maximum batch size, so they may have extra rows.
inline void expect_engine_rows(const Pack& pack, const Argument& input_ids_view,
                               const Argument& draft_tokens_view,
                               const Argument& encoder_lens_view) {
  encoder_lens_view.expect_min_row_count(pack.batch_size);
  for (const Argument& tokens_view : {input_ids_view, draft_tokens_view}) {
    if (tokens_view && tokens_view.sizes[0] < pack.batch_size)
      tokens_view.reject_shape("at least ", pack.batch_size, " rows");
  }
}

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>> get_padding_offset(
    const Tensor<Host>& input_ids, const Tensor<Host>& seq_len,
    const OptionalTensor<Host>& draft_tokens, const OptionalTensor<Host>& seq_lens_encoder,
    const OptionalTensor<Host>& seq_lens_decoder, Dim<Host> cpu_token_num) {
  Host host(Op::get_padding_offset, input_ids);
  const Argument input_ids_view =
      host.view_tensor("input_ids", input_ids).expect_ints().expect_rank(2, 2, "[R, M]");
  const Argument seq_len_view = host.view_tensor("seq_len", seq_len).expect_per_row_ints();
  const Argument draft_tokens_view =
      view_optional_tensor(host, "draft_tokens", draft_tokens).expect_rank(2, 2, "[R, D]");
  const Argument encoder_lens_view =
      view_optional_tensor(host, "seq_lens_encoder", seq_lens_encoder).expect_per_row_ints();
  const Argument decoder_lens_view =
      view_optional_tensor(host, "seq_lens_decoder", seq_lens_decoder).expect_per_row_ints();
  draft_tokens_view.expect_dtype(draft_tokens_view.dtype == input_ids_view.dtype,
                                 get_name(input_ids_view.dtype));
  if ((draft_tokens_view || decoder_lens_view) && !encoder_lens_view) {
    reject_argument(Error::kValue, input_ids_view.op, "seq_lens_encoder must be given with ",
                    draft_tokens_view ? draft_tokens_view.name : decoder_lens_view.name,
                    ", got None");
  }
  Pack pack;
  if constexpr (Host::kRuns) {
    pack = create_pack(host, input_ids_view, seq_len_view, seq_len, "cpu_token_num", cpu_token_num);
    decoder_lens_view.expect_min_row_count(pack.batch_size);
    expect_engine_rows(pack, input_ids_view, draft_tokens_view, encoder_lens_view);
  }

  const Shape<Host> token_shape{cpu_token_num}, cu_seqlens_shape{host.get_shape(seq_len)[0] + 1};
  auto packed_ids = host.allocate_like(token_shape, input_ids);
  auto batch_ids = host.allocate_tensor(token_shape, DType::kInt32);
  auto cu_seqlens_q = host.allocate_tensor(cu_seqlens_shape, DType::kInt32);
  auto cu_seqlens_k = host.allocate_tensor(cu_seqlens_shape, DType::kInt32);
  if constexpr (Host::kRuns) {
    pack.encoder_lens = view_ints(host, encoder_lens_view, seq_lens_encoder);
    if (draft_tokens_view) {
      pack.draft = view_rows(host, draft_tokens_view, *draft_tokens, 1);
      pack.draft_width = min_int64(draft_tokens_view.sizes[1], kMaxInt32);
    }
    Pack key_pack = pack;
    key_pack.capacity = kMaxInt32;
    key_pack.decoder_lens = view_ints(host, decoder_lens_view, seq_lens_decoder);
    key_pack.cu_seqlens = get_data_as<int32_t>(host, cu_seqlens_k);

    pack.source = view_rows(host, input_ids_view, input_ids, 1);
    pack.fill = encode_fill(input_ids_view, {kTailTokenId, 0});
    pack.values = host.get_data(packed_ids);
    pack.batch_ids = get_data_as<int32_t>(host, batch_ids);
    pack.cu_seqlens = get_data_as<int32_t>(host, cu_seqlens_q);
    if (!decoder_lens_view) pack.cu_seqlens_copy = key_pack.cu_seqlens;
    host.launch_op(PackParams{{pack, key_pack}, decoder_lens_view ? 2 : 1});
  }
  return {std::move(packed_ids), std::move(batch_ids), std::move(cu_seqlens_q),
          std::move(cu_seqlens_k)};
}

}  // namespace serveops
