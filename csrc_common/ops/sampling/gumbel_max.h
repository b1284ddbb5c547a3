// Gumbel-max sampling: each token gets Gumbel noise from the seed, the step and its id, and the
// result is the kept token with the highest score, logit + temperature * noise.
//
// That token depends on no sum and on no order of evaluation, so every kernel finds the same one,
// and a small change of the logits rarely changes it.
#pragma once

#include "csrc_common/ops/sampling/noise_hash.h"
#include "csrc_common/ops/sampling/ranking.h"
#include "csrc_common/ops/sampling/row_filters.h"

namespace serveops {

// The score is the exact sum of two floats, so that the noise still decides between equal logits
// of a far larger magnitude.
struct alignas(16) ScoredToken {
  uint32_t score_ordinal = 0, remainder_ordinal = 0;  // Zero is below every score.
  uint32_t id = kLastId;

  SERVEOPS_INLINE float get_rounded_score() const {
    return score_ordinal ? decode_ordinal(score_ordinal) : -INFINITY;
  }

  // Keeps the token with the higher score, or with the lower id if the scores are equal.
  SERVEOPS_INLINE void keep_higher_score(const ScoredToken& other) {
    const uint64_t score = uint64_t{score_ordinal} << 32 | remainder_ordinal;
    const uint64_t other_score = uint64_t{other.score_ordinal} << 32 | other.remainder_ordinal;
    if (other_score > score || (other_score == score && other.id < id)) *this = other;
  }
};

struct GumbelNoise : NoiseHash {
  // All noise is reduced by slightly more than 32 ln 2, which changes no argmax. A token's noise is
  // then below -ln(hash), a bound that is much cheaper to compute, and so below 0 too.
  static constexpr float kShift = 22.182f;

  SERVEOPS_INLINE static GumbelNoise create(uint64_t seed, uint64_t step) {
    return {NoiseHash::create(seed, step)};
  }

  // Returns -ln(-ln(1 - u)) - kShift, for u = hash / 2^32.
  SERVEOPS_INLINE float compute_noise(uint32_t id) const {
    const uint32_t hash = hash_token(id);
    const float u = hash * 0x1p-32f, complement = (0 - hash) * 0x1p-32f;
    // A sampled token has a small u, for which 1 - u would lose precision.
    const float series = u * fmaf(u, fmaf(u, fmaf(u, fmaf(u, 0.2f, 0.25f), 1.0f / 3), 0.5f), 1);
    const float exponential = u < 0.0625f ? series : -kLn2 * approximate_log2(complement);
    return fmaf(approximate_log2(exponential), -kLn2, -kShift);
  }

  // `logit` must be finite.
  SERVEOPS_INLINE ScoredToken score_token(float logit, uint32_t id, float temperature) const {
    return add_noise_exactly(logit, multiply_unfused(temperature, compute_noise(id)), id);
  }

  // `log_fraction` is the token's Cutoff::get_log_fraction. If it is 0, both overloads give the
  // same bits.
  SERVEOPS_INLINE ScoredToken score_token(float logit, uint32_t id, float temperature,
                                          float log_fraction) const {
    return add_noise_exactly(logit, multiply_unfused(temperature, compute_noise(id) + log_fraction),
                             id);
  }

  SERVEOPS_INLINE static float approximate_log2(float value) {
#ifdef __CUDA_ARCH__
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
#else
    return log2f(value);
#endif
  }

 private:
  // Returns the exact sum as a rounded float and its rounding error, by Knuth's two-sum.
  SERVEOPS_INLINE static ScoredToken add_noise_exactly(float logit, float noise, uint32_t id) {
    const float sum = logit + noise, noise_part = sum - logit;
    const float remainder = (logit - (sum - noise_part)) + (noise - noise_part);
    return {encode_ordinal(sum), encode_ordinal(remainder), id};
  }
};

}  // namespace serveops
