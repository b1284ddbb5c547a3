// Sort keys and fixed-point weights, with which kernels apply the filters without sorting a row.
//
// Each filter keeps a prefix of the tokens in descending order, so together they reduce to one
// threshold. A row is divided into groups of consecutive ids, and a kernel skips each group whose
// maximum is below the threshold. Weights are summed as integers, so a sum does not depend on how
// the work was partitioned.
#pragma once

#include <cfloat>

#include "csrc_common/math/floats.h"

namespace serveops {

constexpr int kGroupSize = 256;
constexpr uint32_t kLastId = 0xffffffff;

// Returns an unsigned integer that increases with `value`, and is the same for both zeros.
SERVEOPS_INLINE uint32_t encode_ordinal(float value) {
  const uint32_t bits = float_to_bits(value);
  return bits >> 31 ? 0 - bits : bits | 0x80000000;
}

SERVEOPS_INLINE float decode_ordinal(uint32_t ordinal) {
  return bits_to_float(ordinal >> 31 ? ordinal & 0x7fffffff : 0 - ordinal);
}

SERVEOPS_INLINE float get_next_float(float value) {
  return decode_ordinal(encode_ordinal(value) + 1);
}

// A Key is larger for a higher logit and, among equal logits, for a lower id. A threshold is the
// lowest key that is kept.
using Key = uint64_t;

SERVEOPS_INLINE Key make_sort_key(float logit, uint32_t id) {
  return Key{encode_ordinal(logit)} << 32 | ~id;
}
SERVEOPS_INLINE float get_key_logit(Key key) { return decode_ordinal(key >> 32); }
SERVEOPS_INLINE uint32_t get_key_id(Key key) { return ~static_cast<uint32_t>(key); }

// These two functions bound the highest key of a group whose largest logit is `max_logit`. A group
// whose upper bound is below a threshold has no kept token, and the k-th largest lower bound is at
// most the k-th key.
SERVEOPS_INLINE Key get_group_key_upper_bound(float max_logit, uint32_t group_index) {
  return make_sort_key(max_logit, group_index * kGroupSize);
}
SERVEOPS_INLINE Key get_group_key_lower_bound(float max_logit, uint32_t group_index) {
  return make_sort_key(max_logit, group_index * kGroupSize + kGroupSize - 1);
}

// A sum of weights, in units of 2^-31 of the best token's weight. One weight fits in 32 bits.
using WeightSum = uint64_t;

template <class Integer>
SERVEOPS_INLINE Integer quantize_weight(float weight) {
  return static_cast<Integer>(weight * 0x1p31f + 0.5f);
}

SERVEOPS_INLINE float compute_log_weight(WeightSum weight_sum) {
  return logf(static_cast<float>(weight_sum) * 0x1p-31f);
}

}  // namespace serveops
