#pragma once

#include "csrc_common/ops/padding/get_padding_offset.h"

namespace serveops {

// get_padding_offset, and then the same packing of the rows of logits.
template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>>
speculate_pre_process(const Tensor<Host>& input_ids, const Tensor<Host>& seq_len,
                      const Tensor<Host>& draft_tokens, const Tensor<Host>& seq_lens_encoder,
                      Dim<Host> cpu_token_num) {
  Host host(Op::speculate_pre_process, input_ids);
  const Argument input_ids_view =
      host.view_tensor("input_ids", input_ids).expect_ints().expect_rank(2, 2, "[R, M]");
  const Argument seq_len_view = host.view_tensor("seq_len", seq_len).expect_per_row_ints();
  const Argument draft_tokens_view =
      host.view_tensor("draft_tokens", draft_tokens).expect_rank(2, 2, "[R, D]");
  const Argument encoder_lens_view =
      host.view_tensor("seq_lens_encoder", seq_lens_encoder).expect_per_row_ints();
  draft_tokens_view.expect_dtype(draft_tokens_view.dtype == input_ids_view.dtype,
                                 get_name(input_ids_view.dtype));
  Pack pack;
  if constexpr (Host::kRuns) {
    pack = create_pack(host, input_ids_view, seq_len_view, seq_len, "cpu_token_num", cpu_token_num);
    expect_engine_rows(pack, input_ids_view, draft_tokens_view, encoder_lens_view);
    if (draft_tokens_view.sizes[1] < 1 ||
        draft_tokens_view.sizes[1] > kMaxInt32 / max_int64(pack.batch_size, 1)) {
      draft_tokens_view.reject_shape("at least one column, and under 2^31 tokens for the batch");
    }
  }

  const Dim<Host> batch_size = host.get_shape(seq_len)[0];
  auto packed_ids = host.allocate_like({cpu_token_num}, input_ids);
  auto batch_ids = host.allocate_tensor({cpu_token_num}, DType::kInt32);
  auto cu_seqlens_q = host.allocate_tensor({batch_size + 1}, DType::kInt32);
  auto cu_seqlens_k = host.allocate_tensor({batch_size + 1}, DType::kInt32);
  auto output_cu_seqlens = host.allocate_tensor({batch_size + 1}, DType::kInt32);
  auto output_batch_ids =
      host.allocate_tensor({batch_size * host.get_shape(draft_tokens)[1]}, DType::kInt32);
  if constexpr (Host::kRuns) {
    pack.encoder_lens = view_ints(host, encoder_lens_view, seq_lens_encoder);
    pack.draft_width = draft_tokens_view.sizes[1];
    Pack output_pack = pack;
    output_pack.has_one_row_per_prefill = true;
    output_pack.capacity = pack.batch_size * pack.draft_width;
    output_pack.cu_seqlens = get_data_as<int32_t>(host, output_cu_seqlens);
    output_pack.batch_ids = get_data_as<int32_t>(host, output_batch_ids);

    pack.source = view_rows(host, input_ids_view, input_ids, 1);
    pack.draft = view_rows(host, draft_tokens_view, draft_tokens, 1);
    pack.fill = encode_fill(input_ids_view, {kTailTokenId, 0});
    pack.values = host.get_data(packed_ids);
    pack.batch_ids = get_data_as<int32_t>(host, batch_ids);
    pack.cu_seqlens = get_data_as<int32_t>(host, cu_seqlens_q);
    pack.cu_seqlens_copy = get_data_as<int32_t>(host, cu_seqlens_k);
    // Only packs of equal capacity can share a launch.
    host.launch_op(PackParams{{pack, Pack{}}, 1});
    host.launch_op(PackParams{{output_pack, Pack{}}, 1});
  }
  return {std::move(packed_ids),   std::move(batch_ids),         std::move(cu_seqlens_q),
          std::move(cu_seqlens_k), std::move(output_cu_seqlens), std::move(output_batch_ids)};
}

}  // namespace serveops
