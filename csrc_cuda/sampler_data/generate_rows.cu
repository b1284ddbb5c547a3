// geometric_decay_logits and populate_indices, whose values depend only on the column.
#include "csrc_common/ops/sampler_data/geometric_decay_logits.h"
#include "csrc_common/ops/sampler_data/populate_indices.h"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {
namespace {

constexpr int kUnrollCount = 4;

template <class Element>
struct alignas(16) Vector4 {
  Element elements[4];
};

// Returns four consecutive elements from `column` on, which may continue into the next rows.
template <class Params>
__device__ __forceinline__ auto make_vector(const Params& params, int64_t column) {
  Vector4<decltype(params.get_value(0))> vector;
  if (column + 4 <= params.column_count) {
    for (int i = 0; i < 4; ++i) vector.elements[i] = params.get_value(column + i);
    return vector;
  }
  for (auto& element : vector.elements) {
    element = params.get_value(column);
    if (++column == params.column_count) column = 0;
  }
  return vector;
}

// A thread's stores are `stride` elements apart. With `is_stride_row_aligned`, all of those stores
// write the same vector.
template <class Params>
__global__ void __launch_bounds__(kThreads)
    write_rows(const Params params, const Divider row_length, int64_t stride,
               bool is_stride_row_aligned) {
  const int64_t element_count = params.row_count * params.column_count;
  wait_for_previous_kernel();
  for_each_tile<1>(stride / 4, [&](int64_t vector_index) {
    if (4 * vector_index >= stride) return;
    decltype(make_vector(params, 0)) vector;
#pragma unroll
    for (int u = 0; u < kUnrollCount; ++u) {
      const int64_t start = 4 * vector_index + u * stride;
      if (u == 0 || !is_stride_row_aligned)
        vector =
            make_vector(params, start - row_length.compute_quotient(start) * params.column_count);
      if (start + 4 <= element_count) {
        // The compiler would split a plain store, to share code with the scalar stores below.
        uint4 bits;
        memcpy(&bits, &vector, sizeof bits);
        __stwb(reinterpret_cast<uint4*>(params.out + start), bits);
        continue;
      }
      for (int i = 0; i < 3; ++i) {
        if (start + i < element_count) params.out[start + i] = vector.elements[i];
      }
    }
  });
}

template <class Params>
void generate_rows(const Params& params, const LaunchContext& context) {
  const int64_t element_count = params.row_count * params.column_count;
  if (element_count == 0) return;
  // Multiples of 32 elements keep a warp's stores on whole cache lines.
  const bool is_stride_row_aligned = params.row_count >= 1024;
  const int64_t stride_unit = is_stride_row_aligned ? 32 * params.column_count : 32;
  const int64_t stride = ceil_div(element_count, kUnrollCount * stride_unit) * stride_unit;
  enqueue_kernel<Start::kEarly>(write_rows<Params>, get_block_count(stride, 4 * kThreads), kThreads,
                                context, params, Divider::create(params.column_count), stride,
                                is_stride_row_aligned);
}

}  // namespace

void launch_op(const GeometricDecayParams& params, const LaunchContext& context) {
  generate_rows(params, context);
}
void launch_op(const PopulateIndicesParams& params, const LaunchContext& context) {
  generate_rows(params, context);
}

}  // namespace serveops::cuda
