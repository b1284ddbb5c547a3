// The float32 dot products of one row of `hidden` with a list of tokens, by one block.
//
// A block often has fewer tokens than warps, so the columns are partitioned too. A warp multiplies
// one partition by several tokens, which share its loads of `hidden`. The order of the sum depends
// only on the width, and not on the list or on the weight's dtype and strides.
#pragma once

#include "csrc_cuda/lm_head/arguments.cuh"
#include "csrc_cuda/sampling/logit_types.cuh"

namespace serveops::cuda {

__device__ __forceinline__ float add_products(float dot_product, float4 left, float4 right) {
  return fmaf(left.w, right.w,
              fmaf(left.z, right.z, fmaf(left.y, right.y, fmaf(left.x, right.x, dot_product))));
}

// Bypasses L1, where a row of the weight would evict `hidden`.
template <class Vector>
__device__ __forceinline__ Vector load_without_l1(const Vector* address) {
  uint4 chunks[sizeof(Vector) / 16];
#pragma unroll
  for (int i = 0; i < sizeof(Vector) / 16; ++i)
    chunks[i] = __ldcg(reinterpret_cast<const uint4*>(address) + i);
  Vector vector;
  memcpy(&vector, chunks, sizeof vector);
  return vector;
}

// Sums each element of `values` over the warp, and returns the sum at index `lane * kCount / 32`.
// Each step halves the array. The tree of additions is the same for each element and any kCount.
template <int kCount>
__device__ __forceinline__ float sum_warp_arrays(float (&values)[kCount]) {
#pragma unroll
  for (int lane_offset = 16; lane_offset > 0; lane_offset /= 2) {
    const int half_count = kCount * lane_offset / 32;
    const bool keeps_upper_half = threadIdx.x & lane_offset;
#pragma unroll
    for (int i = 0; i < max(half_count, 1); ++i) {
      const float lower = values[i], upper = values[i + half_count];
      values[i] = (keeps_upper_half ? upper : lower) +
                  __shfl_xor_sync(kFullWarpMask, keeps_upper_half ? lower : upper, lane_offset);
    }
  }
  return values[0];
}

// ExactLogits is in shared memory.
class ExactLogits {
  // A lane multiplies 8 columns of a segment. Segment i belongs to partition i % kMaxPartitions.
  static constexpr uint32_t kSegmentColumns = 8 * kDotLanes, kMaxPartitions = kRowWarps;
  static_assert(kDotLanes == 32);

 public:
  static constexpr int kCapacity = 128;

  // Each thread below `token_count` passes a token and gets its logit. The other threads must pass
  // any valid token. Every thread of the block must call this method.
  __device__ __forceinline__ float compute_logits(const LmHeadArguments& arguments, int64_t row,
                                                  uint32_t token, uint32_t token_count) {
    const FloatMatrix& weight = arguments.weight;
    if (threadIdx.x < kCapacity) row_offsets_[threadIdx.x] = token * weight.row_stride;
    __syncthreads();
    const float* const hidden = arguments.float_hidden + row * weight.get_padded_column_count();
    const uint32_t partition_count =
        min_int64(ceil_div(weight.column_count, kSegmentColumns), kMaxPartitions);
    dispatch_logit_type(weight.dtype, [&](auto logit_type) {
      using Type = decltype(logit_type);
      constexpr uint32_t kBatchTokens = 64 / 8 / sizeof(typename Type::Scalar);
      const uint32_t task_count = (token_count + kBatchTokens - 1) / kBatchTokens * partition_count;
#pragma unroll 1
      for (uint32_t task = threadIdx.x / 32; task < task_count; task += kRowWarps) {
        sum_partition<Type, kBatchTokens>(arguments, hidden, task / partition_count * kBatchTokens,
                                          task % partition_count);
      }
    });
    __syncthreads();
    float logit = 0;
    for (uint32_t i = 0; i < partition_count && threadIdx.x < token_count; ++i)
      logit += partial_sums_[i][threadIdx.x];
    return logit;
  }

 private:
  template <class Type, int kBatchTokens>
  __device__ __forceinline__ void sum_partition(const LmHeadArguments& arguments,
                                                const float* hidden, uint32_t first_index,
                                                uint32_t partition) {
    const uint32_t lane = threadIdx.x % 32, column_count = arguments.weight.column_count;
    float partial_sum = 0;
#pragma unroll 1
    for (uint32_t segment_start = partition * kSegmentColumns; segment_start < column_count;
         segment_start += kMaxPartitions * kSegmentColumns) {
      float lane_sums[kBatchTokens] = {};
      if (const uint32_t column = segment_start + lane * 8; column < column_count)
        multiply_columns<Type>(arguments, hidden, row_offsets_ + first_index, column, lane_sums);
      partial_sum += sum_warp_arrays(lane_sums);
    }
    if (lane * kBatchTokens % 32 == 0)
      partial_sums_[partition][first_index + lane * kBatchTokens / 32] = partial_sum;
  }

  // Adds the products of up to 8 columns from `column` to `sums`, which has one for each token.
  template <class Type, int kBatchTokens>
  __device__ __forceinline__ static void multiply_columns(const LmHeadArguments& arguments,
                                                          const float* hidden,
                                                          const int64_t* row_offsets,
                                                          uint32_t column,
                                                          float (&sums)[kBatchTokens]) {
    struct alignas(16) Vector8 {
      typename Type::Vector4 low, high;
    };
    const FloatMatrix& weight = arguments.weight;
    const auto* const data = reinterpret_cast<const typename Type::Scalar*>(weight.data);
    if (!arguments.can_load_vectors) {
#pragma unroll 1
      for (int64_t j = column; j < min_int64(column + 8, weight.column_count); ++j) {
#pragma unroll
        for (int i = 0; i < kBatchTokens; ++i) {
          const float value = Type::to_float(data[row_offsets[i] + j * weight.column_stride]);
          sums[i] = fmaf(value, hidden[j], sums[i]);
        }
      }
      return;
    }
    Vector8 vectors[kBatchTokens];
#pragma unroll
    for (int i = 0; i < kBatchTokens; ++i)
      vectors[i] =
          load_without_l1(reinterpret_cast<const Vector8*>(data + column + row_offsets[i]));
    // No load moves across this. Otherwise the compiler saves registers by serializing them.
    __syncwarp(__activemask());
    const float4* const hidden_vectors = reinterpret_cast<const float4*>(hidden + column);
    const float4 low = hidden_vectors[0], high = hidden_vectors[1];
#pragma unroll
    for (int i = 0; i < kBatchTokens; ++i) {
      sums[i] = add_products(add_products(sums[i], Type::to_float(vectors[i].low), low),
                             Type::to_float(vectors[i].high), high);
    }
  }

  alignas(16) int64_t row_offsets_[kCapacity];  // Of the tokens, in elements of the weight.
  float partial_sums_[kMaxPartitions][kCapacity];
};

}  // namespace serveops::cuda
