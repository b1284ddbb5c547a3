// The keys that a pass over a row has collected, and the search for a threshold among them.
#pragma once

#include "csrc_cuda/sampling/selected_keys.cuh"

namespace serveops::cuda {

// A KeyList is in shared memory. Every thread of the block must call each method.
struct KeyList {
  static constexpr uint32_t kCapacity = 4096;

  Key keys[kCapacity];
  // The number of this block's keys. If it exceeds kCapacity, `keys` has a subset.
  uint32_t collected_count;
  SelectedKeys selected;

  // Replaces `keys` with those in [min_key, max_key] of this block's groups.
  __device__ __forceinline__ void collect_keys(const GroupedRow& row, Key min_key, Key max_key) {
    if (threadIdx.x == 0) collected_count = 0;
    __syncthreads();
    row.for_each_group(min_key, max_key, [&](const LogitFragment& fragment, bool is_active) {
      uint32_t token_mask = is_active ? fragment.match_keys_from(min_key) : 0;
      if (max_key != kMaxKey) token_mask &= ~fragment.match_keys_from(max_key + 1);
      uint32_t index = token_mask ? atomicAdd(&collected_count, __popc(token_mask)) : 0;
#pragma unroll 1
      for (; token_mask && index < kCapacity; token_mask &= token_mask - 1) {
        keys[index++] = fragment.get_id(__ffs(token_mask) - 1);
      }
    });
    // Loading the logits again, all at once, is cheaper than indexing registers dynamically.
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < min(collected_count, kCapacity); i += kRowThreads) {
      keys[i] = row.load_key(keys[i]);
    }
    __syncthreads();
  }

  // Appends the keys of the cluster's other blocks, if they all fit. Returns their total count.
  __device__ __forceinline__ uint32_t gather_keys(const Cluster& cluster) {
    if (cluster.block_count == 1) return collected_count;
    cluster.synchronize_blocks();
    // Each warp copies from the block of rank `cluster.rank ^ source_offset`.
    const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const uint32_t source_offset = warp & cluster.block_count - 1;
    const uint32_t lane_key_count =
        lane < cluster.block_count ? cluster.map_shared(cluster.rank ^ lane, collected_count) : 0;
    const uint32_t lane_end = scan_warp(lane_key_count),
                   total_count = __shfl_sync(kFullWarpMask, lane_end, 31);
    const uint32_t output_start =
        __shfl_sync(kFullWarpMask, lane_end - lane_key_count, source_offset);
    const uint32_t source_count = __shfl_sync(kFullWarpMask, lane_key_count, source_offset);
    if (source_offset != 0 && total_count <= kCapacity) {
      const Key* const source_keys = &cluster.map_shared(cluster.rank ^ source_offset, keys[0]);
#pragma unroll 2
      for (uint32_t i = warp / cluster.block_count * 32 + lane; i < source_count;
           i += kRowThreads / cluster.block_count) {
        keys[output_start + i] = source_keys[i];
      }
    }
    cluster.synchronize_blocks();
    return total_count;
  }

  // The methods below read the first `key_count` of `keys`.

  __device__ __forceinline__ uint32_t count_keys_at_least(float logit, uint32_t key_count) const {
    uint32_t match_count = 0;
#pragma unroll 1
    for (uint32_t start = 0; start < key_count; start += kRowThreads) {
      const uint32_t i = start + threadIdx.x;
      match_count += __syncthreads_count(i < key_count && get_key_logit(keys[i]) >= logit);
    }
    return match_count;
  }

  // `key_count` must not exceed SelectedKeys::kCapacity. The method leaves
  // `selected.selected_count` unset.
  template <class GetWeight>
  __device__ __forceinline__ void select_all_keys(uint32_t key_count, GetWeight get_weight) {
    const uint32_t i = threadIdx.x;
    if (i < key_count) selected.keys[i] = keys[i], selected.weights[i] = get_weight(keys[i]);
    __syncthreads();
  }

  // Copies the keys in `range` to `selected`. Returns the extremes of the keys that this thread
  // copied or counted.
  template <class GetWeight>
  __device__ __forceinline__ KeyRange select_range(const SearchRange& range, uint32_t key_count,
                                                   GetWeight get_weight) {
    if (threadIdx.x == 0) selected.selected_count = 0;
    __syncthreads();
    KeyRange key_extremes;
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < key_count; i += kRowThreads) {
      const Key key = keys[i];
      if (!range.contains_key(key)) continue;
      key_extremes.add_key(key);
      const uint32_t index = atomicAdd(&selected.selected_count, 1);
      if (index < SelectedKeys::kCapacity) {
        selected.keys[index] = key, selected.weights[index] = get_weight(key);
      }
    }
    __syncthreads();
    return key_extremes;
  }

  // Completes a search whose range has all its tokens in `keys`.
  template <class GetWeight>
  __device__ __forceinline__ BoundaryToken find_boundary(SearchRange range, uint32_t key_count,
                                                         const Filters& filters,
                                                         GetWeight get_weight,
                                                         Histogram& histogram) {
#pragma unroll 1
    for (int refinement_index = 0; refinement_index < kMaxRefinements; ++refinement_index) {
      if (!range.is_done && key_count > SelectedKeys::kCapacity) {
        refine_range(range, key_count, filters, refinement_index == 0, get_weight, histogram);
      }
      if (range.is_done) return {range.min_key};
      const KeyRange thread_extremes = select_range(range, key_count, get_weight);
      if (selected.selected_count <= SelectedKeys::kCapacity) break;
      const KeyRange key_extremes = reduce_block_max(thread_extremes);
      range.min_key = key_extremes.get_min_key(), range.max_key = key_extremes.max_key;
    }
    return selected.find_boundary(range, filters);
  }

 private:
  template <class GetWeight>
  __device__ __forceinline__ void refine_range(SearchRange& range, uint32_t key_count,
                                               const Filters& filters, bool is_first_step,
                                               GetWeight get_weight, Histogram& histogram) const {
    const float min_logit = get_key_logit(range.min_key);
    const Bins bins{is_first_step && !range.is_tied() && min_logit > -INFINITY,
                    {min_logit, get_key_logit(range.max_key)},
                    {range.min_key, range.max_key}};
    histogram.clear_bins();
    for (uint32_t i = threadIdx.x; i < key_count; i += kRowThreads) {
      const Key key = keys[i];
      if (!range.contains_key(key)) continue;
      histogram.add_to_bin(bins.get_bin(get_key_logit(key), get_key_id(key)),
                           range.is_by_weight ? get_weight(key) : 1);
    }
    histogram.refine_range(range, bins, filters, Cluster{});
  }
};

}  // namespace serveops::cuda
