// Adds up the counts and weights of a row's tile summaries, with one lane for each bucket.
#pragma once

#include "csrc_ascendc/device/sampling/summaries.h"

namespace serveops::ascend {

class BucketSums {
 public:
  __aicore__ inline BucketSums()
      : tile_counts_(allocate_tensor(kChunkTiles * kMaxBuckets)),
        counts_(allocate_tensor(kMaxBuckets)),
        tile_weights_(allocate_tensor<float>(kChunkTiles * kMaxBuckets)),
        weights_(allocate_tensor<float>(kMaxBuckets)) {}

  // Rescales each tile's weights from the tile's maximum to `max_logit`, and sums them.
  __aicore__ inline void sum_tiles(const SamplingArgs& args, const RowSummary& summary,
                                   const TileReducer& reducer, float max_logit,
                                   float temperature) const {
    const WorkspaceLayout& layout = summary.layout;
    const VectorOps ops(layout.bucket_count);
    const int64_t tile_stride = round_up_to_multiple(layout.bucket_count, kBlockWords);
    sync_pipes<HardEvent::S_V>();
    ops.fill_lanes(counts_, 0);
    ops.fill_lanes(weights_, 0.0f);
    for (int64_t first_tile = 0; first_tile < layout.tile_count; first_tile += kChunkTiles) {
      const int32_t tile_count =
          static_cast<int32_t>(min_int64(kChunkTiles, layout.tile_count - first_tile));
      const int64_t offset =
          layout.get_summary_offset(summary.row, first_tile) + kSummaryHeaderWords;
      const CopyShape shape{4 * layout.bucket_count, tile_count,
                            4 * (layout.get_summary_words() - layout.bucket_count)};
      sync_pipes<HardEvent::V_MTE2>();
      copy_to_local(tile_counts_, slice_global_array(args.workspace, offset), shape);
      copy_to_local(tile_weights_, slice_global_array(args.workspace, offset + layout.bucket_count),
                    shape);

      uint32_t unscaled_tile_mask = 0;  // Exp(0) may not be exactly 1.
      sync_pipes<HardEvent::V_S>();
      for (int32_t tile = 0; tile < tile_count; ++tile) {
        const float tile_maximum = summary.read_tile_maximum(first_tile + tile);
        reducer.scratch_buffer.SetValue(tile, tile_maximum);
        if (tile_maximum == max_logit) unscaled_tile_mask |= 1u << tile;
      }
      sync_pipes<HardEvent::S_V>();
      reducer.compute_weights(reducer.scratch_buffer, tile_count, max_logit, temperature);
      sync_pipes<HardEvent::V_S>();
      sync_pipes<HardEvent::MTE2_V>();
      for (int32_t tile = 0; tile < tile_count; ++tile) {
        const float scale = unscaled_tile_mask >> tile & 1 ? 1.0f : reducer.weights.GetValue(tile);
        const FloatTensor weights = tile_weights_[tile * tile_stride];
        ops.multiply_lanes(weights, weights, scale);
        ops.add_lanes(weights_, weights_, weights);
        ops.add_lanes(counts_, counts_, tile_counts_[tile * tile_stride]);
      }
      sync_pipes<HardEvent::S_V>();
    }
    sync_pipes<HardEvent::V_S>();
  }

  // Returns the sums over the row's logits from the pivot of `bucket_index` up.
  __aicore__ inline PartialSums read_bucket(int32_t bucket_index) const {
    return {counts_.GetValue(bucket_index), weights_.GetValue(bucket_index)};
  }

 private:
  static constexpr int64_t kChunkTiles = 32;

  const Int32Tensor tile_counts_, counts_;
  const FloatTensor tile_weights_, weights_;
};

}  // namespace serveops::ascend
