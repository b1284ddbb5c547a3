// The columns of a logit row that one core penalises at a time.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_ascendc/shared/logit_layout.h"

namespace serveops::ascend {

// A row is split into runs of 2^run_bits columns, and run r belongs to tile r % tile_count. A tile
// is either one run, or many short runs interleaved with those of the other tiles.
struct PenaltyTile {
  const int64_t index, tile_count, run_bits;
  int64_t full_run_count, size;  // The row's last run may be partial.

  __aicore__ inline PenaltyTile(int64_t tile_index, int64_t column_count, bool is_interleaved)
      : index(tile_index),
        tile_count(count_penalty_tiles(column_count)),
        run_bits(is_interleaved ? kInterleavedRunBits : kPenaltyTileBits) {
    const int64_t row_run_count = column_count >> run_bits;
    full_run_count = ceil_div(row_run_count - index, tile_count);
    size = full_run_count << run_bits;
    if (row_run_count % tile_count == index) size += column_count - (row_run_count << run_bits);
  }

  __aicore__ inline int64_t get_column(int64_t lane) const {
    const int64_t run_index = lane >> run_bits;
    return ((run_index * tile_count + index - run_index) << run_bits) + lane;
  }

  // Returns -1 if `column` is negative or belongs to another tile.
  __aicore__ inline int64_t find_lane(int64_t column) const {
    const int64_t run_index = column >> run_bits;
    if (column < 0 || run_index % tile_count != index) return -1;
    return column - ((run_index - run_index / tile_count) << run_bits);
  }

  // Copies the tile between `local_tile` and a contiguous `row` of elements of `item_bytes`.
  template <bool kToGlobal>
  __aicore__ inline void copy_runs(const ByteTensor& local_tile, const GlobalBytes& row,
                                   int64_t item_bytes) const {
    const int64_t run_bytes = item_bytes << run_bits, full_lane_count = full_run_count << run_bits;
    const CopyShape shapes[] = {
        {run_bytes, full_run_count, full_run_count > 1 ? (tile_count - 1) * run_bytes : 0},
        {(size - full_lane_count) * item_bytes}};
    for (int32_t part_index = 0; part_index < 2; ++part_index) {
      if (shapes[part_index].block_bytes * shapes[part_index].block_count == 0) continue;
      const int64_t lane = part_index * full_lane_count;
      if constexpr (kToGlobal) {
        copy_to_global(row[get_column(lane) * item_bytes], local_tile[lane * item_bytes],
                       shapes[part_index]);
      } else {
        copy_to_local(local_tile[lane * item_bytes], row[get_column(lane) * item_bytes],
                      shapes[part_index]);
      }
    }
  }
};

}  // namespace serveops::ascend
