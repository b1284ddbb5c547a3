#pragma once

#include "csrc_common/core/host.h"

namespace serveops {

struct PopulateIndicesParams {
  int32_t* out;
  int64_t row_count, column_count;

  SERVEOPS_INLINE int32_t get_value(int64_t column) const { return static_cast<int32_t>(column); }
};
SERVEOPS_DECLARE_KERNELS(PopulateIndicesParams)

template <class Host>
Tensor<Host> populate_indices(const Tensor<Host>& like, Dim<Host> batch_size, Dim<Host> size) {
  constexpr Op op = Op::populate_indices;
  Host host(op, like);
  if constexpr (Host::kRuns) {
    expect_between(op, "batch_size", batch_size, 0, kMaxElements);
    expect_between(op, "size", size, 0, kMaxInt32);
    expect_result_fits(op, batch_size, size);
  }

  auto out = host.allocate_tensor({batch_size, size}, DType::kInt32);
  if constexpr (Host::kRuns) {
    host.launch_op(PopulateIndicesParams{get_data_as<int32_t>(host, out), batch_size, size});
  }
  return out;
}

}  // namespace serveops
