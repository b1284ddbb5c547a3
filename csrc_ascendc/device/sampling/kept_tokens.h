// A threshold in the order "higher logit, then lower id", and the tokens of a tile that it keeps.
#pragma once

#include "csrc_ascendc/device/sampling/tile_reducer.h"

namespace serveops::ascend {

constexpr int32_t kAllTies = 0x7fffffff;

// Keeps the logits above `value`, and the first `tie_count` logits that equal `value`.
struct Threshold {
  float value;
  int32_t tie_count = kAllTies;
  PartialSums kept_sums{};  // Needs RowFilters::has_bucket_sums; its weight needs has_weights.
  // Under truncate_top_p, ln of the fraction of its weight that the last kept tie retains.
  float log_fraction = 0;

  // A tile is compacted in one part, or in two if only some ties are kept: part 0 has the logits
  // above `value`, and part 1 the ties.
  __aicore__ inline int32_t get_part_count() const {
    return tie_count == kAllTies || tie_count == 0 ? 1 : 2;
  }
};

class KeptTokens {
 public:
  static constexpr int64_t kBufferTiles = 3;

  const FloatTensor logits;
  const Int32Tensor lanes;         // The ascending lane of each of `logits` in its tile.
  const Int32Tensor lane_indices;  // 0, 1, 2, ...

  // The tensors are the first kBufferTiles tiles of `buffer`.
  __aicore__ inline KeptTokens(const FloatTensor& buffer, int64_t tile_lane_count)
      : logits(buffer),
        lanes(view_tensor_as<int32_t>(buffer[tile_lane_count])),
        lane_indices(view_tensor_as<int32_t>(buffer[2 * tile_lane_count])) {
    VectorOps(tile_lane_count).fill_lane_indices(lane_indices);
    sync_pipes<HardEvent::S_V>();
  }

  // Returns the part's token count. For part 1, the caller subtracts it from `threshold.tie_count`.
  __aicore__ inline int32_t compact_part(const CompareMask& compare_mask, const FloatTensor& values,
                                         int32_t lane_count, const Threshold& threshold,
                                         int32_t part_index) const {
    const CMPMODE mode = part_index == 1                   ? CMPMODE::EQ
                         : threshold.tie_count == kAllTies ? CMPMODE::GE
                                                           : CMPMODE::GT;
    const int32_t kept_count =
        compare_mask.compact_matching_lanes(logits, values, mode, threshold.value, lane_count);
    if (kept_count > 0) compare_mask.compact_lanes(lanes, lane_indices, lane_count);
    return part_index == 1 && kept_count > threshold.tie_count ? threshold.tie_count : kept_count;
  }
};

}  // namespace serveops::ascend
