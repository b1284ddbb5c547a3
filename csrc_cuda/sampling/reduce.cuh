// Reductions over a warp and over a block. Every thread must call them, and gets the result. CUB
// returns a result to one thread only, and a broadcast would add a barrier to each step of a
// search.
#pragma once

#include "csrc_common/ops/sampling/gumbel_max.h"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {

constexpr unsigned kFullWarpMask = 0xffffffff;

// The size of a block that searches a row.
constexpr int kRowThreads = 512;
constexpr int kRowWarps = kRowThreads / 32;

// Reduces `value` over each `kLaneCount` consecutive lanes.
template <int kLaneCount, class Value, class CombineValues>
__device__ __forceinline__ Value reduce_lanes(Value value, CombineValues combine_values) {
#pragma unroll
  for (int lane_offset = 1; lane_offset < kLaneCount; lane_offset *= 2) {
    value = combine_values(value, __shfl_xor_sync(kFullWarpMask, value, lane_offset));
  }
  return value;
}

template <int kLaneCount, class Value>
__device__ __forceinline__ Value sum_lanes(Value value) {
  return reduce_lanes<kLaneCount>(value, [](Value a, Value b) { return a + b; });
}

// Returns the inclusive prefix sum of `value` over the lanes.
template <class Value>
__device__ __forceinline__ Value scan_warp(Value value) {
#pragma unroll
  for (int lane_offset = 1; lane_offset < 32; lane_offset *= 2) {
    const Value lower_lane_sum = __shfl_up_sync(kFullWarpMask, value, lane_offset);
    if (threadIdx.x % 32 >= lane_offset) value += lower_lane_sum;
  }
  return value;
}

// Returns NaN if `a` or `b` is NaN.
__device__ __forceinline__ float select_max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

__device__ __forceinline__ uint32_t reduce_warp_max(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kFullWarpMask, value);
#else
  return reduce_lanes<32>(value, [](uint32_t a, uint32_t b) { return max(a, b); });
#endif
}

// Reduces each component separately.
__device__ __forceinline__ uint2 reduce_warp_max(uint2 values) {
  return {reduce_warp_max(values.x), reduce_warp_max(values.y)};
}

__device__ __forceinline__ Key reduce_warp_max(Key key) {
  const uint32_t max_high_word = reduce_warp_max(static_cast<uint32_t>(key >> 32));
  return Key{max_high_word} << 32 |
         reduce_warp_max(key >> 32 == max_high_word ? static_cast<uint32_t>(key) : 0);
}

__device__ __forceinline__ ScoredToken reduce_warp_max(const ScoredToken& lane_token) {
  const Key score = Key{lane_token.score_ordinal} << 32 | lane_token.remainder_ordinal,
            max_score = reduce_warp_max(score);
  return {static_cast<uint32_t>(max_score >> 32), static_cast<uint32_t>(max_score),
          ~reduce_warp_max(score == max_score ? ~lane_token.id : 0)};
}

// The minimum and maximum of a set of keys. Inverting the minimum makes both a max reduction.
struct KeyRange {
  Key inverted_min_key = 0, max_key = 0;

  __device__ Key get_min_key() const { return ~inverted_min_key; }
  __device__ void add_key(Key key) {
    inverted_min_key = max(inverted_min_key, ~key), max_key = max(max_key, key);
  }
};

__device__ __forceinline__ KeyRange reduce_warp_max(const KeyRange& lane_range) {
  return {reduce_warp_max(lane_range.inverted_min_key), reduce_warp_max(lane_range.max_key)};
}

// Between two calls with the same template arguments, the block must pass a barrier.
template <class Value, class ReduceWarp>
__device__ __forceinline__ Value reduce_block(Value value, ReduceWarp reduce_warp) {
  __shared__ alignas(Value) char storage[kRowWarps * sizeof(Value)];
  Value* const warp_values = reinterpret_cast<Value*>(storage);
  value = reduce_warp(value);
  if (threadIdx.x % 32 == 0) warp_values[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_warp(threadIdx.x % 32 < kRowWarps ? warp_values[threadIdx.x % 32] : Value{});
}

template <class Value>
__device__ __forceinline__ Value reduce_block_max(Value value) {
  return reduce_block(value, [](Value lane_value) { return reduce_warp_max(lane_value); });
}

__device__ __forceinline__ uint64_t reduce_block_sum(uint64_t value) {
  return reduce_block(value, [](uint64_t lane_value) { return sum_lanes<32>(lane_value); });
}

}  // namespace serveops::cuda
