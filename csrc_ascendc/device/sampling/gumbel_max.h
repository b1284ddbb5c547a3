// Finds the Gumbel-max candidates among the tokens that a threshold keeps.
//
// The noise takes about 80 vector instructions. So tokens whose logit is too low to be selected are
// pruned first, and the rest of several tiles are scored as one batch.
#pragma once

#include "csrc_ascendc/device/sampling/candidate_list.h"
#include "csrc_ascendc/device/sampling/gumbel_noise.h"
#include "csrc_ascendc/device/sampling/kept_tokens.h"

namespace serveops::ascend {

class GumbelMaxSampler {
 public:
  CandidateList candidates;

  // Overwrites kBufferTiles tiles of `buffer`, and the tensors of `reducer`.
  __aicore__ inline GumbelMaxSampler(const SamplingArgs& args, const RowSummary& summary,
                                     const RowFilters& filters, const Maximum& maximum,
                                     LogitTiles& tiles, const TileReducer& reducer,
                                     const FloatTensor& buffer)
      : candidates(filters),
        args_(args),
        summary_(summary),
        tiles_(tiles),
        reducer_(reducer),
        kept_tokens_(buffer, tiles.lane_count),
        noise_(read_noise_key(args, filters.request_index, summary.row), reducer,
               view_tensor_as<int32_t>(kept_tokens_.logits), kept_tokens_.lanes),
        batch_logits_(buffer[KeptTokens::kBufferTiles * tiles.lane_count]),
        batch_ids_(view_tensor_as<int32_t>(batch_logits_[tiles.lane_count])),
        max_logit_(maximum.value),
        temperature_(filters.temperature),
        min_score_(noise_.compute_noise_lower_bound(maximum.index)) {}

  // Returns the lowest logit with which a token of at most `max_noise` can outscore the row's
  // argmax, which every filter keeps.
  __aicore__ inline float compute_min_logit(float max_noise) const {
    return max_float(max_logit_ + temperature_ * min_float(min_score_ - max_noise, 0),
                     kLowestFloat);
  }

  // Starts the batch with the row's outliers whose logits are in [min_logit, end_logit).
  __aicore__ inline void append_outliers(float min_logit, float end_logit) {
    static_assert(kOutlierHashes == kLogitTileSize);
    const int64_t vocab_size = args_.logits.table.column_count;
    const int32_t outlier_count =
        noise_.find_outliers(batch_ids_, kept_tokens_.lane_indices, vocab_size);
    sync_pipes<HardEvent::V_S>();
    for (int32_t i = 0; i < outlier_count; ++i) {
      const int32_t id = batch_ids_.GetValue(i);
      if (!is_in_range(id, vocab_size)) continue;
      const float logit = read_masked_logit(args_, summary_.row, id);
      if (logit < min_logit || logit >= end_logit) continue;
      batch_ids_.SetValue(batch_size_, id);
      batch_logits_.SetValue(batch_size_++, logit);
    }
    while (batch_size_ % kBlockWords != 0) batch_logits_.SetValue(batch_size_++, -kInfinity);
    sync_pipes<HardEvent::S_V>();
  }

  // Scores the tokens of the tiles in `tile_range` that `threshold` keeps.
  __aicore__ inline void score_tiles(const Range& tile_range, Threshold threshold) {
    TileIterator tile(tiles_, summary_, tile_range, threshold.value);
    bool has_tile = true;
    // AscendC inlines every call, so each step has one call site.
    for (int32_t part_index = 2; has_tile || batch_size_ > 0;) {
      if (has_tile && part_index >= threshold.get_part_count()) {
        has_tile = tile.load_next_tile();
        part_index = 0;
      } else if (has_tile && append_part(tile, threshold, part_index)) {
        ++part_index;
      } else {
        score_batch(threshold.log_fraction);
      }
    }
  }

 private:
  static_assert(KeptTokens::kBufferTiles + 2 == kBufferTiles);

  __aicore__ inline static NoiseHash read_noise_key(const SamplingArgs& args, int64_t request_index,
                                                    int64_t row) {
    const uint64_t seed = derive_row_seed(read_int(args.seeds, request_index),
                                          args.seed_per_request ? 0 : request_index);
    return NoiseHash::create(seed, read_int(args.steps, row));
  }

  // Returns false if the batch must be scored first.
  __aicore__ inline bool append_part(const TileIterator& tile, Threshold& threshold,
                                     int32_t part_index) {
    if (2 * batch_size_ > tiles_.lane_count) return false;
    const int32_t kept_count = kept_tokens_.compact_part(reducer_.compare_mask, tiles_.values,
                                                         tile.token_count, threshold, part_index);
    if (kept_count == 0) return true;
    if (batch_size_ + kept_count > tiles_.lane_count) return false;
    copy_padded_logits(batch_logits_[batch_size_], kept_tokens_.logits, kept_count);
    VectorOps(kept_count)
        .add_lanes(batch_ids_[batch_size_], kept_tokens_.lanes,
                   static_cast<int32_t>(tile.first_id));
    if (part_index == 1 && (threshold.tie_count -= kept_count) == 0)
      last_tie_lane_ = batch_size_ + kept_count - 1;
    batch_size_ += static_cast<int32_t>(round_up_to_multiple(kept_count, kBlockWords));
    return true;
  }

  __aicore__ inline void score_batch(float log_fraction) {
    const int32_t token_count = batch_size_;
    const VectorOps ops(token_count);
    const FloatTensor negated_noise = noise_.compute_negated_noise(batch_ids_, token_count);
    const FloatTensor& scores = reducer_.scratch_buffer;
    // The maximum is subtracted first, so that the noise still decides between large logits.
    ops.add_lanes(scores, batch_logits_, -max_logit_);
    ops.multiply_lanes(scores, scores, 1 / temperature_);
    ops.subtract_lanes(scores, scores, negated_noise);
    if (last_tie_lane_ >= 0) {
      write_lane(scores, last_tie_lane_, read_lane(scores, last_tie_lane_) + log_fraction);
    }
    batch_size_ = 0;
    last_tie_lane_ = -1;

    for (int32_t candidate_count = 1;; ++candidate_count) {
      const Maximum best_score = reducer_.find_maximum(scores, token_count);
      if (best_score.value < max_float(min_score_, candidates.omitted_score)) return;
      const float logit = read_lane(batch_logits_, best_score.index);
      candidates.insert_token({read_lane(batch_ids_, best_score.index), logit, best_score.value});
      if (candidate_count == candidates.capacity)
        return candidates.record_omitted_score(best_score.value);
      // This candidate dominates the remaining tokens that have a lower logit.
      write_lane(scores, best_score.index, -kInfinity);
      reducer_.compare_mask.compare_lanes(batch_logits_, CMPMODE::GE, logit, token_count);
      reducer_.compare_mask.select_lanes(scores, scores, -kInfinity, token_count);
    }
  }

  const SamplingArgs& args_;
  const RowSummary& summary_;
  LogitTiles& tiles_;
  const TileReducer& reducer_;
  const KeptTokens kept_tokens_;
  const GumbelNoise noise_;
  const FloatTensor batch_logits_;  // Each tile's tokens are padded to a block with -inf.
  const Int32Tensor batch_ids_;
  const float max_logit_, temperature_;
  const float min_score_;  // A lower bound on the score of the row's argmax.
  int32_t batch_size_ = 0, last_tie_lane_ = -1;
};

}  // namespace serveops::ascend
