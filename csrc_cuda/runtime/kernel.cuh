// Grid sizes and kernel launches, shared by all CUDA kernels.
#pragma once

#include <cuda_runtime.h>

#include "csrc_common/core/kernels.h"

namespace serveops::cuda {

constexpr int kThreads = 256;

// A large GPU runs this many threads at once. Up to this count, less work per thread is faster.
constexpr int64_t kResidentThreads = 1 << 18;

// A kernel with more work uses a grid-stride loop. The limit bounds the stores to the fault record,
// which cross the bus.
constexpr int64_t kMaxBlocks = 1 << 16;

inline unsigned get_block_count(int64_t item_count, int64_t items_per_block) {
  return static_cast<unsigned>(clamp(ceil_div(item_count, items_per_block), 1, kMaxBlocks));
}

// From compute capability 9.0 on, a kEarly kernel may start while the previous kernel still runs
// (programmatic dependent launch).
// Each of its blocks must call `wait_for_previous_kernel` before it reads that kernel's results.
enum class Start { kInOrder, kEarly };

inline int get_device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// Whether the current device supports Start::kEarly and thread block clusters.
inline bool is_hopper_or_later() {
  return get_device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
}

struct LaunchShape {
  dim3 grid;
  unsigned cluster_size = 1;
  size_t shared_bytes = 0;  // Dynamic shared memory.

  LaunchShape(dim3 grid) : grid(grid) {}
  LaunchShape(int64_t block_count, int cluster_size = 1, size_t shared_bytes = 0)
      : grid(block_count), cluster_size(cluster_size), shared_bytes(shared_bytes) {}
};

// LaunchScope::finish_launch raises any launch error.
template <Start kStart = Start::kInOrder, class... Parameters, class... Arguments>
void enqueue_kernel(void (*kernel)(Parameters...), const LaunchShape& launch_shape,
                    int thread_count, const LaunchContext& context, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{launch_shape.grid,
                            dim3(thread_count),
                            launch_shape.shared_bytes,
                            static_cast<cudaStream_t>(context.stream),
                            attributes,
                            0};
  if (kStart == Start::kEarly && is_hopper_or_later()) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch_shape.cluster_size > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {launch_shape.cluster_size, 1, 1};
  }
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Call this only if the next kernel is a serveops kernel, which calls `wait_for_previous_kernel`.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Calls `body(first_item)` for each tile of this block. The thread's items are `first_item + u *
// kThreads`, for u < kUnrollCount.
template <int kUnrollCount, class Body>
__device__ __forceinline__ void for_each_tile(int64_t item_count, Body body) {
  constexpr int64_t kTileSize = kThreads * kUnrollCount;
#pragma unroll 1
  for (int64_t tile_start = blockIdx.x * kTileSize; tile_start < item_count;
       tile_start += gridDim.x * kTileSize) {
    body(tile_start + threadIdx.x);
  }
}

// Splits `item_count` items into at most `max_chunk_count` chunks of whole tiles, for two-pass
// scans.
struct ChunkLayout {
  int64_t size;
  int count;

  static ChunkLayout create(int64_t item_count, int64_t tile_size, int64_t max_chunk_count) {
    const int64_t chunk_size =
        tile_size * max_int64(ceil_div(item_count, tile_size * max_chunk_count), 1);
    return {chunk_size, static_cast<int>(max_int64(ceil_div(item_count, chunk_size), 1))};
  }
};

// Calls `body` with a value of the unsigned type that is `unit_bytes` wide.
template <class Body>
void dispatch_unit_type(int64_t unit_bytes, Body body) {
  switch (unit_bytes) {
    case 1:
      return body(uint8_t{});
    case 2:
      return body(uint16_t{});
    case 4:
      return body(uint32_t{});
    case 8:
      return body(uint64_t{});
    default:
      return body(uint4{});
  }
}

}  // namespace serveops::cuda
