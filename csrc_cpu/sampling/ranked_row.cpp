#include "csrc_cpu/sampling/ranked_row.h"

#include <functional>

#include "csrc_cpu/sampling/group_loops.h"
#include "csrc_cpu/sampling/load_floats.h"

namespace serveops::cpu {
namespace {

// Keeps the `k` highest keys, with the lowest key last.
void keep_highest_keys(std::vector<Key>& keys, int64_t k) {
  const auto end = keys.begin() + min_int64(k, keys.size());
  std::nth_element(keys.begin(), end - 1, keys.end(), std::greater());
  keys.erase(end, keys.end());
}

// Returns `group_count` groups of masked float32 logits, padded with -inf. The result points into
// the tensor if no conversion is needed, and otherwise to `buffer`.
const float* load_groups(const MaskedLogits& logits, int64_t row, int64_t first_id, int group_count,
                         float* buffer) {
  const int padded_count = group_count * kGroupSize,
            token_count = min_int64(padded_count, logits.vocab_size - first_id);
  if (logits.dtype == DType::kFloat32 && logits.token_stride == 1 && token_count == padded_count &&
      !logits.mask) {
    return reinterpret_cast<const float*>(logits.data) + logits.get_offset(row, first_id);
  }
  load_floats(logits, row, first_id, token_count, buffer);
  std::fill(buffer + token_count, buffer + padded_count, -INFINITY);
  for (int i = 0; logits.mask && i < token_count; i += 32) {
    apply_mask_word(logits.mask.load_word(row, (first_id + i) / 32), buffer + i);
  }
  return buffer;
}

}  // namespace

int64_t find_argmax(const MaskedLogits& logits, int64_t row) {
  // A block of several groups amortises the reduction across vector lanes.
  constexpr int kBlockGroups = 8, kBlockSize = kBlockGroups * kGroupSize;
  float buffer[kBlockSize], max_logit = -INFINITY;
  const auto count_groups = [&](int64_t first_id) {
    return min_int64(kBlockGroups, ceil_div(logits.vocab_size - first_id, kGroupSize));
  };
  int64_t max_block_start = -1;
  for (int64_t first_id = 0; first_id < logits.vocab_size; first_id += kBlockSize) {
    const int group_count = count_groups(first_id);
    const float block_max =
        find_max_logit(load_groups(logits, row, first_id, group_count, buffer), group_count);
    if (!(block_max < INFINITY)) return -1;
    if (block_max > max_logit) max_logit = block_max, max_block_start = first_id;
  }
  if (max_block_start < 0) return -1;
  const int group_count = count_groups(max_block_start);
  const float* block = load_groups(logits, row, max_block_start, group_count, buffer);
  return max_block_start + (std::find(block, block + group_count * kGroupSize, max_logit) - block);
}

RankedRow::RankedRow(const MaskedLogits& logits)
    : logits_(logits), group_maxima_(ceil_div(logits.vocab_size, kGroupSize)) {}

template <class Visit>
void RankedRow::for_each_group(const Key& threshold, Visit visit_group) const {
  for (uint32_t group_index = 0; group_index < group_maxima_.size(); ++group_index) {
    if (get_group_key_upper_bound(group_maxima_[group_index], group_index) < threshold) continue;
    float buffer[kGroupSize];
    visit_group(group_index * kGroupSize,
                load_groups(logits_, row_, group_index * kGroupSize, 1, buffer));
  }
}

bool RankedRow::load_row(int64_t row) {
  row_ = row;
  max_logit_ = -INFINITY;
  for (uint32_t group_index = 0; group_index < group_maxima_.size(); ++group_index) {
    float buffer[kGroupSize];
    group_maxima_[group_index] =
        find_max_logit(load_groups(logits_, row, group_index * kGroupSize, 1, buffer), 1);
    if (!(group_maxima_[group_index] < INFINITY)) return false;
    max_logit_ = std::max(max_logit_, group_maxima_[group_index]);
  }
  return max_logit_ > -INFINITY;
}

std::vector<Key>& RankedRow::select_top_keys(int64_t k, Key threshold) {
  keys_.reserve(64);  // One small allocation in place of several as it grows.
  if (k <= std::ssize(group_maxima_)) {
    keys_.resize(group_maxima_.size());
    for (uint32_t group_index = 0; group_index < group_maxima_.size(); ++group_index) {
      keys_[group_index] = get_group_key_lower_bound(group_maxima_[group_index], group_index);
    }
    keep_highest_keys(keys_, k);
    threshold = std::max(threshold, keys_.back());
  }
  keys_.clear();
  for_each_group(threshold, [&](uint32_t first_id, const float* logits) {
    const Threshold decoded_threshold(threshold);
    for (uint32_t i = 0, id = first_id; i < kGroupSize; ++i, ++id) {
      if (decoded_threshold.get_keep_mask(logits[i], id))
        keys_.push_back(make_sort_key(logits[i], id));
    }
    if (std::ssize(keys_) < 2 * k) return;
    keep_highest_keys(keys_, k);
    threshold = keys_.back();
  });
  keep_highest_keys(keys_, k);
  return keys_;
}

int64_t RankedRow::count_tokens(Key threshold) const {
  int64_t token_count = 0;
  for_each_group(threshold, [&](uint32_t first_id, const float* logits) {
    token_count += count_kept_tokens(logits, first_id, Threshold(threshold));
  });
  return token_count;
}

WeightSum RankedRow::sum_weights(Key threshold, float scale) const {
  WeightSum weight_sum = 0;
  for_each_group(threshold, [&](uint32_t first_id, const float* logits) {
    const float weight =
        sum_float_weights(logits, first_id, Threshold(threshold), max_logit_, scale);
    weight_sum += quantize_weight<WeightSum>(weight);
  });
  return weight_sum;
}

void RankedRow::write_bitmask(Key threshold, uint32_t* words) const {
  for_each_group(threshold, [&](uint32_t first_id, const float* logits) {
    for (uint32_t i = 0; i < min_int64(kGroupSize, logits_.vocab_size - first_id); i += 32) {
      words[(first_id + i) / 32] = pack_kept_tokens(logits + i, first_id + i, Threshold(threshold));
    }
  });
}

// The search for the cutoff

uint32_t RankedRow::compute_weight(float logit, float scale) const {
  return quantize_weight<uint32_t>(compute_exp2((logit - max_logit_) * scale));
}

// Returns the sum of compute_weight over the keys >= `threshold`.
WeightSum RankedRow::sum_top_p_weights(Key threshold, float scale) const {
  WeightSum weight_sum = 0;
  for_each_group(threshold, [&](uint32_t first_id, const float* logits) {
    weight_sum += sum_quantized_weights(logits, first_id, Threshold(threshold), max_logit_, scale);
  });
  return weight_sum;
}

WeightSum RankedRow::sum_key_weights(size_t begin, size_t end, float scale) const {
  WeightSum weight_sum = 0;
  for (size_t i = begin; i < end; ++i) weight_sum += compute_weight(get_key_logit(keys_[i]), scale);
  return weight_sum;
}

// Returns `min_key` if top_k is disabled.
Key RankedRow::find_top_k_threshold(const Filters& filters, Key min_key) {
  return filters.top_k ? select_top_keys(filters.top_k, min_key).back() : min_key;
}

// Bisects `keys_`, which hold top-p's last token. `weight_above` is the weight of the tokens above
// all of `keys_`.
Cutoff RankedRow::search_keys(const Filters& filters, WeightSum total_weight,
                              WeightSum weight_above) {
  const float scale = filters.get_scale();
  const WeightSum top_p_position = get_top_p_position(filters, total_weight);
  const auto keys_begin = keys_.begin();
  size_t begin = 0, end = keys_.size();
  while (end - begin > 1) {
    const size_t middle = begin + (end - begin) / 2;
    std::nth_element(keys_begin + begin, keys_begin + middle, keys_begin + end, std::greater());
    const WeightSum upper_half_weight = sum_key_weights(begin, middle, scale);
    if (top_p_position < weight_above + upper_half_weight) {
      end = middle;
    } else {
      begin = middle, weight_above += upper_half_weight;
    }
  }
  const Key key = keys_[begin];
  return make_top_p_cutoff(filters, total_weight, key, compute_weight(get_key_logit(key), scale),
                           weight_above);
}

// A histogram of the weights of the keys >= `min_key` finds the bin of top-p's last token, so that
// only the keys of that bin are searched.
Cutoff RankedRow::search_histogram(const Filters& filters, Key min_key) {
  const float scale = filters.get_scale();
  WeightSum histogram[kBinCount] = {};
  for_each_group(min_key, [&](uint32_t first_id, const float* logits) {
    int32_t bins[kGroupSize];
    uint32_t weights[kGroupSize];
    compute_bins_and_weights(logits, first_id, Threshold(min_key), max_logit_, scale, bins,
                             weights);
    for (int i = 0; i < kGroupSize; ++i) histogram[bins[i]] += weights[i];
  });
  const WeightSum total_weight = std::accumulate(histogram, histogram + kBinCount, WeightSum{0});
  const WeightSum top_p_position = get_top_p_position(filters, total_weight);
  WeightSum weight_above = 0;
  int32_t bin = 0;
  while (weight_above + histogram[bin] <= top_p_position) weight_above += histogram[bin++];

  keys_.clear();
  for_each_group(min_key, [&](uint32_t first_id, const float* logits) {
    uint8_t flags[kGroupSize];
    flag_bin_tokens(logits, bin, max_logit_, scale, flags);
    for_each_flag(flags,
                  [&](uint32_t i) { keys_.push_back(make_sort_key(logits[i], first_id + i)); });
  });
  return search_keys(filters, total_weight, weight_above);
}

Cutoff RankedRow::find_cutoff(const Filters& filters, float max_gap) {
  const Key min_p_threshold = get_min_p_threshold(filters, max_logit_, max_gap);
  if (filters.top_p == 1) return {find_top_k_threshold(filters, min_p_threshold)};
  const Key min_key = get_top_p_floor(filters, max_logit_, max_gap);
  Cutoff cutoff{find_top_k_threshold(filters, min_key)};
  if (!filters.top_k) {
    cutoff = search_histogram(filters, min_key);
  } else {
    const WeightSum top_k_weight = sum_key_weights(0, keys_.size(), filters.get_scale());
    const WeightSum total_weight = filters.is_top_k_before_top_p()
                                       ? top_k_weight
                                       : sum_top_p_weights(min_key, filters.get_scale());
    if (get_top_p_position(filters, total_weight) < top_k_weight)
      cutoff = search_keys(filters, total_weight, 0);
  }
  cutoff.raise_threshold(min_p_threshold);
  return cutoff;
}

// Sampling

// Returns the key of the kept token with the highest score.
Key RankedRow::find_gumbel_max(const Cutoff& cutoff, GumbelNoise noise, float temperature) const {
  ScoredToken argmax;
  for_each_group(cutoff.threshold, [&](uint32_t first_id, const float* logits) {
    uint8_t flags[kGroupSize];
    flag_candidates(logits, first_id, Threshold(cutoff.threshold), noise, temperature,
                    argmax.get_rounded_score(), flags);
    for_each_flag(flags, [&](uint32_t i) {
      const float log_fraction = cutoff.get_log_fraction(make_sort_key(logits[i], first_id + i));
      argmax.keep_higher_score(
          noise.score_token(logits[i], first_id + i, temperature, log_fraction));
    });
  });
  return make_sort_key(logits_.load_logit(row_, argmax.id), argmax.id);
}

// A lower bound on top-p's total weight. It starts as the weight of the group maxima, and reads
// whole groups only until a comparison is decided.
class RankedRow::LazyTotal {
 public:
  LazyTotal(const RankedRow& row, const Filters& filters)
      : row_(row),
        filters_(filters),
        min_threshold_(get_top_p_floor(filters, row.max_logit_, kMaxLogitGap)) {
    for (const float group_max : row.group_maxima_) weight_sum_ += get_group_max_weight(group_max);
  }

  // Whether get_top_p_position of the exact total is at least `weight`.
  bool is_position_at_least(WeightSum weight) {
    for (; get_top_p_position(filters_, weight_sum_) < weight; ++next_group_) {
      if (next_group_ == row_.group_maxima_.size()) return false;
      const float group_max = row_.group_maxima_[next_group_];
      if (group_max < min_threshold_.logit) continue;
      float buffer[kGroupSize];
      const uint32_t first_id = next_group_ * kGroupSize;
      const float* logits = load_groups(row_.logits_, row_.row_, first_id, 1, buffer);
      weight_sum_ += sum_quantized_weights(logits, first_id, min_threshold_, row_.max_logit_,
                                           filters_.get_scale());
      weight_sum_ -= get_group_max_weight(group_max);
    }
    return true;
  }

  // Returns the exact total, once is_position_at_least has returned false.
  WeightSum get_weight_sum() const { return weight_sum_; }

 private:
  uint32_t get_group_max_weight(float group_max) const {
    return group_max < min_threshold_.logit ? 0
                                            : row_.compute_weight(group_max, filters_.get_scale());
  }

  const RankedRow& row_;
  const Filters& filters_;
  const Threshold min_threshold_;  // Keeps every token whose logit equals its `logit`.
  WeightSum weight_sum_ = 0;
  uint32_t next_group_ = 0;
};

// Takes the Gumbel-max token without top-p, and accepts it if top-p keeps it, which has a
// probability of at least top_p. After a rejection, the search repeats among the higher keys. The
// integer weights are those of find_cutoff, so both give the same token.
std::optional<uint32_t> RankedRow::sample_by_rejection(const Filters& filters, GumbelNoise noise) {
  // The number of rejections is at most Poisson with mean -ln(top_p). kMaxCandidates bounds the
  // time.
  constexpr int kMaxCandidates = 4;
  const float scale = filters.get_scale();
  LazyTotal total_weight(*this, filters);
  Key threshold =
      find_top_k_threshold(filters, get_min_p_threshold(filters, max_logit_, kMaxLogitGap));
  for (int attempt_index = 0; attempt_index < kMaxCandidates; ++attempt_index) {
    const Key key = find_gumbel_max({threshold}, noise, filters.temperature);
    const WeightSum weight_above = sum_top_p_weights(key + 1, scale);
    if (!total_weight.is_position_at_least(weight_above)) {
      threshold = key + 1;
      continue;
    }
    const uint32_t weight = compute_weight(get_key_logit(key), scale);
    const bool may_be_truncated = filters.truncate_top_p && weight_above > 0;
    if (!may_be_truncated || total_weight.is_position_at_least(weight_above + weight)) {
      return get_key_id(key);
    }
    const Cutoff cutoff =
        make_top_p_cutoff(filters, total_weight.get_weight_sum(), key, weight, weight_above);
    return get_key_id(find_gumbel_max(cutoff, noise, filters.temperature));
  }
  return {};
}

uint32_t RankedRow::sample_token(const Filters& filters, GumbelNoise noise) {
  // Below this top_p, the rejected candidates of Zipf logits cost more than the exact cutoff.
  constexpr float kMinCandidateTopP = 0.65f;
  const bool is_cutoff_search_fast =
      filters.top_p == 1 || (filters.top_k && filters.is_top_k_before_top_p());
  if (!is_cutoff_search_fast && filters.top_p >= kMinCandidateTopP) {
    if (const std::optional<uint32_t> token = sample_by_rejection(filters, noise)) return *token;
  }
  const Cutoff cutoff = find_cutoff(filters, kMaxLogitGap);
  return get_key_id(find_gumbel_max(cutoff, noise, filters.temperature));
}

}  // namespace serveops::cpu
