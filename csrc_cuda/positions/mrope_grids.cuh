// A table of prefix sums over the grids, which maps a placeholder count to a queue position.
#pragma once

#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_scan.cuh>

#include "csrc_common/ops/positions/mrope.h"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {

// Threads of an M-RoPE block, and tokens or grids in one of its tiles.
constexpr int kTileSize = 256;

// Faults are reported in the order in which the CPU kernel checks for them.
constexpr uint64_t kGridOrder = uint64_t{1} << 50, kTokenOrder = uint64_t{1} << 51;

struct GridSums {
  int64_t token_count, position_increment;

  __device__ static GridSums create(const Grid& grid) {
    return {grid.count_tokens(), grid.block_count * grid.position_increment};
  }

  __device__ GridSums operator+(const GridSums& other) const {
    return {token_count + other.token_count, position_increment + other.position_increment};
  }
};

// The image grids, then the video grids, then one entry that holds the totals.
struct GridEntry {
  GridSums prefix_sums;
  Grid grid;
};

SERVEOPS_INLINE int get_grid_table_size(const MRopeParams& params) {
  return params.grid_counts[0] + params.grid_counts[1] + 1;
}

// Validates the grids and fills `grid_table`, which may be read after the next barrier. The whole
// block must call this function.
__device__ __forceinline__ void build_grid_table(const MRopeParams& params, GridEntry* grid_table,
                                                 FirstFault& faults) {
  using WarpScan = cub::WarpScan<GridSums>;
  __shared__ typename WarpScan::TempStorage storage[kTileSize / 32];
  __shared__ GridSums warp_sums[kTileSize / 32];
  const int image_count = params.grid_counts[0], table_size = get_grid_table_size(params),
            warp = threadIdx.x / 32;
#pragma unroll 1
  for (int start = 0; start < table_size; start += kTileSize) {
    const int index = start + threadIdx.x, queue_index = index >= image_count;
    Grid grid;
    GridSums prefix_sums;
    if (start + warp * 32 < table_size) {
      Fault fault;
      if (index < table_size - 1)
        grid = params.read_grid(queue_index, index - queue_index * image_count, fault);
      faults.record_error(fault, kGridOrder + index);
      GridSums warp_total;
      WarpScan(storage[warp])
          .ExclusiveScan(
              GridSums::create(grid), prefix_sums, GridSums{},
              [](const GridSums& a, const GridSums& b) { return a + b; }, warp_total);
      if (threadIdx.x % 32 == 0) warp_sums[warp] = warp_total;
    }
    if (table_size > 32) __syncthreads();
    if (index < table_size) {
      if (start > 0)
        prefix_sums = prefix_sums + grid_table[start - 1].prefix_sums +
                      GridSums::create(grid_table[start - 1].grid);
#pragma unroll 1
      for (int previous_warp = 0; previous_warp < warp; ++previous_warp)
        prefix_sums = prefix_sums + warp_sums[previous_warp];
      grid_table[index] = {prefix_sums, grid};
    }
    if (table_size > kTileSize) __syncthreads();
  }
}

// The read position in a queue after a number of placeholders.
struct QueuePosition {
  int entry_index;
  int row;                        // `entry_index`, counted from the queue's start.
  uint32_t offset;                // The token offset in the current block.
  int64_t position_increment;     // The cursor's increment over the preceding blocks.
  int64_t remaining_token_count;  // Negative if the placeholders exceed the queue's tokens.
};

__device__ __forceinline__ QueuePosition find_queue_position(const MRopeParams& params,
                                                             const GridEntry* grid_table,
                                                             int queue_index,
                                                             uint32_t placeholder_count) {
  const int first_entry = queue_index ? params.grid_counts[0] : 0,
            end_entry = first_entry + params.grid_counts[queue_index];
  if (first_entry == end_entry) return {end_entry, 0, 0, 0, -int64_t{placeholder_count}};
  const int64_t token = grid_table[first_entry].prefix_sums.token_count + placeholder_count;
  int index = first_entry;
#pragma unroll 1
  for (int step = 0x80000000u >> __clz(end_entry - first_entry); step > 0; step >>= 1) {
    const int candidate_index = min(index + step, end_entry);
    if (grid_table[candidate_index].prefix_sums.token_count <= token) index = candidate_index;
  }
  const GridEntry& entry = grid_table[index];
  const uint32_t offset = index < end_entry ? token - entry.prefix_sums.token_count : 0;
  const uint32_t block_index =
      entry.grid.block_count > 1 ? offset / entry.grid.tokens_per_block : 0;
  return {index, index - first_entry, offset - block_index * entry.grid.tokens_per_block,
          entry.prefix_sums.position_increment -
              grid_table[first_entry].prefix_sums.position_increment +
              block_index * entry.grid.position_increment,
          grid_table[end_entry].prefix_sums.token_count - token};
}

}  // namespace serveops::cuda
