#pragma once

#include "csrc_common/ops/gather/row_move.h"

namespace serveops {

struct RestorePaddingParams {
  RowMove move;
  Ints cu_seqlens;
  int64_t token_count, max_len;
  Divider rows_per_sequence;
  bool pad_left;

  SERVEOPS_INLINE RowLocation locate_row(int64_t row) const {
    const int64_t batch_index = rows_per_sequence.compute_quotient(row),
                  column = row - batch_index * rows_per_sequence.divisor;
    const Span span = Span::create(cu_seqlens, batch_index, token_count);
    const int64_t length = min_int64(span.end - span.start, max_len);
    const int64_t token_index = column - (pad_left ? max_len - length : 0);
    return {is_in_range(token_index, length) ? move.source.get_offset(0, span.start + token_index)
                                             : kNoRow,
            column == 0 && (span.is_invalid || span.end - span.start > max_len)};
  }

  SERVEOPS_INLINE Fault diagnose_row(int64_t row) const {
    const int64_t batch_index = rows_per_sequence.compute_quotient(row);
    const Span span = Span::create(cu_seqlens, batch_index, token_count);
    return span.is_invalid ? Fault::create(Op::restore_padding, ErrorCode::kBoundary, batch_index,
                                           span.invalid_value)
                           : Fault::create(Op::restore_padding, ErrorCode::kLength, batch_index,
                                           span.end - span.start);
  }
};
SERVEOPS_DECLARE_KERNELS(RestorePaddingParams)

template <class Host>
Tensor<Host> restore_padding(const Tensor<Host>& values, const Tensor<Host>& cu_seqlens,
                             Dim<Host> max_len, bool pad_left, const typename Host::Scalar& fill) {
  Host host(Op::restore_padding, values);
  const Argument values_view = host.view_tensor("values", values);
  const Argument cu_seqlens_view = host.view_tensor("cu_seqlens", cu_seqlens);
  values_view.expect_rank(1, values_view.rank, "[N, ...]");
  cu_seqlens_view.expect_per_row_ints();
  Fill fill_pattern;
  if constexpr (Host::kRuns) {
    expect_between(values_view.op, "max_len", max_len, 0, kMaxElements);
    expect_result_fits(values_view.op, cu_seqlens_view.get_sequence_count(), max_len);
    expect_result_fits(values_view.op, cu_seqlens_view.get_sequence_count() * max_len,
                       values_view.multiply_sizes(1, values_view.rank));
    fill_pattern = encode_fill(values_view, host.to_number(fill));
  }

  const Dim<Host> batch_size = host.get_shape(cu_seqlens)[0] - 1;
  auto out = host.allocate_like(
      append_trailing_sizes({batch_size, max_len}, host.get_shape(values), 1), values);
  if constexpr (Host::kRuns) {
    // If max_len is 0, each sequence gets one row of 0 bytes, so that it is still validated.
    const Divider rows_per_sequence = Divider::create(max_len);
    const Rows source_rows = max_len > 0 ? view_rows(host, values_view, values, 0) : Rows{};
    host.launch_op(RestorePaddingParams{
        {source_rows, host.get_data(out), batch_size * rows_per_sequence.divisor, fill_pattern},
        view_ints(host, cu_seqlens_view, cu_seqlens),
        values_view.sizes[0],
        max_len,
        rows_per_sequence,
        pad_left});
  }
  return out;
}

}  // namespace serveops
