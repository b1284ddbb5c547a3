// Narrows the search for a threshold with a histogram of a row's tokens, or of its groups' maxima.
#pragma once

#include "csrc_cuda/sampling/key_list.cuh"

namespace serveops::cuda {

// The first histograms of a row fit their bins to a sample of its tokens, which may not be
// representative. Later histograms use KeyBins over the whole range, which bounds the number of
// refinements.
constexpr int kSampledRefinements = 3;

// Returns the logit below which tokens are masked or have negligible weight, and so need no bins in
// a first histogram.
__device__ __forceinline__ float get_min_binned_logit(const GroupedRow& row, Key floor_key,
                                                      const Filters& filters) {
  return fmaxf(get_key_logit(floor_key), row.max_logit - kMaxLogitGap * filters.temperature);
}

// Returns a key in `range` that is <= the maxima of `target_group_count` groups, and of at most
// about 25% more.
__device__ __forceinline__ Key find_key_below_maxima(const GroupedRow& row, SearchRange range,
                                                     const Filters& filters,
                                                     uint32_t target_group_count,
                                                     Histogram& histogram) {
  range.position = target_group_count - 1;
  const float min_logit =
      fmaxf(row.min_group_max, get_min_binned_logit(row, range.min_key, filters));
  Bins bins{min_logit < row.max_logit,
            {min_logit, row.max_logit},
            KeyBins::create_for_ties(row.max_logit, row.logits.group_count)};
#pragma unroll 1
  for (int refinement_index = 0; refinement_index <= kMaxRefinements; ++refinement_index) {
    histogram.clear_bins();
    row.for_each_maximum([&](float group_max, uint32_t group_index) {
      const Key key = get_group_key_lower_bound(group_max, group_index);
      if (range.contains_key(key))
        histogram.increment_bin(bins.get_bin(group_max, get_key_id(key)));
    });
    if (histogram.refine_range(range, bins, filters, Cluster{}) <= target_group_count / 4 + 4)
      break;
    bins.is_by_logit = false, bins.by_key = {range.min_key, range.max_key};
  }
  return range.min_key;
}

// Refines `range` by one pass over the row. `refinement_index` counts the earlier passes.
// `sample_extremes` has the extremes of some keys in `range`. Returns whether the remaining keys
// should be collected rather than refined.
__device__ __forceinline__ bool refine_range_by_row(const GroupedRow& row, SearchRange& range,
                                                    const Filters& filters, int refinement_index,
                                                    const KeyRange& sample_extremes,
                                                    Histogram& histogram) {
  // More than kMaxCollectedTies ties, which are common in 16-bit logits, are first counted by
  // group.
  constexpr uint32_t kMaxCollectedTies = 512;
  const float scale = filters.get_scale();
  const auto get_weight = [&](float logit) {
    return compute_fixed_weight(logit, row.max_logit, scale);
  };
  const auto get_increment = [&](float logit) -> uint64_t {
    return range.is_by_weight ? get_weight(logit) : 1;
  };
  const float sample_min = get_key_logit(sample_extremes.get_min_key()),
              sample_max = get_key_logit(sample_extremes.max_key);
  const bool uses_sample = refinement_index < kSampledRefinements && sample_extremes.max_key != 0;
  const bool is_sample_tied = uses_sample && sample_min == sample_max;
  const Bins bins{uses_sample && sample_min < sample_max && sample_min > -INFINITY,
                  {sample_min, get_key_logit(range.max_key)},
                  is_sample_tied ? KeyBins::create_for_ties(sample_min, row.logits.group_count)
                                 : KeyBins(range.min_key, range.max_key)};
  histogram.clear_bins();
  row.for_each_group(
      range.min_key, range.max_key, [&](const LogitFragment& fragment, bool is_active) {
        uint32_t token_mask = is_active ? fragment.match_keys_from(range.min_key) : 0;
        if (refinement_index > 0) token_mask &= ~fragment.match_keys_from(range.max_key + 1);
        if (bins.is_by_logit) {
          return range.is_by_weight
                     ? histogram.add_weights(fragment, token_mask, bins.by_logit, get_weight)
                     : histogram.count_tokens(fragment, token_mask, bins.by_logit);
        }
        if (const uint32_t tie_mask = !is_sample_tied ? 0
                                      : range.is_tied()
                                          ? token_mask
                                          : token_mask & fragment.match_equal_logits(sample_min)) {
          histogram.add_to_bin(bins.by_key.get_bin(sample_min, fragment.get_id(0)),
                               __popc(tie_mask) * get_increment(sample_min));
          token_mask -= tie_mask;
        }
        for (; token_mask; token_mask &= token_mask - 1) {
          const uint32_t id = fragment.get_id(__ffs(token_mask) - 1);
          const float logit = row.logits.load_masked_logit(row.index, id);
          histogram.add_to_bin(bins.by_key.get_bin(logit, id), get_increment(logit));
        }
      });
  const uint64_t bin_sum = histogram.refine_range(range, bins, filters, row.cluster);
  if (range.is_done) return true;
  range.shrink_to_logits(row.logits);
  return is_sample_tied || !range.is_tied() || refinement_index >= kSampledRefinements - 1 ||
         bin_sum <= kMaxCollectedTies * get_increment(get_key_logit(range.min_key));
}

}  // namespace serveops::cuda
