// Reads one row's workspace, which earlier launches of the call wrote, and iterates over its tiles.
#pragma once

#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/sampling/row_filters.h"
#include "csrc_ascendc/device/sampling/tile_reducer.h"

namespace serveops::ascend {

__aicore__ inline WorkspaceLayout get_workspace_layout(const SamplingArgs& args) {
  return {ceil_div(args.logits.table.column_count, kLogitTileSize), args.bucket_count,
          args.max_candidates};
}

class RowSummary {
 public:
  const WorkspaceLayout layout;
  const int64_t row;

  __aicore__ inline RowSummary(const SamplingArgs& args, const RowFilters& filters,
                               int64_t row_index)
      : layout(get_workspace_layout(args)),
        row(row_index),
        words_(view_global_tensor<int32_t>(args.workspace)),
        has_pivots_(filters.has_pivots()) {}

  __aicore__ inline int32_t read_word(int64_t offset) const { return words_.GetValue(offset); }

  __aicore__ inline float read_float_word(int64_t offset) const {
    return make_float(read_word(offset));
  }

  // Returns the pivot of `bucket_index`. The pivots descend, and the last is the lowest finite
  // float.
  __aicore__ inline float read_pivot(int64_t bucket_index) const {
    if (!has_pivots_ || bucket_index == layout.bucket_count - 1) return kLowestFloat;
    return read_float_word(layout.get_row_offset(row) + bucket_index);
  }

  __aicore__ inline int32_t read_tile_word(int64_t tile, SummaryWord word) const {
    return read_word(layout.get_summary_offset(row, tile) + word);
  }

  __aicore__ inline float read_tile_maximum(int64_t tile) const {
    return make_float(read_tile_word(tile, kMaxLogitWord));
  }

  // Returns the row's Maximum. The row has a distribution only if the maximum logit is finite.
  __aicore__ inline Maximum find_row_maximum() const {
    float max_logit = -kInfinity;
    int64_t max_tile = -1;
    for (int64_t tile = 0; tile < layout.tile_count; ++tile) {
      const float logit = read_tile_maximum(tile);
      if (logit > max_logit) max_logit = logit, max_tile = tile;
    }
    return {max_logit, max_tile < 0 ? -1 : read_tile_word(max_tile, kArgmaxWord)};
  }

 private:
  const GlobalTensor<int32_t> words_;
  const bool has_pivots_;
};

// Loads, in ascending order, each tile of `tile_range` that has a logit >= `min_logit`. The caller
// must iterate to the end, since the next tile is always being prefetched.
class TileIterator {
 public:
  // The first token and the size of the tile in `LogitTiles::values`.
  int64_t first_id = 0;
  int32_t token_count = 0;

  __aicore__ inline TileIterator(LogitTiles& tiles, const RowSummary& summary,
                                 const Range& tile_range, float min_logit)
      : tiles_(tiles),
        summary_(summary),
        end_tile_(tile_range.end),
        min_logit_(min_logit),
        next_tile_(find_next_tile(tile_range.begin)) {}

  __aicore__ inline bool is_next_tile(int64_t tile) const { return tile == next_tile_; }

  // Returns false after the last tile.
  __aicore__ inline bool load_next_tile() {
    if (next_tile_ == end_tile_) return false;
    first_id = next_tile_ * kLogitTileSize;
    token_count = tiles_.load_tile(summary_.row, next_tile_);
    next_tile_ = find_next_tile(next_tile_ + 1);
    if (next_tile_ < end_tile_) tiles_.prefetch_tile(summary_.row, next_tile_);
    return true;
  }

 private:
  __aicore__ inline int64_t find_next_tile(int64_t tile) const {
    while (tile < end_tile_ && summary_.read_tile_maximum(tile) < min_logit_) ++tile;
    return tile;
  }

  LogitTiles& tiles_;
  const RowSummary& summary_;
  const int64_t end_tile_;
  const float min_logit_;
  int64_t next_tile_;
};

// Divides the tiles of all rows among the cores, and calls `kernel.process_tiles(row, tile_range)`
// for each row of which the current core has a range.
template <class Kernel>
__aicore__ inline void process_core_tiles(const SamplingArgs& args, Kernel& kernel) {
  const int64_t tile_count = get_workspace_layout(args).tile_count;
  const Range core_tiles = get_core_range(args.map.batch_size * tile_count);
  for (int64_t row = core_tiles.begin / tile_count; row * tile_count < core_tiles.end; ++row) {
    kernel.process_tiles(row,
                         Range{0, tile_count}.intersect_range(core_tiles.begin - row * tile_count,
                                                              core_tiles.end - row * tile_count));
  }
}

}  // namespace serveops::ascend
