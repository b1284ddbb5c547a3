// Finds the exact threshold of a row's filters.
//
// A threshold takes two passes over the groups that may hold it. The first fills a histogram, and
// the second collects the keys of the one bin that holds the threshold. A small top-k needs only
// the second. A bin with too many keys to collect takes further passes.
#pragma once

#include "csrc_cuda/sampling/row_histogram.cuh"
#include "csrc_cuda/sampling/small_top_k.cuh"

namespace serveops::cuda {

// Whether the search may read much of the row, and so is faster with a cluster.
SERVEOPS_INLINE bool is_wide_search(const Filters& filters) {
  return filters.top_k ? filters.top_k > kMaxSmallTopK : !filters.is_unfiltered();
}

// Whether the search leaves every kept token in its KeyList.
SERVEOPS_INLINE bool collects_kept_keys(const Filters& filters) {
  return filters.top_k && filters.top_k <= KeyList::kCapacity * 3 / 4;
}

// Whether the search needs the group weights of the first pass.
SERVEOPS_INLINE bool needs_row_weight(const Filters& filters) {
  return !filters.is_top_k_before_top_p();
}

// Applies truncate_top_p, and a min_p that follows top-p. It is not inlined, because a jump over
// its code would cost every other row an instruction cache miss.
inline __device__ __noinline__ Cutoff apply_filter_modes(BoundaryToken boundary,
                                                         const Filters& filters, float max_logit,
                                                         float max_gap) {
  Cutoff cutoff = boundary.make_cutoff(filters);
  if (!filters.is_min_p_before_top_p())
    cutoff.raise_threshold(get_min_p_threshold(filters, max_logit, max_gap));
  return cutoff;
}

// Not inlined, since few rows need it.
inline __device__ __noinline__ WeightSum sum_row_weights(GroupedRow row, const float* group_weights,
                                                         const Filters& filters) {
  return row.sum_weights(group_weights, filters.get_scale());
}

// Every thread of the row's cluster must call each method, and gets the same results.
class ThresholdSearch {
 public:
  struct Scratch {
    KeyList key_list;
    Histogram histogram;
  };

  __device__ ThresholdSearch(const GroupedRow& row, Scratch& scratch)
      : row_(row), key_list_(scratch.key_list), histogram_(scratch.histogram) {}

  // Loads one logit per thread, to which a wide search fits its first bins. The load does not
  // depend on the first pass.
  __device__ __forceinline__ void load_sample(const Filters& filters) {
    const GroupedLogits& logits = row_.logits;
    if (!is_wide_search(filters) || logits.vocab_size == 0) return;
    sampled_logit_ =
        logits.load_masked_logit(row_.index, threadIdx.x * logits.vocab_size / kRowThreads);
  }

  // `max_gap` is as in get_min_p_threshold.
  __device__ __forceinline__ Cutoff find_cutoff(const Filters& filters, float max_gap,
                                                const float* group_weights) {
    const Key floor_key = get_top_p_floor(filters, row_.max_logit, max_gap);
    if (!filters.top_k && filters.top_p == 1) return {floor_key};
    const WeightSum top_p_total =
        needs_row_weight(filters) ? sum_row_weights(row_, group_weights, filters) : 0;
    const BoundaryToken boundary = find_boundary(filters, floor_key, top_p_total);
    if (filters.is_min_p_before_top_p() && !filters.truncate_top_p) return {boundary.key};
    return apply_filter_modes(boundary, filters, row_.max_logit, max_gap);
  }

  // After `find_cutoff`, if `collects_kept_keys`: calls `visit_key(key)` in one thread for each key
  // that is >= `threshold`.
  template <class Visit>
  __device__ __forceinline__ void for_each_kept_key(Key threshold, Visit visit_key) const {
    for (uint32_t i = threadIdx.x; i < key_count_; i += kRowThreads) {
      if (const Key key = key_list_.keys[i]; key >= threshold) visit_key(key);
    }
  }

  // Calls `visit_key(rank, key)` in one thread for each of the `top_k` highest keys. `top_k` must
  // not exceed SelectedKeys::kCapacity.
  template <class Visit>
  __device__ __forceinline__ void for_each_top_key(uint32_t top_k, Visit visit_key) {
    const Filters top_k_filters{1, 1, 0, top_k, true};
    const auto get_zero_weight = [](Key) { return 0u; };
    SearchRange range{make_sort_key(-INFINITY, row_.logits.vocab_size - 1),
                      make_sort_key(row_.max_logit, 0), top_k - 1};
    uint32_t selected_count = try_select_small_top_k(top_k_filters, range.min_key, get_zero_weight);
    if (selected_count == 0) {
      collect_range(range, top_k_filters);
      const Key threshold =
          key_list_.find_boundary(range, key_count_, top_k_filters, get_zero_weight, histogram_)
              .key;
      key_list_.select_range({threshold, kMaxKey}, key_count_, get_zero_weight);
      selected_count = key_list_.selected.selected_count;
    }
    const SelectedKeys::RankedKey ranked_key = key_list_.selected.rank_keys(selected_count);
    if (ranked_key.is_owner && ranked_key.rank < top_k) visit_key(ranked_key.rank, ranked_key.key);
  }

 private:
  // Applies top-k and then top-p to the keys >= `floor_key`. `top_p_total` is as in SearchRange.
  __device__ __forceinline__ BoundaryToken find_boundary(const Filters& filters, Key floor_key,
                                                         WeightSum top_p_total) {
    const float scale = filters.get_scale();
    const auto get_weight = [&](Key key) {
      return compute_fixed_weight(get_key_logit(key), row_.max_logit, scale);
    };
    if (const uint32_t selected_count = try_select_small_top_k(filters, floor_key, get_weight)) {
      return key_list_.selected.apply_filters(selected_count, filters, top_p_total);
    }
    SearchRange range{floor_key};
    range.top_p_total = top_p_total;
#pragma unroll 1
    for (range.is_by_weight = !filters.top_k;; range.is_by_weight = true) {
      range.max_key = make_sort_key(row_.max_logit, 0), range.is_done = false;
      range.position =
          range.is_by_weight ? get_top_p_position(filters, range.top_p_total) : filters.top_k - 1;
      if (!(range.is_by_weight && collects_kept_keys(filters))) collect_range(range, filters);
      const BoundaryToken boundary =
          key_list_.find_boundary(range, key_count_, filters, get_weight, histogram_);
      if (range.is_by_weight || filters.top_p == 1) return boundary;
      range.min_key = boundary.key;
    }
  }

  template <class GetWeight>
  __device__ __forceinline__ uint32_t try_select_small_top_k(const Filters& filters, Key floor_key,
                                                             GetWeight get_weight) {
    const uint32_t selected_count =
        select_small_top_k(row_, key_list_, filters.top_k, floor_key,
                           get_min_binned_logit(row_, floor_key, filters), get_weight);
    if (selected_count) key_count_ = key_list_.collected_count;
    return selected_count;
  }

  // Narrows `range` until its keys fit the list, and collects them.
  __device__ __forceinline__ void collect_range(SearchRange& range, const Filters& filters) {
    const bool collects_all_keys = collects_kept_keys(filters);
    const Key floor_key = range.min_key;
    const uint32_t bounding_group_count = range.is_by_weight ? 0 : count_bounding_groups(filters);
    bool is_bounded = bounding_group_count != 0;
    if (is_bounded) {
      range.min_key = find_key_below_maxima(row_, range, filters, bounding_group_count, histogram_);
    }
#pragma unroll 1
    for (int refinement_index = 0; refinement_index < kSampledRefinements + kMaxRefinements;
         ++refinement_index) {
      if (!is_bounded) {
        const KeyRange sample_extremes = get_sample_extremes(range, filters, refinement_index);
        if (!refine_range_by_row(row_, range, filters, refinement_index, sample_extremes,
                                 histogram_))
          continue;
      }
      if (range.is_done && !collects_all_keys) return;
      key_list_.collect_keys(row_, range.min_key, collects_all_keys ? kMaxKey : range.max_key);
      key_count_ = key_list_.gather_keys(row_.cluster);
      if (is_bounded && key_count_ < filters.top_k && range.min_key != floor_key) {
        range.min_key = floor_key,
        --refinement_index;  // `bounding_group_count` was an underestimate.
      } else if (key_count_ <= KeyList::kCapacity) {
        break;
      }
      is_bounded = false;
    }
    if (collects_all_keys)
      range.max_key = make_sort_key(row_.max_logit, 0), range.position = filters.top_k - 1;
  }

  // Returns how many of the highest group maxima bound the top k from below, or 0 if no number
  // does. With fewer groups than top_k, the result estimates how many groups 1.25 * top_k random
  // tokens would occupy.
  __device__ uint32_t count_bounding_groups(const Filters& filters) const {
    const uint32_t group_count = row_.logits.group_count;
    if (filters.top_k <= group_count) return filters.top_k;
    const float tokens_per_group = 1.25f * filters.top_k / group_count;
    return collects_kept_keys(filters) && tokens_per_group < 3.5f
               ? group_count * (1 - __expf(-tokens_per_group))
               : 0;
  }

  // Returns the extremes of a sample of the keys in `range`: at step 0 that of `load_sample`, and
  // later the keys of the list that overflowed.
  __device__ __forceinline__ KeyRange get_sample_extremes(const SearchRange& range,
                                                          const Filters& filters,
                                                          int refinement_index) const {
    if (range.is_tied()) return {~range.min_key, range.max_key};
    if (refinement_index == 0) {
      const bool is_binned = sampled_logit_ >= get_min_binned_logit(row_, range.min_key, filters);
      const uint32_t ordinal = encode_ordinal(is_binned ? sampled_logit_ : row_.max_logit);
      return {~make_sort_key(decode_ordinal(~reduce_block_max(~ordinal)), 0), range.max_key};
    }
    KeyRange key_extremes;
    for (uint32_t i = threadIdx.x; i < min(key_list_.collected_count, KeyList::kCapacity);
         i += kRowThreads) {
      if (range.contains_key(key_list_.keys[i])) key_extremes.add_key(key_list_.keys[i]);
    }
    return row_.cluster.reduce_max(reduce_block_max(key_extremes));
  }

  const GroupedRow& row_;
  KeyList& key_list_;
  Histogram& histogram_;
  float sampled_logit_ = -INFINITY;
  uint32_t key_count_ = 0;  // The length of `key_list_.keys`, including the other blocks' keys.
};

}  // namespace serveops::cuda
