// Finds the threshold of a row's filters without a sort.
//
// The bucket sums identify the bucket that holds a threshold. One pass over the row copies that
// bucket to the Unified Buffer, where bisection finds the threshold. A bucket that does not fit is
// halved by further passes.
#pragma once

#include "csrc_ascendc/device/sampling/bucket_sums.h"
#include "csrc_ascendc/device/sampling/kept_tokens.h"
#include "csrc_ascendc/device/sampling/min_p.h"

namespace serveops::ascend {

class ThresholdSearch {
 public:
  // kBufferTiles tiles, which the caller may use once `find_thresholds` has returned.
  const FloatTensor buffer;
  Threshold filter_threshold;
  Threshold list_threshold;  // Keeps the `list_size` highest tokens, for top_logprobs.

  __aicore__ inline ThresholdSearch(const SamplingArgs& args, LogitTiles& tiles,
                                    const TileReducer& reducer)
      : buffer(allocate_zeroed_floats(kBufferTiles * tiles.lane_count)),
        args_(args),
        tiles_(tiles),
        reducer_(reducer) {}

  // Prepares the search of the row of `summary`, so call it first. `max_logit` must be finite.
  __aicore__ inline void load_row(const RowSummary& summary, const RowFilters& filters,
                                  float max_logit) {
    max_logit_ = max_logit;
    temperature_ = filters.temperature;
    has_weights_ = filters.has_weights();
    buffered_ordinals_ = {0, 0};
    if (!filters.has_bucket_sums()) return;
    bucket_sums_.sum_tiles(args_, summary, reducer_, max_logit, temperature_);
    const int64_t end_ordinal = convert_to_ordinal(max_logit) + 1;
    bounds_[0] = {end_ordinal, {}};
    for (int32_t bucket_index = 0; bucket_index < args_.bucket_count; ++bucket_index) {
      bounds_[bucket_index + 1] = {
          min_int64(convert_to_ordinal(summary.read_pivot(bucket_index)), end_ordinal),
          bucket_sums_.read_bucket(bucket_index)};
    }
  }

  __aicore__ inline const PartialSums& get_row_sums() const {
    return bounds_[args_.bucket_count].partial_sums;
  }

  __aicore__ inline void find_thresholds(const RowSummary& summary, const RowFilters& filters) {
    const float min_p_logit = compute_min_p_threshold(max_logit_, temperature_, filters.min_p);
    filter_threshold = {min_p_logit};
    if (!filters.has_bucket_sums()) return;
    const PartialSums row_sums = get_row_sums();
    const int32_t list_size =
        filters.op == Op::top_logprobs ? static_cast<int32_t>(args_.list_size) : 0;
    filter_threshold = {kLowestFloat, kAllTies, row_sums};
    list_threshold = {-kInfinity, list_size - row_sums.token_count, row_sums};
    float total_weight = row_sums.weight;  // The weight of which top_p is a fraction.

    // AscendC inlines every call, so a loop keeps the kernel to one copy of the search. kList is
    // last, so that the filters' sums round the same in sample, top_logprobs and sampling_mask.
    for (int32_t stage = kTopK; stage <= kList; ++stage) {
      if ((stage == kMinP && filters.is_top_k_before_top_p()) ||
          (stage == kTopP && filters.is_min_p_before_top_p())) {
        total_weight = filter_threshold.kept_sums.weight;
      }
      const Target target{stage, stage == kList ? list_size : static_cast<int32_t>(filters.top_k),
                          filters.top_p * total_weight, convert_to_ordinal(min_p_logit),
                          stage == kTopP && filters.truncate_top_p};
      if (stage == kMinP && !has_weights_ && min_p_logit > filter_threshold.value) {
        filter_threshold = {min_p_logit};
      }
      if (!is_search_needed(target, filters)) continue;
      const Threshold threshold = find_threshold(summary, target);
      if (stage == kList) {
        list_threshold = threshold;
      } else if (threshold.kept_sums.token_count <= filter_threshold.kept_sums.token_count) {
        filter_threshold = threshold;
      }
    }
  }

 private:
  enum Stage : int32_t { kTopK, kMinP, kTopP, kList };

  // The sums over the logits whose ordinals are at least `ordinal`.
  struct Bound {
    int64_t ordinal;
    PartialSums partial_sums;
  };

  // `stage` selects which of `token_count`, `weight` and `ordinal` the threshold must reach.
  struct Target {
    int32_t stage, token_count;
    float weight;
    int64_t ordinal;
    bool is_truncated;

    __aicore__ inline float get_min_weight() const { return weight * (1 - kTopPMargin); }

    __aicore__ inline bool is_reached_by(const Bound& bound) const {
      if (stage == kMinP) return bound.ordinal <= ordinal;
      if (stage == kTopP)
        return bound.partial_sums.token_count > 0 && bound.partial_sums.weight >= get_min_weight();
      return bound.partial_sums.token_count >= token_count;
    }
  };

  __aicore__ inline bool is_search_needed(const Target& target, const RowFilters& filters) const {
    if (target.stage == kList)
      return target.token_count > 0 && target.token_count <= get_row_sums().token_count;
    if (target.stage == kMinP) return target.ordinal > convert_to_ordinal(filter_threshold.value);
    if (target.stage == kTopP) {
      return filters.top_p < 1 && target.get_min_weight() <= filter_threshold.kept_sums.weight;
    }
    // top_k has no effect if min_p keeps fewer tokens, unless top_p needs top_k's weight.
    int64_t bound_index = filters.order == FilterOrder::kMinPLast ? args_.bucket_count : 1;
    while (bounds_[bound_index].ordinal > target.ordinal) ++bound_index;
    return target.token_count > 0 &&
           target.token_count < bounds_[bound_index].partial_sums.token_count;
  }

  __aicore__ inline Threshold find_threshold(const RowSummary& summary, const Target& target) {
    int64_t bucket_index = 1;
    while (bucket_index < args_.bucket_count && !target.is_reached_by(bounds_[bucket_index]))
      ++bucket_index;
    Bound low_bound = bounds_[bucket_index], high_bound = bounds_[bucket_index - 1];
    for (;;) {
      const bool has_one_token =
          low_bound.partial_sums.token_count - high_bound.partial_sums.token_count <= 1;
      // Truncation needs the last token's exact logit, and not only a value just below it.
      const bool has_converged =
          target.stage == kMinP ? low_bound.ordinal == target.ordinal
          : target.stage == kTopP
              ? has_one_token && !target.is_truncated
              : has_one_token || low_bound.partial_sums.token_count == target.token_count;
      if (has_converged)
        return {convert_from_ordinal(low_bound.ordinal), kAllTies, low_bound.partial_sums};
      if (high_bound.ordinal - low_bound.ordinal == 1)
        return split_ties(target, low_bound, high_bound);
      const int64_t ordinal =
          target.stage == kMinP ? target.ordinal : (low_bound.ordinal + high_bound.ordinal) >> 1;
      const Bound middle_bound{ordinal,
                               compute_sums_from_ordinal(summary, ordinal, low_bound, high_bound)};
      (target.is_reached_by(middle_bound) ? low_bound : high_bound) = middle_bound;
    }
  }

  // `target` is reached among the logits whose ordinal is `low_bound.ordinal`.
  __aicore__ inline Threshold split_ties(const Target& target, const Bound& low_bound,
                                         const Bound& high_bound) const {
    const float tie_logit = convert_from_ordinal(low_bound.ordinal);
    const float tie_weight = reducer_.compute_scalar_exp((tie_logit - max_logit_) / temperature_);
    int32_t tie_count = target.token_count - high_bound.partial_sums.token_count;
    if (target.stage == kTopP) {
      const float required_ties = min_float(
          (target.get_min_weight() - high_bound.partial_sums.weight) / tie_weight, 0x1p30f);
      tie_count = static_cast<int32_t>(max_float(required_ties, 0));
      tie_count += static_cast<float>(tie_count) < required_ties;
      tie_count = static_cast<int32_t>(clamp(
          tie_count, 1, low_bound.partial_sums.token_count - high_bound.partial_sums.token_count));
    }
    Threshold threshold{tie_logit, tie_count,
                        high_bound.partial_sums +
                            PartialSums{tie_count, static_cast<float>(tie_count) * tie_weight}};
    // A single kept token has probability 1, whatever its weight.
    if (target.is_truncated && tie_count > 0 && threshold.kept_sums.token_count > 1 &&
        threshold.kept_sums.weight > target.weight) {
      const float fraction = (target.weight - high_bound.partial_sums.weight) / tie_weight -
                             static_cast<float>(tie_count - 1);
      threshold.log_fraction =
          reducer_.compute_scalar_ln(min_float(max_float(fraction, kTopPMargin), 1));
      threshold.kept_sums.weight = target.weight;
    }
    return threshold;
  }

  // Returns the sums over the logits from `ordinal` up, which lies strictly between `low_bound` and
  // `high_bound`.
  __aicore__ inline PartialSums compute_sums_from_ordinal(const RowSummary& summary,
                                                          int64_t ordinal, const Bound& low_bound,
                                                          const Bound& high_bound) {
    const float boundary_logit = convert_from_ordinal(ordinal);
    if (buffered_ordinals_.contains_index(ordinal)) {
      PartialSums partial_sums = sums_above_buffer_;
      for (int64_t first_lane = 0; first_lane < buffered_lane_count_;
           first_lane += tiles_.lane_count) {
        partial_sums =
            partial_sums + sum_tile(buffer[first_lane],
                                    min_int64(tiles_.lane_count, buffered_lane_count_ - first_lane),
                                    boundary_logit);
      }
      return partial_sums;
    }

    // The logits at `low_bound.ordinal` are not buffered, so any number of ties fits.
    const float min_logit = convert_from_ordinal(low_bound.ordinal + 1);
    const int64_t capacity = kBufferTiles * tiles_.lane_count;
    const FloatTensor &values = tiles_.values, &scratch = reducer_.scratch_buffer;
    const CompareMask& compare_mask = reducer_.compare_mask;
    PartialSums partial_sums = sums_above_buffer_ = high_bound.partial_sums;
    buffered_lane_count_ = 0;
    TileIterator tile(tiles_, summary, {0, summary.layout.tile_count}, min_logit);
    while (tile.load_next_tile()) {
      int32_t bucket_token_count = compare_mask.compact_matching_lanes(scratch, values, CMPMODE::GE,
                                                                       min_logit, tile.token_count);
      bucket_token_count = compare_mask.compact_matching_lanes(
          values, scratch, CMPMODE::LT, convert_from_ordinal(high_bound.ordinal),
          bucket_token_count);
      if (bucket_token_count == 0) continue;
      partial_sums = partial_sums + sum_tile(values, bucket_token_count, boundary_logit);
      const int64_t first_free_lane = buffered_lane_count_;
      buffered_lane_count_ += round_up_to_multiple(bucket_token_count, kBlockWords);
      if (buffered_lane_count_ <= capacity)
        copy_padded_logits(buffer[first_free_lane], values, bucket_token_count);
    }
    buffered_ordinals_ = {low_bound.ordinal + 1, buffered_lane_count_ <= capacity
                                                     ? high_bound.ordinal
                                                     : low_bound.ordinal};
    return partial_sums;
  }

  __aicore__ inline PartialSums sum_tile(const FloatTensor& logits, int64_t padded_count,
                                         float min_logit) const {
    const int32_t lane_count = static_cast<int32_t>(padded_count);
    if (has_weights_) reducer_.compute_weights(logits, lane_count, max_logit_, temperature_);
    return reducer_.compute_partial_sums(logits, lane_count, min_logit, has_weights_);
  }

  const SamplingArgs& args_;
  LogitTiles& tiles_;
  const TileReducer& reducer_;
  const BucketSums bucket_sums_;

  float max_logit_, temperature_;
  bool has_weights_;
  Bound bounds_[kMaxBuckets + 1];  // Descending, from above `max_logit_`.
  Range buffered_ordinals_;        // `buffer` holds all of the row's logits in this range.
  int64_t buffered_lane_count_;
  PartialSums sums_above_buffer_;
};

}  // namespace serveops::ascend
