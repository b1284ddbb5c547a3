// Vectorised loops over the logits of one group. They select with integer masks, because compilers
// do not vectorise a conditional choice between floats.
#pragma once

#include <algorithm>
#include <numeric>

#include "csrc_common/ops/sampling/gumbel_max.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

// A threshold key, decoded for comparison with float lanes.
struct Threshold {
  float logit;
  uint32_t last_id;  // The highest kept id among the tokens whose logit equals `logit`.

  explicit Threshold(Key key) : logit(get_key_logit(key)), last_id(get_key_id(key)) {}

  // Returns all ones if the token is kept, and otherwise 0.
  SERVEOPS_INLINE uint32_t get_keep_mask(float token_logit, uint32_t id) const {
    return -static_cast<uint32_t>((token_logit > logit) |
                                  ((token_logit == logit) & (id <= last_id)));
  }
};

// Sets each of 32 logits to -inf unless its bit in `word` is set.
SERVEOPS_VECTORISED void apply_mask_word(uint32_t word, float* logits) {
  for (uint32_t i = 0; i < 32; ++i) {
    const uint32_t keep_mask = -(word >> i & 1);
    logits[i] = bits_to_float((float_to_bits(logits[i]) & keep_mask) |
                              (float_to_bits(-INFINITY) & ~keep_mask));
  }
}

// Returns the maximum of `group_count` consecutive groups, or NaN if any logit is NaN.
SERVEOPS_VECTORISED float find_max_logit(const float* logits, int group_count) {
  // A positive float increases with its bits, and a negative one decreases.
  int32_t max_signed = INT32_MIN;
  uint32_t min_bits = ~0u, max_bits = 0;
#pragma GCC unroll 4
  for (int i = 0; i < group_count * kGroupSize; ++i) {
    const uint32_t bits = float_to_bits(logits[i]);
    max_signed = std::max(max_signed, static_cast<int32_t>(bits));
    min_bits = std::min(min_bits, bits), max_bits = std::max(max_bits, bits);
  }
  if (max_bits > float_to_bits(-INFINITY)) return NAN;
  return bits_to_float(max_signed < 0 ? min_bits : max_signed);
}

SERVEOPS_VECTORISED uint32_t count_kept_tokens(const float* logits, uint32_t first_id,
                                               const Threshold threshold) {
  uint32_t kept_count = 0;
  for (uint32_t i = 0; i < kGroupSize; ++i) {
    kept_count -= threshold.get_keep_mask(logits[i], first_id + i);
  }
  return kept_count;
}

// Returns the kept tokens among 32 logits, as a word of a token bitmask.
SERVEOPS_VECTORISED uint32_t pack_kept_tokens(const float* logits, uint32_t first_id,
                                              const Threshold threshold) {
  uint32_t word = 0;
#pragma GCC unroll 1
  for (uint32_t i = 0; i < 32; ++i) {
    word |= (threshold.get_keep_mask(logits[i], first_id + i) & 1) << i;
  }
  return word;
}

// Returns 2^x to within 2 ulps for x <= 0, or 0 for x below -126.5.
SERVEOPS_INLINE float compute_exp2(float x) {
  const float clamped_x = bits_to_float(std::min(float_to_bits(x), float_to_bits(-127.0f)));
  const float biased_x = clamped_x + 0x1.8p23f;  // The low bits hold the nearest integer.
  const float fraction = (clamped_x - (biased_x - 0x1.8p23f)) * kLn2;
  // The polynomial is unrolled, because GCC 12 does not vectorise a loop with an inner loop.
  const float high_terms =
      ((1.0f / 5040 * fraction + 1.0f / 720) * fraction + 1.0f / 120) * fraction + 1.0f / 24;
  const float series =
      (((high_terms * fraction + 1.0f / 6) * fraction + 0.5f) * fraction + 1.0f) * fraction + 1.0f;
  return series * bits_to_float((float_to_bits(biased_x) + 127) << 23);
}

// Returns 0 for a token below `threshold`.
SERVEOPS_INLINE float compute_kept_weight(float logit, uint32_t id, const Threshold& threshold,
                                          float max_logit, float scale) {
  return bits_to_float(float_to_bits(compute_exp2((logit - max_logit) * scale)) &
                       threshold.get_keep_mask(logit, id));
}

// Sums in float32 for log-probabilities, which must include weights below the fixed-point unit.
SERVEOPS_VECTORISED float sum_float_weights(const float* logits, uint32_t first_id,
                                            const Threshold threshold, float max_logit,
                                            float scale) {
  float weights[kGroupSize];
  for (uint32_t i = 0; i < kGroupSize; ++i) {
    weights[i] = compute_kept_weight(logits[i], first_id + i, threshold, max_logit, scale);
  }
  constexpr int kLaneCount = 16;
  float partial_sums[kLaneCount] = {};
  for (int start = 0; start < kGroupSize; start += kLaneCount) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLaneCount; ++lane) partial_sums[lane] += weights[start + lane];
  }
  return std::accumulate(partial_sums, partial_sums + kLaneCount, 0.0);
}

// Sums in fixed point for top-p, whose result must not depend on the order of the sum.
SERVEOPS_VECTORISED WeightSum sum_quantized_weights(const float* logits, uint32_t first_id,
                                                    const Threshold threshold, float max_logit,
                                                    float scale) {
  // Two 32-bit sums of the weights' halves vectorise better than one 64-bit sum.
  uint32_t high_sum = 0, low_sum = 0;
  for (uint32_t i = 0; i < kGroupSize; ++i) {
    const uint32_t weight = quantize_weight<uint32_t>(
        compute_kept_weight(logits[i], first_id + i, threshold, max_logit, scale));
    high_sum += weight >> 16, low_sum += weight & 0xffff;
  }
  return (WeightSum{high_sum} << 16) + low_sum;
}

// A histogram has a bin for each 1/64 of an octave of the weight. The last bin holds only zeros.
constexpr int kBinsPerOctave = 64, kBinCount = 33 * kBinsPerOctave;

SERVEOPS_INLINE int32_t get_bin(float logit, float max_logit, float scale) {
  const uint32_t distance =
      float_to_bits((max_logit - logit) * scale * kBinsPerOctave) & 0x7fffffff;
  return bits_to_float(std::min(distance, float_to_bits(kBinCount - 1)));
}

SERVEOPS_VECTORISED void compute_bins_and_weights(const float* logits, uint32_t first_id,
                                                  const Threshold threshold, float max_logit,
                                                  float scale, int32_t* __restrict bins,
                                                  uint32_t* __restrict weights) {
  for (uint32_t i = 0; i < kGroupSize; ++i) {
    bins[i] = get_bin(logits[i], max_logit, scale);
    weights[i] = quantize_weight<uint32_t>(
        compute_kept_weight(logits[i], first_id + i, threshold, max_logit, scale));
  }
}

// Sets `flags` to 1 for the tokens in `bin`, and to 0 for the others.
SERVEOPS_VECTORISED void flag_bin_tokens(const float* logits, int32_t bin, float max_logit,
                                         float scale, uint8_t* __restrict flags) {
  for (uint32_t i = 0; i < kGroupSize; ++i) flags[i] = get_bin(logits[i], max_logit, scale) == bin;
}

// Sets `flags` to 1 for the kept tokens whose score may be >= `min_score`, and to 0 for the others.
SERVEOPS_VECTORISED void flag_candidates(const float* logits, uint32_t first_id,
                                         const Threshold threshold, const GumbelNoise noise,
                                         float temperature, float min_score,
                                         uint8_t* __restrict flags) {
  for (uint32_t i = 0; i < kGroupSize; ++i) {
    // The bits of a float give a linear lower bound on its logarithm. The hash is halved because
    // vector units convert only signed integers.
    const float half_hash = static_cast<int32_t>(noise.hash_token(first_id + i) >> 1) + 0.5f;
    const float log2_hash = static_cast<int32_t>(float_to_bits(half_hash) - (126 << 23)) * 0x1p-23f;
    const float score_bound = logits[i] - log2_hash * (kLn2 * temperature);
    flags[i] = (score_bound >= min_score) & threshold.get_keep_mask(logits[i], first_id + i);
  }
}

// Calls `visit_flag(index)` for each set flag. Most flags are 0, and memchr skips those quickly.
template <class Visit>
void for_each_flag(const uint8_t* flags, Visit visit_flag) {
  for (uint32_t index = 0; const void* flag = memchr(flags + index, 1, kGroupSize - index);) {
    index = static_cast<const uint8_t*>(flag) - flags;
    visit_flag(index++);
  }
}

}  // namespace
}  // namespace serveops::cpu
