#include "csrc_common/ops/sampler_data/shuffle_rows.h"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {
namespace {

// A thread handles this many elements of one row, which amortises the cost of the row's key.
constexpr int kFragmentSize = 8;

template <class Unit>
__global__ void __launch_bounds__(kThreads)
    shuffle_fragments(const ShuffleRowsParams params, const Divider fragments_per_row,
                      int64_t fragment_count) {
  const Permutation& permutation = params.permutation;
  const uint32_t row_length = permutation.size, column_step = fragments_per_row.divisor;
  wait_for_previous_kernel();
  for_each_tile<1>(fragment_count, [&](int64_t fragment_index) {
    if (fragment_index >= fragment_count) return;
    const int64_t row = fragments_per_row.compute_quotient(fragment_index);
    const uint32_t first_column = fragment_index - row * column_step;
    const Philox key = params.make_row_key(row);

    uint32_t indices[kFragmentSize];
#pragma unroll
    for (int u = 0; u < kFragmentSize; ++u)
      indices[u] = min(first_column + u * column_step, row_length - 1);
    permutation.encrypt_values(indices, key);
    Unit values[kFragmentSize];
#pragma unroll
    for (int u = 0; u < kFragmentSize; ++u) indices[u] = permutation.walk_cycle(indices[u], key);
#pragma unroll
    for (int u = 0; u < kFragmentSize; ++u) {
      values[u] = __ldg(reinterpret_cast<const Unit*>(params.source.data +
                                                      params.source.get_offset(row, indices[u])));
    }
#pragma unroll
    for (int u = 0; u < kFragmentSize; ++u) {
      const uint32_t column = first_column + u * column_step;
      if (column >= row_length) break;
      reinterpret_cast<Unit*>(params.out)[row * row_length + column] = values[u];
      params.indices[row * row_length + column] = indices[u];
    }
  });
}

}  // namespace

void launch_op(const ShuffleRowsParams& params, const LaunchContext& context) {
  const int64_t fragments_per_row = ceil_div(params.permutation.size, kFragmentSize),
                fragment_count = params.row_count * fragments_per_row;
  if (fragment_count == 0) return;
  dispatch_unit_type(params.source.bytes, [&](auto unit) {
    enqueue_kernel<Start::kEarly>(shuffle_fragments<decltype(unit)>,
                                  get_block_count(fragment_count, kThreads), kThreads, context,
                                  params, Divider::create(fragments_per_row), fragment_count);
  });
}

}  // namespace serveops::cuda
