#pragma once

#include "csrc_common/ops/padding/get_padding_offset.h"

namespace serveops {

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>>
get_padding_offset_v2(const Tensor<Host>& input_ids, const Tensor<Host>& cum_offsets,
                      Dim<Host> token_num, const Tensor<Host>& seq_len,
                      const OptionalTensor<Host>& draft_tokens,
                      const OptionalTensor<Host>& seq_lens_encoder) {
  Host host(Op::get_padding_offset_v2, input_ids);
  const Argument input_ids_view =
      host.view_tensor("input_ids", input_ids).expect_ints().expect_rank(2, 2, "[R, M]");
  const Argument cum_offsets_view =
      host.view_tensor("cum_offsets", cum_offsets).expect_per_row_ints();
  const Argument seq_len_view = host.view_tensor("seq_len", seq_len).expect_per_row_ints();
  const Argument draft_tokens_view =
      view_optional_tensor(host, "draft_tokens", draft_tokens).expect_rank(2, 2, "[R, D]");
  const Argument encoder_lens_view =
      view_optional_tensor(host, "seq_lens_encoder", seq_lens_encoder).expect_per_row_ints();
  draft_tokens_view.expect_dtype(draft_tokens_view.dtype == input_ids_view.dtype,
                                 get_name(input_ids_view.dtype));
  if (draft_tokens_view && !encoder_lens_view) {
    reject_argument(Error::kValue, input_ids_view.op,
                    "seq_lens_encoder must be given with draft_tokens, got None");
  }
  Pack pack;
  if constexpr (Host::kRuns) {
    pack = create_pack(host, input_ids_view, seq_len_view, seq_len, "token_num", token_num);
    cum_offsets_view.expect_row_count(pack.batch_size);
    expect_engine_rows(pack, input_ids_view, draft_tokens_view, encoder_lens_view);
  }

  const Dim<Host> batch_size = host.get_shape(seq_len)[0];
  auto packed_ids = host.allocate_like({token_num}, input_ids);
  auto row_offsets = host.allocate_tensor({batch_size}, DType::kInt32);
  auto padding_offsets = host.allocate_tensor({token_num}, DType::kInt32);
  auto cu_seqlens_q = host.allocate_tensor({batch_size + 1}, DType::kInt32);
  auto cu_seqlens_k = host.allocate_tensor({batch_size + 1}, DType::kInt32);
  if constexpr (Host::kRuns) {
    pack.source = view_rows(host, input_ids_view, input_ids, 1);
    if (draft_tokens_view) {
      pack.encoder_lens = view_ints(host, encoder_lens_view, seq_lens_encoder);
      pack.draft = view_rows(host, draft_tokens_view, *draft_tokens, 1);
      pack.draft_width = min_int64(draft_tokens_view.sizes[1], kMaxInt32);
    }
    pack.cum_offsets = view_ints(host, cum_offsets_view, cum_offsets);
    pack.values = host.get_data(packed_ids);
    pack.row_offsets = get_data_as<int32_t>(host, row_offsets);
    pack.padding_offsets = get_data_as<int32_t>(host, padding_offsets);
    pack.cu_seqlens = get_data_as<int32_t>(host, cu_seqlens_q);
    pack.cu_seqlens_copy = get_data_as<int32_t>(host, cu_seqlens_k);
    host.launch_op(PackParams{{pack, Pack{}}, 1});
  }
  return {std::move(packed_ids), std::move(row_offsets), std::move(padding_offsets),
          std::move(cu_seqlens_q), std::move(cu_seqlens_k)};
}

template <class Host>
auto get_padding_offset_v2_tensor(const Tensor<Host>& input_ids, const Tensor<Host>& cum_offsets,
                                  const Tensor<Host>& token_num, const Tensor<Host>& seq_len,
                                  const OptionalTensor<Host>& draft_tokens,
                                  const OptionalTensor<Host>& seq_lens_encoder) {
  const int64_t token_count = read_token_num<Host>(Op::get_padding_offset_v2, token_num);
  return get_padding_offset_v2<Host>(input_ids, cum_offsets, token_count, seq_len, draft_tokens,
                                     seq_lens_encoder);
}

}  // namespace serveops
