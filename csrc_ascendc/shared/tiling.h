// Partitions work among the vector cores. Plain C++, for both the host and the kernels.
#pragma once

#include "csrc_ascendc/arguments/common.h"
#include "csrc_common/core/portable.h"

namespace serveops::ascend {

constexpr int64_t kCacheLineBytes = 64;

// One vector gather fills this many lanes of up to 32 bits.
constexpr int64_t kGatherLanes = 2048;

SERVEOPS_INLINE int64_t get_elements_per_gather(int64_t item_bytes) {
  return kGatherLanes / ceil_div(item_bytes, 4);
}

struct Range {
  int64_t begin, end;

  SERVEOPS_INLINE int64_t get_size() const { return end - begin; }
  SERVEOPS_INLINE bool contains_index(int64_t index) const { return begin <= index && index < end; }

  // Returns the intersection with [other_begin, other_end).
  SERVEOPS_INLINE Range intersect_range(int64_t other_begin, int64_t other_end) const {
    const int64_t intersection_begin = max_int64(other_begin, begin);
    return {intersection_begin, max_int64(intersection_begin, min_int64(other_end, end))};
  }
};

// Returns part `part_index` of [0, item_count), split into `part_count` ranges whose sizes differ
// by at most one.
SERVEOPS_INLINE Range compute_part_range(int64_t item_count, int64_t part_count,
                                         int64_t part_index) {
  const int64_t base_size = item_count / part_count,
                remainder = item_count - base_size * part_count;
  const int64_t begin = part_index * base_size + min_int64(part_index, remainder);
  return {begin, begin + base_size + (part_index < remainder ? 1 : 0)};
}

struct CorePartition {
  Range rows, columns;
};

SERVEOPS_INLINE int64_t get_core_count(const CoreGrid& grid) {
  return int64_t{grid.row_part_count} * grid.column_part_count;
}

SERVEOPS_INLINE CorePartition compute_core_partition(const CoreGrid& grid, int64_t core_index) {
  const Range granules =
      compute_part_range(ceil_div(grid.column_count, grid.granularity), grid.column_part_count,
                         core_index % grid.column_part_count);
  return {
      compute_part_range(grid.row_count, grid.row_part_count, core_index / grid.column_part_count),
      {granules.begin * grid.granularity,
       min_int64(granules.end * grid.granularity, grid.column_count)}};
}

// Starting a core takes time, so each core gets at least `min_cost_per_core` of `cost`.
SERVEOPS_INLINE int64_t choose_core_count(int64_t cost, int64_t min_cost_per_core,
                                          int64_t max_core_count) {
  return clamp(ceil_div(cost, min_cost_per_core), 1, max_core_count);
}

// Returns the grid whose largest partition is smallest. A tie selects the lowest column_part_count.
SERVEOPS_INLINE CoreGrid plan_grid(int64_t row_count, int64_t column_count, int64_t granularity,
                                   int64_t core_count) {
  const int64_t granule_count = max_int64(ceil_div(column_count, granularity), 1);
  CoreGrid best_grid{row_count, column_count, granularity, 1, 1};
  int64_t min_size = INT64_MAX;
  for (int64_t column_part_count = 1; column_part_count <= min_int64(core_count, granule_count);
       ++column_part_count) {
    const int64_t row_part_count = clamp(row_count, 1, core_count / column_part_count);
    const int64_t max_columns =
        min_int64(ceil_div(granule_count, column_part_count) * granularity, column_count);
    const int64_t max_size = ceil_div(row_count, row_part_count) * max_columns;
    if (max_size < min_size) {
      min_size = max_size;
      best_grid.row_part_count = static_cast<int32_t>(row_part_count);
      best_grid.column_part_count = static_cast<int32_t>(column_part_count);
    }
  }
  return best_grid;
}

}  // namespace serveops::ascend
