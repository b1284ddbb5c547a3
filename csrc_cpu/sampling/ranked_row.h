// One row of logits, indexed by the maxima of its groups (csrc_common/ops/sampling/ranking.h).
#pragma once

#include <vector>

#include "csrc_common/ops/sampling/filters.h"
#include "csrc_common/ops/sampling/gumbel_max.h"

namespace serveops::cpu {

// Returns the first id of the largest logit of `row`, or -1 if the row has an allowed NaN or +inf,
// or no finite logit.
int64_t find_argmax(const MaskedLogits& logits, int64_t row);

// A RankedRow reuses its buffers from row to row.
class RankedRow {
 public:
  explicit RankedRow(const MaskedLogits& logits);

  // Computes the group maxima of `row`. Returns false if find_argmax would return -1.
  bool load_row(int64_t row);

  float get_max_logit() const { return max_logit_; }

  // Returns the `k` highest keys >= `threshold`, or all such keys if there are fewer than `k`. The
  // lowest key is last.
  std::vector<Key>& select_top_keys(int64_t k, Key threshold);

  // Returns the tokens that `filters` keep, among those at most `max_gap` temperatures below the
  // maximum.
  Cutoff find_cutoff(const Filters& filters, float max_gap);

  // Returns the kept token with the highest Gumbel score.
  uint32_t sample_token(const Filters& filters, GumbelNoise noise);

  // The next three functions read the tokens whose key is >= `threshold`.
  int64_t count_tokens(Key threshold) const;
  WeightSum sum_weights(Key threshold, float scale) const;
  // `words` must be zeroed, and have a bit for each token.
  void write_bitmask(Key threshold, uint32_t* words) const;

 private:
  class LazyTotal;

  // Calls `visit_group(first_id, logits)` for each group that may have a key >= `threshold`.
  // `visit_group` may raise `threshold`.
  template <class Visit>
  void for_each_group(const Key& threshold, Visit visit_group) const;

  uint32_t compute_weight(float logit, float scale) const;
  WeightSum sum_top_p_weights(Key threshold, float scale) const;
  WeightSum sum_key_weights(size_t begin, size_t end, float scale) const;
  Key find_top_k_threshold(const Filters& filters, Key min_key);
  Cutoff search_keys(const Filters& filters, WeightSum total_weight, WeightSum weight_above);
  Cutoff search_histogram(const Filters& filters, Key min_key);
  Key find_gumbel_max(const Cutoff& cutoff, GumbelNoise noise, float temperature) const;
  std::optional<uint32_t> sample_by_rejection(const Filters& filters, GumbelNoise noise);

  const MaskedLogits logits_;
  int64_t row_ = 0;
  float max_logit_ = 0;
  std::vector<float> group_maxima_;
  std::vector<Key> keys_;
};

}  // namespace serveops::cpu
