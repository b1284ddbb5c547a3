// The arithmetic from a row's Filters to the tokens that they keep, shared so that backends agree.
//
//   1. `min_key` is get_top_p_floor, raised to top-k's threshold if is_top_k_before_top_p.
//   2. `total_weight` is the sum of the weights of the keys >= `min_key`.
//   3. Top-p keeps a token if the weights of the higher keys sum to at most get_top_p_position.
//      make_top_p_cutoff takes the last such token.
//   4. Cutoff::raise_threshold applies the thresholds of min-p and top-k.
#pragma once

#include "csrc_common/ops/sampling/ranking.h"
#include "csrc_common/ops/sampling/row_filters.h"

namespace serveops {

// Returns the threshold that keeps the finite logits at most `max_gap` temperatures below
// `max_logit`.
SERVEOPS_INLINE Key get_gap_threshold(const Filters& filters, float max_logit, float max_gap) {
  return make_sort_key(fmaxf(max_logit - filters.temperature * max_gap, -FLT_MAX), kLastId);
}

// Returns the threshold of min_p, limited to `max_gap` temperatures below `max_logit`. A logit of
// -inf is always below it.
SERVEOPS_INLINE Key get_min_p_threshold(const Filters& filters, float max_logit, float max_gap) {
  if (filters.min_p == 0) return get_gap_threshold(filters, max_logit, max_gap);
  // In double, so that all backends agree on a token whose probability is at the boundary.
  const double boundary =
      max_logit + filters.temperature * fmax(log(double{filters.min_p}), double{-max_gap});
  const float rounded_boundary = boundary;
  return make_sort_key(
      rounded_boundary < boundary ? get_next_float(rounded_boundary) : rounded_boundary, kLastId);
}

// Returns the lowest key that counts towards top_p's total weight, before top_k is applied.
SERVEOPS_INLINE Key get_top_p_floor(const Filters& filters, float max_logit, float max_gap) {
  return filters.is_min_p_before_top_p() ? get_min_p_threshold(filters, max_logit, max_gap)
                                         : get_gap_threshold(filters, max_logit, max_gap);
}

// Top-p's last token is the one whose interval of the descending cumulative weights holds this
// position. The position is below any positive `total_weight`, and does not decrease as
// `total_weight` grows.
SERVEOPS_INLINE WeightSum get_top_p_position(const Filters& filters, WeightSum total_weight) {
  return static_cast<WeightSum>(filters.top_p * (1 - double{kTopPMargin}) * total_weight);
}

// The tokens that the filters keep: the keys >= `threshold`. Under truncate_top_p, the token whose
// key equals `threshold` may have only a part of its weight.
struct Cutoff {
  Key threshold;
  uint32_t removed_weight = 0;  // The truncated part of the last token's weight.
  float log_fraction = 0;       // ln of the fraction of its weight that the last token retains.

  // Intersects the kept tokens with those of another filter.
  SERVEOPS_INLINE void raise_threshold(Key other_threshold) {
    if (other_threshold > threshold) *this = {other_threshold};
  }

  // Returns the term, <= 0, to add to a kept token's log-probability and to its Gumbel noise.
  SERVEOPS_INLINE float get_log_fraction(Key key) const {
    return key == threshold ? log_fraction : 0;
  }
};

// `key` and `weight` are those of top-p's last token, and `weight_above` is the sum of the weights
// of the higher keys.
SERVEOPS_INLINE Cutoff make_top_p_cutoff(const Filters& filters, WeightSum total_weight, Key key,
                                         uint32_t weight, WeightSum weight_above) {
  // A single kept token has probability 1, whatever its weight.
  if (!filters.truncate_top_p || weight_above == 0) return {key};
  // `weight_limit` exceeds get_top_p_position, so the token retains a positive weight.
  const WeightSum weight_limit = static_cast<WeightSum>(double{filters.top_p} * total_weight) + 1;
  if (weight_limit >= weight_above + weight) return {key};
  const uint32_t retained_weight = weight_limit - weight_above;
  return {key, weight - retained_weight,
          logf(static_cast<float>(retained_weight) / static_cast<float>(weight))};
}

}  // namespace serveops
