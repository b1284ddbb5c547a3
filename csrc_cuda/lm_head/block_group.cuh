// The ThreadGroup of csrc_common/ops/lm_head/quantized_head.h for a block of kRowThreads.
#pragma once

#include "csrc_cuda/sampling/reduce.cuh"

namespace serveops::cuda {

struct BlockGroup {
  static constexpr int kCount = kRowThreads;

  __device__ static int get_index() { return threadIdx.x; }

  __device__ static double reduce_sum(double value) {
    __syncthreads();  // reduce_block requires a barrier between calls.
    return reduce_block(value, [](double lane_value) { return sum_lanes<32>(lane_value); });
  }

  // `value` must not be negative, so that its bit pattern has the same order.
  __device__ static double reduce_max(double value) {
    __syncthreads();
    return __longlong_as_double(reduce_block_max<Key>(__double_as_longlong(value)));
  }
};

}  // namespace serveops::cuda
