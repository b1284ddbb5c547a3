// Top-p sampling without the exact threshold.
//
// The sampled token is the highest-scoring one whose higher keys have a total weight below top_p of
// the row's. Such a token has a higher score than every token of a higher key, so it is on the
// Pareto frontier of scores and keys. The frontier's highest-scoring tokens nearly always include
// the result. The weight above each is bounded from the groups' sums or, if those bounds are
// inconclusive, summed in one pass over the row.
//
// These sums are floats. Within their error bound of top_p, the caller falls back to
// ThresholdSearch, so both methods give the same token.
#pragma once

#include "csrc_common/ops/sampling/filters.h"
#include "csrc_cuda/sampling/grouped_row.cuh"
#include "csrc_cuda/sampling/warp_gumbel_max.cuh"

namespace serveops::cuda {

// Every thread of the row's cluster must call each method. Each block repeats all the work but the
// pass over the row, and its sums have a fixed order, so all blocks take the same branches.
class TopPCandidates {
  static constexpr uint32_t kMaxGroups = 2048, kMaxCandidates = 128, kMaxFrontier = kRowWarps;

 public:
  struct Scratch {
    float group_maxima[kMaxGroups], group_weights[kMaxGroups];
    uint32_t score_bounds[kMaxGroups];
    uint16_t candidate_groups[kMaxCandidates];
    uint4 candidates[kMaxCandidates];  // A ScoredToken's three fields, and its logit's ordinal.
    uint32_t candidate_group_count, candidate_count;
    float min_weight_above[kMaxFrontier], max_weight_above[kMaxFrontier];
    float warp_sums[kRowWarps][kMaxFrontier], block_sums[kMaxFrontier];
  };

  // top_p must be a fraction of the whole row, and large enough that a candidate is likely kept.
  SERVEOPS_INLINE static bool is_applicable(const Filters& filters, uint32_t group_count) {
    return filters.top_k == 0 && filters.top_p < 1 && filters.top_p >= 0.1f &&
           (filters.min_p == 0 || !filters.is_min_p_before_top_p()) && group_count <= kMaxGroups;
  }

  __device__ TopPCandidates(const GroupedRow& row, const Filters& filters, Scratch& scratch)
      : row_(row), filters_(filters), scratch_(scratch) {}

  // Copies the first pass's results to shared memory, with all of a thread's loads in flight.
  __device__ __forceinline__ void load_groups(const float* weights, const uint32_t* score_bounds) {
    const uint32_t group_count = row_.logits.group_count;
    if (threadIdx.x == 0) scratch_.candidate_group_count = scratch_.candidate_count = 0;
#pragma unroll 1
    for (uint32_t first_group = threadIdx.x; first_group < group_count;
         first_group += 2 * kRowThreads) {
      const uint32_t second_group =
          first_group + kRowThreads < group_count ? first_group + kRowThreads : first_group;
      const float2 maxima_pair{row_.group_maxima[first_group], row_.group_maxima[second_group]};
      const float2 weight_pair{weights[first_group], weights[second_group]};
      const uint2 bound_pair{score_bounds[first_group], score_bounds[second_group]};
      scratch_.group_maxima[first_group] = maxima_pair.x,
      scratch_.group_maxima[second_group] = maxima_pair.y;
      scratch_.group_weights[first_group] = weight_pair.x,
      scratch_.group_weights[second_group] = weight_pair.y;
      scratch_.score_bounds[first_group] = bound_pair.x,
      scratch_.score_bounds[second_group] = bound_pair.y;
    }
  }

  // Returns the sampled token, or kLastId if the result is inconclusive. `load_groups` and
  // GroupedRow::reduce_maxima must have run.
  __device__ __forceinline__ uint32_t sample_token(GumbelNoise noise) {
    const float total_weight = sum_row_weight();
    // The number of scores above `min_score_` is about Poisson with this mean, so no kept token is
    // among them with probability exp(-top_p * expected_count).
    const float expected_count = fminf(__fdividef(12, filters_.top_p), kMaxCandidates / 2);
    min_score_ = row_.max_logit +
                 filters_.temperature *
                     (__logf(__fdividef(total_weight, expected_count)) - GumbelNoise::kShift);
    if (!collect_candidates(noise) || !extract_frontier()) return kLastId;
    // Float sums differ from the fixed-point ones by their relative error, and by the fixed-point
    // rounding of each token.
    const float error_margin = total_weight * 0x1p-15f + row_.logits.vocab_size * 0x1p-32f;
    const float top_p_weight = filters_.top_p * total_weight;
    float2 weight_above_bounds = bound_weight_above();
#pragma unroll 1
    for (bool is_summed = false;; is_summed = true) {
      const Decision decision = select_token(top_p_weight - weight_above_bounds.y - error_margin,
                                             top_p_weight - weight_above_bounds.x + error_margin);
      if (decision.id != kLastId || is_summed || !decision.undecided_lanes) return decision.id;
      const float weight_above = sum_weight_above(decision.undecided_lanes);
      if (decision.undecided_lanes >> get_lane() & 1)
        weight_above_bounds = {weight_above, weight_above};
    }
  }

 private:
  struct Decision {
    uint32_t id, undecided_lanes;
  };

  __device__ static uint32_t get_lane() { return threadIdx.x % 32; }

  // Makes `scratch_.group_weights` relative to `row_.max_logit`, and returns their sum.
  __device__ __forceinline__ float sum_row_weight() {
    scale_ = filters_.get_scale();
    float thread_weight = 0;
#pragma unroll 1
    for (uint32_t group_index = threadIdx.x; group_index < row_.logits.group_count;
         group_index += kRowThreads) {
      thread_weight += scratch_.group_weights[group_index] *=
          compute_weight(scratch_.group_maxima[group_index], row_.max_logit, scale_);
    }
    return reduce_block(thread_weight,
                        [](float lane_weight) { return sum_lanes<32>(lane_weight); });
  }

  // Collects the tokens that min_p keeps and that score at least `min_score_`. Returns false if
  // they exceed kMaxCandidates.
  __device__ __forceinline__ bool collect_candidates(GumbelNoise noise) {
    const uint32_t min_ordinal = encode_ordinal(min_score_);
#pragma unroll 1
    for (uint32_t group_index = threadIdx.x; group_index < row_.logits.group_count;
         group_index += kRowThreads) {
      if (scratch_.score_bounds[group_index] < min_ordinal) continue;
      const uint32_t index = atomicAdd(&scratch_.candidate_group_count, 1);
      if (index < kMaxCandidates) scratch_.candidate_groups[index] = group_index;
    }
    __syncthreads();
    const uint32_t candidate_group_count = scratch_.candidate_group_count;
    if (candidate_group_count > kMaxCandidates) return false;
    const Key floor_key = get_min_p_threshold(filters_, row_.max_logit, kMaxLogitGap);
#pragma unroll 1
    for (uint32_t i = threadIdx.x / 32; i < candidate_group_count; i += kRowWarps) {
      const uint32_t first_id = scratch_.candidate_groups[i] * kGroupSize + get_lane();
#pragma unroll 1
      for (uint32_t token_mask = match_score_bounds(first_id, noise); token_mask;
           token_mask &= token_mask - 1) {
        const uint32_t id = first_id + (__ffs(token_mask) - 1) * 32;
        const Key key = row_.load_key(id);
        if (key < floor_key) continue;
        const ScoredToken token = noise.score_token(get_key_logit(key), id, filters_.temperature);
        if (token.score_ordinal < min_ordinal) continue;
        const uint32_t index = atomicAdd(&scratch_.candidate_count, 1);
        if (index >= kMaxCandidates) break;
        scratch_.candidates[index] = {token.score_ordinal, token.remainder_ordinal, id,
                                      static_cast<uint32_t>(key >> 32)};
      }
    }
    __syncthreads();
    return scratch_.candidate_count <= kMaxCandidates;
  }

  // Bit i is set if the token `first_id + 32 * i` may reach `min_score_`. The bitmask is ignored.
  __device__ __forceinline__ uint32_t match_score_bounds(uint32_t first_id,
                                                         GumbelNoise noise) const {
    constexpr int kTokensPerLane = kGroupSize / 32;
    const GroupedLogits& source = row_.logits;
    const uint32_t vocab_size = source.vocab_size;
    float logits[kTokensPerLane];
    dispatch_logit_type(source.dtype, [&](auto logit_type) {
      using Type = decltype(logit_type);
      const auto* data = reinterpret_cast<const typename Type::Scalar*>(source.data);
#pragma unroll
      for (int i = 0; i < kTokensPerLane; ++i) {
        const int64_t offset =
            source.get_offset(row_.index, min(first_id + 32 * i, vocab_size - 1));
        logits[i] = Type::to_float(__ldg(data + offset));
      }
    });
    uint32_t token_mask = 0;
#pragma unroll
    for (int i = 0; i < kTokensPerLane; ++i) {
      const uint32_t id = first_id + 32 * i;
      const float score_bound = bound_token_score(logits[i], id, noise, filters_.temperature);
      if (id < vocab_size && score_bound >= min_score_) token_mask |= 1 << i;
    }
    return token_mask;
  }

  // Stores the frontier's token i in `key_` and `score_` of each warp's lane i, in descending order
  // of score and ascending order of key. Returns false if the frontier exceeds kMaxFrontier.
  __device__ __forceinline__ bool extract_frontier() {
    const uint32_t candidate_count = scratch_.candidate_count;
    Key previous_key = 0;
#pragma unroll 1
    for (frontier_size_ = 0; frontier_size_ <= kMaxFrontier; ++frontier_size_) {
      ScoredToken lane_token;
      Key lane_key = 0;
#pragma unroll 1
      for (uint32_t i = get_lane(); i < candidate_count; i += 32) {
        const uint4 candidate = scratch_.candidates[i];
        const Key key = Key{candidate.w} << 32 | ~candidate.z;
        if (key > previous_key)
          lane_token.keep_higher_score({candidate.x, candidate.y, candidate.z});
        if (lane_token.id == candidate.z) lane_key = key;
      }
      const ScoredToken best_token = reduce_warp_max(lane_token);
      if (best_token.id == kLastId) return true;
      previous_key = reduce_warp_max(lane_token.id == best_token.id ? lane_key : 0);
      if (get_lane() == frontier_size_)
        key_ = previous_key, score_ = best_token.get_rounded_score();
    }
    return false;
  }

  // Returns a lower and an upper bound on the weight of the keys above `key_`. Warp i computes the
  // bounds of lane i.
  __device__ __forceinline__ float2 bound_weight_above() {
    if (const uint32_t warp = threadIdx.x / 32; warp < frontier_size_) {
      const float logit = get_key_logit(__shfl_sync(kFullWarpMask, key_, warp));
      const float weight = compute_weight(logit, row_.max_logit, scale_);
      float lower_bound = 0, upper_bound = 0;
#pragma unroll 4
      for (uint32_t group_index = get_lane(); group_index < row_.logits.group_count;
           group_index += 32) {
        const float group_max = scratch_.group_maxima[group_index],
                    group_weight = scratch_.group_weights[group_index];
        // No token of the group that is not above the candidate has a weight above `weight`.
        const float group_lower_bound = fmaxf(compute_weight(group_max, row_.max_logit, scale_),
                                              group_weight - kGroupSize * weight);
        lower_bound += group_max > logit ? group_lower_bound : 0;
        upper_bound += group_max >= logit ? group_weight : 0;
      }
      lower_bound = sum_lanes<32>(lower_bound), upper_bound = sum_lanes<32>(upper_bound) - weight;
      if (get_lane() == 0)
        scratch_.min_weight_above[warp] = lower_bound,
        scratch_.max_weight_above[warp] = upper_bound;
    }
    __syncthreads();
    if (get_lane() >= frontier_size_) return {0, 0};
    return {scratch_.min_weight_above[get_lane()], scratch_.max_weight_above[get_lane()]};
  }

  // `min_remaining_weight` and `max_remaining_weight` bound the weight that top_p leaves for keys
  // <= `key_`.
  __device__ __forceinline__ Decision select_token(float min_remaining_weight,
                                                   float max_remaining_weight) const {
    const bool is_in_frontier = get_lane() < frontier_size_;
    const float weight = compute_weight(get_key_logit(key_), row_.max_logit, scale_);
    const bool has_full_weight = min_remaining_weight > (filters_.truncate_top_p ? weight : 0);
    const uint32_t possibly_kept_lanes =
        __ballot_sync(kFullWarpMask, is_in_frontier && max_remaining_weight > 0);
    const uint32_t kept_lanes = __ballot_sync(kFullWarpMask, is_in_frontier && has_full_weight);
    if (!possibly_kept_lanes) return {kLastId, 0};

    uint32_t id = has_full_weight ? get_key_id(key_) : kLastId;
    const uint32_t next_id = __shfl_down_sync(kFullWarpMask, get_key_id(key_), 1);
    const float next_score = __shfl_down_sync(kFullWarpMask, score_, 1);
    if (!has_full_weight && min_remaining_weight > 0) {
      // Truncation may lower this token's score below that of the next token, which is not
      // truncated.
      const bool has_next = get_lane() + 1 < frontier_size_;
      const float temperature = filters_.temperature;
      const float score_error = temperature * 1e-4f + fabsf(score_) * 0x1p-20f;
      const float min_truncated_score =
          score_ + temperature * __logf(min_remaining_weight / weight) - score_error;
      const float max_truncated_score =
          score_ + temperature * __logf(max_remaining_weight / weight) + score_error;
      if (min_truncated_score > (has_next ? next_score : min_score_)) id = get_key_id(key_);
      if (has_next && max_truncated_score < next_score) id = next_id;
    }
    // No lane after the first of `kept_lanes` can be the result.
    return {__shfl_sync(kFullWarpMask, id, __ffs(possibly_kept_lanes) - 1),
            possibly_kept_lanes & ~kept_lanes & (kept_lanes - 1)};
  }

  // Returns the weight of the keys above `key_`, in each lane of `lane_mask`.
  __device__ __forceinline__ float sum_weight_above(uint32_t lane_mask) {
    const Key min_key = __shfl_sync(kFullWarpMask, key_, __ffs(lane_mask) - 1);
    float weight_sum = 0;
    row_.for_each_group(min_key + 1, kMaxKey, [&](const LogitFragment& fragment, bool is_active) {
      float weights[kFragmentSize];
      fragment.for_each_logit(
          [&](float logit, int i) { weights[i] = compute_weight(logit, row_.max_logit, scale_); });
#pragma unroll 1
      for (uint32_t remaining_lanes = lane_mask; remaining_lanes;
           remaining_lanes &= remaining_lanes - 1) {
        const uint32_t lane = __ffs(remaining_lanes) - 1;
        const Key key = __shfl_sync(kFullWarpMask, key_, lane);
        const uint32_t token_mask = is_active ? fragment.match_keys_from(key + 1) : 0;
        if (!__any_sync(kFullWarpMask, token_mask)) break;  // The later keys are higher.
        float partial_sums[4] = {};
#pragma unroll
        for (int i = 0; i < kFragmentSize; ++i) {
          if (token_mask >> i & 1) partial_sums[i % 4] += weights[i];
        }
        const float warp_sum = sum_lanes<32>((partial_sums[0] + partial_sums[1]) +
                                             (partial_sums[2] + partial_sums[3]));
        if (get_lane() == lane) weight_sum += warp_sum;
      }
    });
    const uint32_t warp = threadIdx.x / 32, index = get_lane() % kMaxFrontier;
    if (get_lane() < kMaxFrontier) scratch_.warp_sums[warp][index] = weight_sum;
    __syncthreads();
    weight_sum = sum_lanes<kRowWarps>(scratch_.warp_sums[index][warp]);
    if (get_lane() == 0) scratch_.block_sums[warp] = weight_sum;
    row_.cluster.synchronize_blocks();
    weight_sum = row_.cluster.sum_shared(scratch_.block_sums[index],
                                         [](float partial_sum) { return partial_sum; });
    row_.cluster.synchronize_blocks();
    return weight_sum;
  }

  const GroupedRow& row_;
  const Filters& filters_;
  Scratch& scratch_;
  float scale_, min_score_;
  uint32_t frontier_size_;
  // The key and the score of this lane's token in the frontier.
  Key key_ = 0;
  float score_ = 0;
};

}  // namespace serveops::cuda
