// The blocks that search one row together. Before compute capability 9.0 a cluster is one block.
#pragma once

#include "csrc_cuda/sampling/reduce.cuh"

namespace serveops::cuda {

constexpr int kMaxClusterSize = 8;  // The portable limit of CUDA.

// Returns the largest power of two, up to `max_block_count`, for which every block gets a
// multiprocessor.
inline int select_cluster_size(int64_t row_count, int64_t max_block_count) {
  if (!is_hopper_or_later()) return 1;
  const int64_t max_cluster_size =
      min_int64(get_device_attribute(cudaDevAttrMultiProcessorCount) / row_count, max_block_count);
  int cluster_size = 1;
  while (cluster_size < kMaxClusterSize && cluster_size * 2 <= max_cluster_size) cluster_size *= 2;
  return cluster_size;
}

struct Cluster {
  uint32_t rank = 0, block_count = 1;

  __device__ static Cluster get_current() {
#if __CUDA_ARCH__ >= 900
    return {__clusterRelativeBlockRank(), __clusterSizeInBlocks()};
#else
    return {};
#endif
  }

  // A barrier that makes each block's shared memory visible to the others. A block must pass such a
  // barrier between the last remote read of its shared memory and its exit.
  __device__ void synchronize_blocks() const {
    __syncthreads();
    if (block_count == 1) return;
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
    // The default barrier would order global memory too, which costs an L2 round trip.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    __cluster_barrier_arrive_relaxed(), __cluster_barrier_wait();
#elif __CUDA_ARCH__ >= 900
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#endif
  }

  // Returns the copy of the shared variable `variable` in the block of `other_rank`.
  template <class Value>
  __device__ const Value& map_shared(uint32_t other_rank, const Value& variable) const {
#if __CUDA_ARCH__ >= 900
    if (block_count > 1)
      return *static_cast<const Value*>(__cluster_map_shared_rank(&variable, other_rank));
#endif
    return variable;
  }

  // Returns the sum of `read_value` over every block's copy of the shared variable `variable`, in
  // rank order.
  template <class Value, class ReadValue>
  __device__ __forceinline__ auto sum_shared(const Value& variable, ReadValue read_value) const {
    using Sum = decltype(read_value(variable));
    if (block_count == 1) return read_value(variable);
    // The loads precede the additions, so that they overlap.
    Sum partial_sums[kMaxClusterSize], sum = 0;
#pragma unroll
    for (uint32_t other_rank = 0; other_rank < kMaxClusterSize; ++other_rank) {
      partial_sums[other_rank] =
          other_rank < block_count ? read_value(map_shared(other_rank, variable)) : 0;
    }
#pragma unroll
    for (const Sum partial_sum : partial_sums) sum += partial_sum;
    return sum;
  }

  // Reductions over the blocks. All threads of a block must pass the same `value`.

  template <class Value>
  __device__ __forceinline__ Value reduce_max(Value value) const {
    return reduce_blocks(value, [](Value lane_value) { return reduce_warp_max(lane_value); });
  }

  __device__ __forceinline__ uint64_t reduce_sum(uint64_t value) const {
    return reduce_blocks(value, [](uint64_t lane_value) { return sum_lanes<32>(lane_value); });
  }

 private:
  template <class Value, class ReduceWarp>
  __device__ __forceinline__ Value reduce_blocks(Value value, ReduceWarp reduce_warp) const {
    if (block_count == 1) return value;
    __shared__ alignas(Value) char storage[sizeof(Value)];
    Value& block_value = *reinterpret_cast<Value*>(storage);
    if (threadIdx.x == 0) block_value = value;
    synchronize_blocks();
    const uint32_t lane = threadIdx.x % 32;
    value = reduce_warp(lane < block_count ? map_shared(lane, block_value) : Value{});
    synchronize_blocks();
    return value;
  }
};

}  // namespace serveops::cuda
