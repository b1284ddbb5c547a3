// Mappings from tokens to the bins of a histogram. In each, bin 0 has the highest keys, and the
// last bin has every key below the mapping's range.
#pragma once

#include "csrc_common/ops/sampling/ranking.h"

namespace serveops::cuda {

constexpr int kBinBits = 10, kBinCount = 1 << kBinBits;

// Equal intervals of the logit, for the first histogram of a row. The bin width is a power of two,
// so that the bin boundaries are exact.
class LogitBins {
 public:
  __device__ LogitBins(float min_logit, float max_logit) {
    const float min_width = fmaxf((0.5f * max_logit - 0.5f * min_logit) * (2.0f / (kBinCount - 3)),
                                  fmaxf(fabsf(max_logit) * 0x1p-20f, 0x1p-100f));
    bin_width_ = bits_to_float((float_to_bits(min_width) + 0x7fffff) & 0x7f800000);
    negated_inverse_width_ = -bits_to_float((254 << 23) - float_to_bits(bin_width_));
    quantized_max_logit_ = quantize_logit(max_logit);
  }

  // `logit` must not exceed `max_logit`.
  __device__ uint32_t get_bin(float logit) const {
    return float_to_bits(fminf(quantize_logit(logit), quantized_max_logit_ + (kBinCount - 1))) -
           float_to_bits(quantized_max_logit_);
  }

  __device__ Key get_highest_key(uint32_t bin) const {
    return make_sort_key((quantized_max_logit_ - kRoundingBias + bin) * -bin_width_, 0);
  }

 private:
  static constexpr float kRoundingBias = 0x1.8p23f;  // Adding it rounds a float to an integer.

  __device__ float quantize_logit(float logit) const {
    return __fmaf_rd(logit, negated_inverse_width_, kRoundingBias);
  }

  float bin_width_, negated_inverse_width_, quantized_max_logit_;
};

// Equal intervals of the sort key. Repeated histograms separate any keys, tied logits included.
class KeyBins {
 public:
  __device__ KeyBins(Key min_key, Key max_key, int min_shift = 0) : max_key_(max_key) {
    shift_ = max(65 - kBinBits - __clzll(max_key - min_key), min_shift);
  }

  // Creates bins for tokens that mostly equal `logit`. No group of ids is split between two bins.
  __device__ static KeyBins create_for_ties(float logit, uint32_t group_count) {
    return {make_sort_key(logit, group_count * kGroupSize), make_sort_key(logit, 0),
            __ffs(kGroupSize) - 1};
  }

  __device__ uint32_t get_bin(float logit, uint32_t id) const {
    const Key key = make_sort_key(logit, id);
    return key > max_key_ ? 0 : min(((max_key_ - key) >> shift_) + 1, Key{kBinCount - 1});
  }

  __device__ Key get_highest_key(uint32_t bin) const {
    return bin == 0 ? ~Key{0} : max_key_ - (Key{bin - 1} << shift_);
  }

 private:
  Key max_key_;
  int shift_;
};

// A histogram of KeyBins leaves 2^-9 of the key range, so any search ends within kMaxRefinements.
constexpr int kMaxRefinements = 64 / (kBinBits - 1) + 2;

struct Bins {
  bool is_by_logit;
  LogitBins by_logit;
  KeyBins by_key;

  __device__ uint32_t get_bin(float logit, uint32_t id) const {
    return is_by_logit ? by_logit.get_bin(logit) : by_key.get_bin(logit, id);
  }
  __device__ Key get_highest_key(uint32_t bin) const {
    return is_by_logit ? by_logit.get_highest_key(bin) : by_key.get_highest_key(bin);
  }
};

}  // namespace serveops::cuda
