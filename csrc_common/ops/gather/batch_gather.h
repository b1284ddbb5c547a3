#pragma once

#include "csrc_common/ops/gather/row_move.h"

namespace serveops {

struct BatchGatherParams {
  RowMove move;
  Ints indices;
  Divider indices_per_batch;
  int64_t source_row_count;

  SERVEOPS_INLINE RowLocation locate_row(int64_t row) const {
    const int64_t index = indices[row];
    const int64_t offset = move.source.get_offset(indices_per_batch.compute_quotient(row), index);
    return {is_in_range(index, source_row_count) ? offset : kNoRow,
            index < -1 || index >= source_row_count};
  }

  SERVEOPS_INLINE Fault diagnose_row(int64_t row) const {
    return Fault::create(Op::batch_gather, ErrorCode::kIndex,
                         indices_per_batch.compute_quotient(row), indices[row]);
  }
};
SERVEOPS_DECLARE_KERNELS(BatchGatherParams)

template <class Host>
Tensor<Host> batch_gather(const Tensor<Host>& x, const Tensor<Host>& indices) {
  Host host(Op::batch_gather, x);
  const Argument x_view = host.view_tensor("x", x);
  const Argument indices_view = host.view_tensor("indices", indices);
  x_view.expect_rank(1, x_view.rank, "[batch..., G, inner...]");
  indices_view.expect_ints().expect_rank(1, x_view.rank, "[batch..., K], of no higher rank than x");
  const int axis = indices_view.rank - 1;
  if constexpr (Host::kRuns) {
    for (int batch_axis = 0; batch_axis < axis; ++batch_axis) {
      if (indices_view.sizes[batch_axis] != x_view.sizes[batch_axis]) {
        indices_view.reject_shape("the leading sizes of x, ", x_view.format_shape());
      }
    }
    expect_result_fits(x_view.op, indices_view.get_element_count(),
                       x_view.multiply_sizes(indices_view.rank, x_view.rank));
  }

  auto out = host.allocate_like(
      append_trailing_sizes(host.get_shape(indices), host.get_shape(x), indices_view.rank), x);
  if constexpr (Host::kRuns) {
    // With no batch axes, error messages report each index as one row.
    host.launch_op(BatchGatherParams{{view_rows(host, x_view, x, axis),
                                      host.get_data(out),
                                      indices_view.get_element_count(),
                                      {}},
                                     view_ints(host, indices_view, indices),
                                     Divider::create(axis == 0 ? 1 : indices_view.sizes[axis]),
                                     x_view.sizes[axis]});
  }
  return out;
}

}  // namespace serveops
