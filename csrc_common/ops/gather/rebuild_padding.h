#pragma once

#include "csrc_common/ops/gather/row_move.h"

namespace serveops {

struct RebuildPaddingParams {
  RowMove move;
  Ints cu_seqlens, this_time_lens, decoder_lens, encoder_lens;
  int64_t token_count, batch_size;
  // With speculation a slot has several rows. Without it, row b is slot b.
  Ints output_slots, output_cu_seqlens;

  SERVEOPS_INLINE int64_t get_slot(int64_t row) const {
    return output_slots ? output_slots[row] : row;
  }

  SERVEOPS_INLINE int64_t get_source_row(int64_t row, int64_t slot) const {
    const int64_t encoder_len = encoder_lens[slot];
    const int64_t first_row = output_slots ? output_cu_seqlens[slot] : row;
    return wrapping_sub(cu_seqlens[slot],
                        encoder_len > 0 ? 1 - encoder_len : wrapping_sub(first_row, row));
  }

  SERVEOPS_INLINE RowLocation locate_row(int64_t row) const {
    const int64_t slot = get_slot(row);
    if (!is_in_range(slot, batch_size)) return {kNoRow, slot >= 0};
    const int64_t source_row = get_source_row(row, slot);
    const bool is_active =
        (this_time_lens[slot] > 0) & ((decoder_lens[slot] | encoder_lens[slot]) != 0);
    const bool is_valid_row = is_in_range(source_row, token_count);
    return {is_active && is_valid_row ? move.source.get_offset(0, source_row) : kNoRow,
            is_active && !is_valid_row};
  }

  SERVEOPS_INLINE Fault diagnose_row(int64_t row) const {
    const int64_t slot = get_slot(row);
    if (slot >= batch_size)
      return Fault::create(Op::rebuild_padding, ErrorCode::kSourceRow, row, slot);
    return Fault::create(Op::rebuild_padding, ErrorCode::kTokenRow, row, get_source_row(row, slot));
  }
};
SERVEOPS_DECLARE_KERNELS(RebuildPaddingParams)

template <class Host>
Tensor<Host> rebuild_padding(const Tensor<Host>& tmp_out, const Tensor<Host>& cu_seqlens_q,
                             const Tensor<Host>& seq_len_this_time,
                             const Tensor<Host>& seq_lens_decoder,
                             const Tensor<Host>& seq_lens_encoder,
                             const OptionalTensor<Host>& batch_id_per_token_output,
                             const OptionalTensor<Host>& cu_seqlens_q_output) {
  Host host(Op::rebuild_padding, tmp_out);
  const Argument tmp_out_view = host.view_tensor("tmp_out", tmp_out).expect_rank(2, 2, "[N, D]");
  const Argument cu_seqlens_view =
      host.view_tensor("cu_seqlens_q", cu_seqlens_q).expect_per_row_ints();
  const Argument this_time_view =
      host.view_tensor("seq_len_this_time", seq_len_this_time).expect_per_row_ints();
  const Argument decoder_lens_view =
      host.view_tensor("seq_lens_decoder", seq_lens_decoder).expect_per_row_ints();
  const Argument encoder_lens_view =
      host.view_tensor("seq_lens_encoder", seq_lens_encoder).expect_per_row_ints();
  const Argument output_slots_view =
      view_optional_tensor(host, "batch_id_per_token_output", batch_id_per_token_output)
          .expect_per_row_ints();
  const Argument output_cu_seqlens_view =
      view_optional_tensor(host, "cu_seqlens_q_output", cu_seqlens_q_output).expect_per_row_ints();
  if (output_slots_view && !output_cu_seqlens_view) {
    reject_argument(Error::kValue, tmp_out_view.op,
                    "cu_seqlens_q_output must be given with batch_id_per_token_output, got None");
  }
  if constexpr (Host::kRuns) {
    // An engine allocates its length buffers for the maximum batch size.
    for (const Argument& lengths_view :
         {this_time_view, decoder_lens_view, encoder_lens_view, output_cu_seqlens_view}) {
      lengths_view.expect_min_row_count(cu_seqlens_view.get_sequence_count());
    }
    expect_result_fits(tmp_out_view.op,
                       output_slots_view ? output_slots_view.get_row_count()
                                         : cu_seqlens_view.get_sequence_count(),
                       tmp_out_view.sizes[1]);
  }

  const Dim<Host> batch_size = host.get_shape(cu_seqlens_q)[0] - 1;
  const Dim<Host> row_count =
      output_slots_view ? host.get_shape(*batch_id_per_token_output)[0] : batch_size;
  auto out = host.allocate_like({row_count, host.get_shape(tmp_out)[1]}, tmp_out);
  if constexpr (Host::kRuns) {
    host.launch_op(RebuildPaddingParams{
        {view_rows(host, tmp_out_view, tmp_out, 0), host.get_data(out), row_count, {}},
        view_ints(host, cu_seqlens_view, cu_seqlens_q),
        view_ints(host, this_time_view, seq_len_this_time),
        view_ints(host, decoder_lens_view, seq_lens_decoder),
        view_ints(host, encoder_lens_view, seq_lens_encoder),
        tmp_out_view.sizes[0],
        batch_size,
        view_ints(host, output_slots_view, batch_id_per_token_output),
        view_ints(host, output_cu_seqlens_view, cu_seqlens_q_output)});
  }
  return out;
}

}  // namespace serveops
