// One refinement of the search for a threshold: a histogram of the keys in the search's range.
#pragma once

#include "csrc_common/ops/sampling/filters.h"
#include "csrc_cuda/sampling/bins.cuh"
#include "csrc_cuda/sampling/grouped_row.cuh"
#include "csrc_cuda/sampling/shared_atomics.cuh"

namespace serveops::cuda {

// The search for the token at `position` of the cumulative counts (top-k) or weights (top-p) of the
// tokens in descending order.
struct SearchRange {
  Key min_key, max_key;  // Inclusive bounds on the boundary token's key.
  uint64_t position;     // Relative to `max_key`.
  bool is_by_weight;
  bool is_done;  // If true, `min_key` is the threshold.
  // The weight of which top_p is a fraction. While `top_p_total` is 0, a search by weight has no
  // `position`.
  WeightSum top_p_total;

  __device__ bool contains_key(Key key) const { return key >= min_key && key <= max_key; }
  __device__ bool is_tied() const { return has_same_logit(min_key, max_key); }

  // Drops the keys at either end that no token of `logits` can have.
  __device__ void shrink_to_logits(const Logits& logits) {
    const DType dtype = logits.dtype;
    const uint32_t unused_bits = dtype == DType::kBFloat16  ? 0xffff
                                 : dtype == DType::kFloat16 ? 0x1fff
                                                            : 0;
    const float min_logit = decode_ordinal(((min_key >> 32) + unused_bits) & ~unused_bits);
    min_key = max(min_key, make_sort_key(min_logit, logits.vocab_size - 1));
    max_key = min(max_key, make_sort_key(decode_ordinal((max_key >> 32) & ~unused_bits), 0));
  }

  // `range_total` is the count or weight of the range. A `position` >= `range_total` keeps the
  // whole range.
  __device__ void apply_total(uint64_t range_total, const Filters& filters) {
    if (is_by_weight && top_p_total == 0) {
      top_p_total = range_total, position = get_top_p_position(filters, range_total);
    }
    is_done = position >= range_total;
  }
};

// A Histogram is in shared memory. Every thread of the block must call `clear_bins` and
// `refine_range`.
struct alignas(8) Histogram {
  // The halves of each bin's 64-bit sum.
  uint32_t low_words[kBinCount + 32], high_words[kBinCount + 32];
  uint64_t section_sums[32];  // A section is 32 consecutive bins.

  __device__ void clear_bins() {
    for (int bin = threadIdx.x; bin < kBinCount; bin += kRowThreads)
      low_words[bin] = high_words[bin] = 0;
    __syncthreads();
  }

  __device__ void increment_bin(uint32_t bin) { atomicAdd(&low_words[bin], 1); }

  __device__ void add_to_bin(uint32_t bin, uint64_t increment) {
    add_to_shared_sum(low_words[bin], high_words[bin], increment);
  }

  // Adds the weights of `token_mask`. The atomic adds overlap, since no branch separates them.
  template <class GetWeight>
  __device__ __forceinline__ void add_weights(const LogitFragment& fragment, uint32_t token_mask,
                                              const LogitBins& bins, GetWeight get_weight) {
    constexpr int kAtomicsInFlight = 8;
    uint32_t bin_indices[kAtomicsInFlight], weights[kAtomicsInFlight],
        previous_sums[kAtomicsInFlight];
    fragment.for_each_logit([&](float logit, int i) {
      const int slot = i % kAtomicsInFlight;
      bin_indices[slot] = select_index(token_mask >> i & 1, bins.get_bin(logit));
      weights[slot] = get_weight(logit);
      previous_sums[slot] = atomicAdd(&low_words[bin_indices[slot]], weights[slot]);
      if (slot < kAtomicsInFlight - 1) return;
      bool has_carry = false;
#pragma unroll
      for (int j = 0; j < kAtomicsInFlight; ++j) has_carry |= previous_sums[j] > ~weights[j];
      if (!has_carry) return;
#pragma unroll
      for (int j = 0; j < kAtomicsInFlight; ++j)
        atomicAdd(&high_words[bin_indices[j]], previous_sums[j] > ~weights[j]);
    });
  }

  __device__ __forceinline__ void count_tokens(const LogitFragment& fragment, uint32_t token_mask,
                                               const LogitBins& bins) {
    fragment.for_each_logit([&](float logit, int i) {
      increment_bin(select_index(token_mask >> i & 1, bins.get_bin(logit)));
    });
  }

  // Narrows `range` to one bin of the cluster's summed histograms, and returns that bin's sum.
  // Remote shared memory is slow, so one warp reads `section_sums` and then one section's bins.
  __device__ __forceinline__ uint64_t refine_range(SearchRange& range, const Bins& bins,
                                                   const Filters& filters, const Cluster& cluster) {
    static_assert(kBinCount == 2 * kRowThreads && kBinCount == 32 * 32);
    __shared__ SearchRange refined_range;
    __shared__ uint64_t bin_sum;
    __syncthreads();
    const uint64_t section_sum =
        sum_lanes<16>(read_bin(2 * threadIdx.x) + read_bin(2 * threadIdx.x + 1));
    if (threadIdx.x % 16 == 0) section_sums[threadIdx.x / 16] = section_sum;
    cluster.synchronize_blocks();
    if (const uint32_t lane = threadIdx.x; lane < 32) {
      uint64_t lane_sum =
          cluster.sum_shared(section_sums[lane], [](uint64_t partial_sum) { return partial_sum; });
      const uint64_t prefix_sum = scan_warp(lane_sum);
      range.apply_total(__shfl_sync(kFullWarpMask, prefix_sum, 31), filters);
      if (!range.is_done) {
        uint32_t bin = 32 * select_lane(range, lane_sum, prefix_sum);
        lane_sum = cluster.sum_shared(
            *this, [&](const Histogram& histogram) { return histogram.read_bin(bin + lane); });
        bin += select_lane(range, lane_sum, scan_warp(lane_sum));
        lane_sum = __shfl_sync(kFullWarpMask, lane_sum, bin % 32);
        // Bins below the lowest float have boundaries of -inf, and the last has no lower boundary.
        const Key bin_max_key = bins.get_highest_key(bin),
                  next_max_key = bins.get_highest_key(bin + 1);
        if (bin < kBinCount - 1 && next_max_key < bin_max_key)
          range.min_key = max(range.min_key, next_max_key + 1);
        range.max_key = min(range.max_key, bin_max_key);
      }
      if (lane == 0) refined_range = range, bin_sum = lane_sum;
    }
    cluster.synchronize_blocks();
    range = refined_range;
    return range.is_done ? 0 : bin_sum;
  }

 private:
  // Each lane has a scratch bin for the tokens that are excluded.
  __device__ static uint32_t select_index(bool is_included, uint32_t bin) {
    return is_included ? bin : kBinCount + threadIdx.x % 32;
  }

  __device__ uint64_t read_bin(uint32_t bin) const {
    return uint64_t{high_words[bin]} << 32 | low_words[bin];
  }

  // Returns the lane whose `lane_sum` contains `range.position`, which it makes relative to that
  // lane.
  __device__ static uint32_t select_lane(SearchRange& range, uint64_t lane_sum,
                                         uint64_t prefix_sum) {
    const uint32_t lane = __ffs(__ballot_sync(kFullWarpMask, prefix_sum > range.position)) - 1;
    range.position -= __shfl_sync(kFullWarpMask, prefix_sum - lane_sum, lane);
    return lane;
  }
};

}  // namespace serveops::cuda
