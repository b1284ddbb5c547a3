// One row of logits with the maxima of its groups, which let a search skip most groups.
#pragma once

#include "csrc_cuda/sampling/cluster.cuh"
#include "csrc_cuda/sampling/logit_fragment.cuh"

namespace serveops::cuda {

constexpr Key kMaxKey = ~Key{0};

SERVEOPS_INLINE bool has_same_logit(Key left_key, Key right_key) {
  return left_key >> 32 == right_key >> 32;
}

// Every thread of the block must call each method.
struct GroupedRow {
  static constexpr uint32_t kChunkGroups = 1024;

  struct Scratch {
    uint16_t selected_groups[kChunkGroups];
    uint32_t selected_count;
  };

  const GroupedLogits& logits;
  const uint32_t index;
  const float* const group_maxima;  // The first pass writes this array.
  Cluster cluster;
  Scratch& scratch;
  // `reduce_maxima` sets the following fields.
  float max_logit, min_group_max;
  float thread_max_logit;  // Covers the groups that this thread visits in `for_each_maximum`.

  // Returns false if the row has an allowed NaN or +inf, or no finite logit.
  __device__ __forceinline__ bool reduce_maxima() {
    uint32_t max_ordinal = encode_ordinal(-INFINITY), inverted_min_ordinal = 0;
    for_each_maximum([&](float group_max, uint32_t) {
      max_ordinal = max(max_ordinal, encode_ordinal(group_max));
      inverted_min_ordinal = max(inverted_min_ordinal, ~encode_ordinal(group_max));
    });
    const uint2 block_extremes = reduce_block_max(uint2{max_ordinal, inverted_min_ordinal});
    thread_max_logit = decode_ordinal(max_ordinal);
    max_logit = decode_ordinal(block_extremes.x);
    min_group_max = decode_ordinal(~block_extremes.y);
    return fabsf(max_logit) < INFINITY;
  }

  __device__ __forceinline__ Key load_key(uint32_t id) const {
    return make_sort_key(logits.load_masked_logit(index, id), id);
  }

  // Calls `visit_group(group_max, group_index)` for each group, in one thread of the block.
  template <class Visit>
  __device__ __forceinline__ void for_each_maximum(Visit visit_group) const {
    for (uint32_t first_group = threadIdx.x; first_group < logits.group_count;
         first_group += 2 * kRowThreads) {
      // Two loads in flight cover most vocabularies.
      const uint32_t second_group = first_group + kRowThreads;
      const float first_max = group_maxima[first_group],
                  second_max = group_maxima[min(second_group, logits.group_count - 1)];
      visit_group(first_max, first_group);
      if (second_group < logits.group_count) visit_group(second_max, second_group);
    }
  }

  // Returns the weight of the whole row. `group_weights` are relative to the maximum of each group.
  __device__ __forceinline__ WeightSum sum_weights(const float* group_weights, float scale) const {
    WeightSum weight_sum = 0;
    for (uint32_t group_index = threadIdx.x; group_index < logits.group_count;
         group_index += kRowThreads) {
      const float max_weight = compute_weight(group_maxima[group_index], max_logit, scale);
      weight_sum += quantize_weight<WeightSum>(__fmul_rn(group_weights[group_index], max_weight));
    }
    return reduce_block_sum(weight_sum);
  }

  // Calls `visit_group(fragment, is_active)` with whole warps, for this block's part of the groups
  // that may have a key in [min_key, max_key]. A subwarp past the last selected group repeats that
  // group, with `is_active` false.
  template <class Visit>
  __device__ __forceinline__ void for_each_group(Key min_key, Key max_key,
                                                 Visit visit_group) const {
    const bool is_tied = has_same_logit(min_key, max_key);
    const uint32_t first_group = is_tied ? get_key_id(max_key) / kGroupSize : 0;
    const uint32_t end_group =
        min(logits.group_count, is_tied ? get_key_id(min_key) / kGroupSize + 1 : ~0u);
    // Groups are interleaved among the blocks, which balances the work even for a sorted row.
    const uint32_t stride = cluster.block_count;
    for (uint32_t chunk_start = first_group + cluster.rank; chunk_start < end_group;
         chunk_start += kChunkGroups * stride) {
      if (threadIdx.x == 0) scratch.selected_count = 0;
      __syncthreads();
#pragma unroll
      for (uint32_t offset = threadIdx.x; offset < kChunkGroups; offset += kRowThreads) {
        const uint32_t group_index = chunk_start + offset * stride;
        if (group_index < end_group &&
            get_group_key_upper_bound(group_maxima[group_index], group_index) >= min_key) {
          scratch.selected_groups[atomicAdd(&scratch.selected_count, 1)] = offset;
        }
      }
      __syncthreads();
      const uint32_t selected_count = scratch.selected_count,
                     subwarp_index = threadIdx.x % 32 / kGroupLanes;
#pragma unroll 1
      for (uint32_t i = threadIdx.x / kGroupLanes; i - subwarp_index < selected_count;
           i += kRowThreads / kGroupLanes) {
        const uint32_t group_index =
            chunk_start + scratch.selected_groups[min(i, selected_count - 1)] * stride;
        LogitFragment fragment(logits, index, group_index);
        visit_group(fragment, i < selected_count);
      }
      __syncthreads();
    }
  }
};

}  // namespace serveops::cuda
