// The last step of the search for a threshold: ranks a small set of keys by comparing all pairs.
#pragma once

#include "csrc_cuda/sampling/histogram.cuh"

namespace serveops::cuda {

// The last token that a filter keeps, with the arguments of make_top_p_cutoff.
struct BoundaryToken {
  Key key;
  WeightSum weight_above;  // 0 unless top-p selected the token.
  WeightSum top_p_total;
  uint32_t weight;

  __device__ Cutoff make_cutoff(const Filters& filters) const {
    return make_top_p_cutoff(filters, top_p_total, key, weight, weight_above);
  }
};

// SelectedKeys is in shared memory. Every thread of the block must call each method.
struct SelectedKeys {
  static constexpr uint32_t kCapacity = kRowThreads / 4;  // Four lanes rank each key.

  Key keys[kCapacity];
  uint32_t weights[kCapacity];
  uint32_t selected_count;  // If it exceeds kCapacity, `keys` has a subset.
  BoundaryToken boundary;

  struct RankedKey {
    bool is_owner;  // True in one thread for each key.
    Key key;
    uint32_t rank, weight;
    WeightSum weight_above, total_weight;

    __device__ bool contains_position(WeightSum position) const {
      return is_owner && position - weight_above < weight;
    }
  };

  // Ranks the first `key_count` of `keys`.
  __device__ __forceinline__ RankedKey rank_keys(uint32_t key_count) const {
    if (threadIdx.x / 32 * 8 >= key_count) return {};
    const uint32_t index = min(threadIdx.x / 4, key_count - 1);
    RankedKey ranked_key{threadIdx.x == index * 4, keys[index], 0, weights[index]};
#pragma unroll 4
    for (uint32_t i = threadIdx.x % 4; i < key_count; i += 4) {
      const uint32_t weight = weights[i];
      if (keys[i] > ranked_key.key) ++ranked_key.rank, ranked_key.weight_above += weight;
      ranked_key.total_weight += weight;
    }
    ranked_key.rank = sum_lanes<4>(ranked_key.rank);
    ranked_key.weight_above = sum_lanes<4>(ranked_key.weight_above);
    ranked_key.total_weight = sum_lanes<4>(ranked_key.total_weight);
    return ranked_key;
  }

  // Applies top-k and then top-p, if the first `key_count` of `keys` include the top k. A
  // `top_p_total` of 0 means the weight of the top k.
  __device__ __forceinline__ BoundaryToken apply_filters(uint32_t key_count, const Filters& filters,
                                                         WeightSum top_p_total) {
    __shared__ WeightSum top_k_weight;
    const RankedKey ranked_key = rank_keys(key_count);
    if (ranked_key.is_owner && ranked_key.rank == min(filters.top_k, key_count) - 1) {
      boundary = {ranked_key.key}, top_k_weight = ranked_key.weight_above + ranked_key.weight;
    }
    __syncthreads();
    if (filters.top_p == 1) return boundary;
    if (top_p_total == 0) top_p_total = top_k_weight;
    if (ranked_key.contains_position(get_top_p_position(filters, top_p_total)) &&
        ranked_key.rank < filters.top_k) {
      boundary = {ranked_key.key, ranked_key.weight_above, top_p_total, ranked_key.weight};
    }
    __syncthreads();
    return boundary;
  }

  // Completes a search whose range holds exactly `keys`.
  __device__ __forceinline__ BoundaryToken find_boundary(SearchRange range,
                                                         const Filters& filters) {
    const uint32_t key_count = selected_count;
    const RankedKey ranked_key = rank_keys(key_count);
    range.apply_total(range.is_by_weight ? ranked_key.total_weight : key_count, filters);
    if (range.is_done) {
      if (threadIdx.x == 0) boundary = {range.min_key};
    } else if (!range.is_by_weight) {
      if (ranked_key.is_owner && ranked_key.rank == range.position) boundary = {ranked_key.key};
    } else if (ranked_key.contains_position(range.position)) {
      const WeightSum weight_above_range =
          get_top_p_position(filters, range.top_p_total) - range.position;
      boundary = {ranked_key.key, weight_above_range + ranked_key.weight_above, range.top_p_total,
                  ranked_key.weight};
    }
    __syncthreads();
    return boundary;
  }
};

}  // namespace serveops::cuda
