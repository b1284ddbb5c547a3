// Selects a top-k of at most kMaxSmallTopK with one block, one pass over a subset of the groups and
// no histogram.
#pragma once

#include "csrc_cuda/sampling/key_list.cuh"

namespace serveops::cuda {

// For top_k <= kMaxSmallTopK, one block is faster than a cluster.
constexpr uint32_t kMaxSmallTopK = 64;

// Raises `lower_bound` by bisection until `count_keys_at_least(lower_bound)` is in [min_count,
// max_count]. Returns false if kIterationCount iterations do not suffice.
template <class CountKeysAtLeast>
__device__ __forceinline__ bool bisect_logit(float& lower_bound, float upper_bound,
                                             uint32_t min_count, uint32_t max_count,
                                             CountKeysAtLeast count_keys_at_least) {
  constexpr int kIterationCount = 10;
#pragma unroll 1
  for (int iteration = 0; iteration < kIterationCount; ++iteration) {
    const float midpoint = 0.5f * lower_bound + 0.5f * upper_bound;
    const uint32_t match_count = count_keys_at_least(midpoint);
    match_count < min_count ? upper_bound = midpoint : lower_bound = midpoint;
    if (match_count >= min_count && match_count <= max_count) return true;
  }
  return false;
}

// Copies a superset of the top-k keys >= `floor_key` to `key_list.keys` and to `key_list.selected`.
// Returns the number of keys in `key_list.selected`, or 0 if the search fails, for example because
// of ties. The bisection starts at `min_logit`. The whole block must call this function.
template <class GetWeight>
__device__ __forceinline__ uint32_t select_small_top_k(const GroupedRow& row, KeyList& key_list,
                                                       uint32_t top_k, Key floor_key,
                                                       float min_logit, GetWeight get_weight) {
  if (top_k == 0 || top_k > kMaxSmallTopK) return 0;
  const auto count_maxima = [&](float logit) -> uint32_t {
    return __syncthreads_count(row.thread_max_logit >= logit);
  };
  float lower_bound = fmaxf(row.min_group_max, min_logit);
  const bool is_floor_tight =
      lower_bound == get_key_logit(floor_key) && count_maxima(lower_bound) <= top_k;
  if (!is_floor_tight &&
      !bisect_logit(lower_bound, row.max_logit, top_k, top_k + top_k / 8 + 4, count_maxima)) {
    return 0;
  }
  key_list.collect_keys(row, max(floor_key, make_sort_key(lower_bound, kLastId)), kMaxKey);
  const uint32_t key_count = key_list.collected_count;
  if (key_count <= SelectedKeys::kCapacity) {
    key_list.select_all_keys(key_count, get_weight);
    return key_count;
  }
  // A model's likely tokens are concentrated in few groups, so the maxima can give a loose bound.
  const auto count_keys = [&](float logit) {
    return key_list.count_keys_at_least(logit, key_count);
  };
  if (key_count > KeyList::kCapacity) return 0;
  if (!bisect_logit(lower_bound, row.max_logit, top_k, top_k + 32, count_keys)) return 0;
  key_list.select_range({make_sort_key(lower_bound, kLastId), kMaxKey}, key_count, get_weight);
  return key_list.selected.selected_count;
}

}  // namespace serveops::cuda
