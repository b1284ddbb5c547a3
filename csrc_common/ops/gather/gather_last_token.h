#pragma once

#include "csrc_common/ops/gather/row_move.h"

namespace serveops {

struct GatherLastTokenParams {
  RowMove move;
  Ints cu_seqlens;
  int64_t token_count;

  SERVEOPS_INLINE RowLocation locate_row(int64_t row) const {
    const Span span = Span::create(cu_seqlens, row, token_count);
    const bool has_last_token = !span.is_invalid && span.end > span.start;
    return {has_last_token ? move.source.get_offset(0, span.end - 1) : kNoRow, span.is_invalid};
  }

  SERVEOPS_INLINE Fault diagnose_row(int64_t row) const {
    return Fault::create(Op::gather_last_token, ErrorCode::kBoundary, row,
                         Span::create(cu_seqlens, row, token_count).invalid_value);
  }
};
SERVEOPS_DECLARE_KERNELS(GatherLastTokenParams)

template <class Host>
Tensor<Host> gather_last_token(const Tensor<Host>& values, const Tensor<Host>& cu_seqlens) {
  Host host(Op::gather_last_token, values);
  const Argument values_view = host.view_tensor("values", values);
  const Argument cu_seqlens_view = host.view_tensor("cu_seqlens", cu_seqlens);
  values_view.expect_rank(1, values_view.rank, "[N, ...]");
  cu_seqlens_view.expect_per_row_ints();
  if constexpr (Host::kRuns) {
    expect_result_fits(values_view.op, cu_seqlens_view.get_sequence_count(),
                       values_view.multiply_sizes(1, values_view.rank));
  }

  const Dim<Host> batch_size = host.get_shape(cu_seqlens)[0] - 1;
  auto out =
      host.allocate_like(append_trailing_sizes({batch_size}, host.get_shape(values), 1), values);
  if constexpr (Host::kRuns) {
    host.launch_op(GatherLastTokenParams{
        {view_rows(host, values_view, values, 0), host.get_data(out), batch_size, {}},
        view_ints(host, cu_seqlens_view, cu_seqlens),
        values_view.sizes[0]});
  }
  return out;
}

}  // namespace serveops
