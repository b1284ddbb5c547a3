#pragma once

#include "csrc_common/math/permutation.h"
#include "csrc_common/ops/gather/row_move.h"

namespace serveops {

struct ShuffleRowsParams {
  Rows source;  // Each element of `values` is one row of `source`.
  int64_t row_count;
  Permutation permutation;
  Ints seed_tensor;
  int64_t seed;  // Used if there is no `seed_tensor`.
  char* out;
  int32_t* indices;

  SERVEOPS_INLINE Philox make_row_key(int64_t row) const {
    return permutation.make_key(seed_tensor ? seed_tensor[0] : seed, row);
  }
};
SERVEOPS_DECLARE_KERNELS(ShuffleRowsParams)

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>> shuffle_rows(const Tensor<Host>& values,
                                                    const OptionalTensor<Host>& seed_tensor,
                                                    Dim<Host> seed) {
  Host host(Op::shuffle_rows, values);
  const Argument values_view = host.view_tensor("values", values).expect_rank(2, 2, "[B, V]");
  const Argument seed_view = view_optional_tensor(host, "seed", seed_tensor).expect_ints();
  if constexpr (Host::kRuns) {
    if (seed_view && seed_view.get_element_count() != 1) seed_view.reject_shape("one element");
    if (values_view.sizes[1] > kMaxInt32) values_view.reject_shape("fewer than 2^31 columns");
    expect_result_fits(values_view.op, values_view.sizes[0], values_view.sizes[1]);
  }

  const Shape<Host> shape = host.get_shape(values);
  auto out = host.allocate_like(shape, values);
  auto indices = host.allocate_tensor(shape, DType::kInt32);
  if constexpr (Host::kRuns) {
    host.launch_op(ShuffleRowsParams{view_rows(host, values_view, values, 1), values_view.sizes[0],
                                     Permutation::create(values_view.sizes[1]),
                                     view_ints(host, seed_view, seed_tensor), seed,
                                     host.get_data(out), get_data_as<int32_t>(host, indices)});
  }
  return {std::move(out), std::move(indices)};
}

}  // namespace serveops
