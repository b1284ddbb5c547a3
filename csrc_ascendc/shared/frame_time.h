// The times of video frames. The AI Core has no doubles, so IEEE products are made from integers.
#pragma once

#include "csrc_ascendc/arguments/positions.h"
#include "csrc_common/core/portable.h"

namespace serveops::ascend {

constexpr int kFloatBits = 24, kMaxTimeStepBits = 36;

// Returns a * b, rounded to `precision_bits` significant bits with ties to even. `a.mantissa` is
// below 2^32.
SERVEOPS_INLINE BinaryFloat compute_rounded_product(const BinaryFloat& a, const BinaryFloat& b,
                                                    int precision_bits) {
  const uint64_t low_product = a.mantissa * (b.mantissa & 0xffffffff);
  uint64_t high_word = a.mantissa * (b.mantissa >> 32) + (low_product >> 32),
           low_word = low_product & 0xffffffff;
  int64_t exponent = a.exponent + b.exponent;
  uint64_t round_bit = 0, sticky_bit = 0;
  for (; high_word >> 32 != 0 || (high_word << 32 | low_word) >> precision_bits != 0;
       high_word >>= 1, ++exponent) {
    sticky_bit |= round_bit;
    round_bit = low_word & 1;
    low_word = low_word >> 1 | (high_word & 1) << 31;
  }
  return {(high_word << 32 | low_word) + (round_bit & (sticky_bit | low_word)), exponent};
}

SERVEOPS_INLINE bool is_below_power_of_two(const BinaryFloat& value, int64_t power) {
  const int64_t exponent_gap = power - value.exponent;
  return exponent_gap >= 64 || value.mantissa >> max_int64(exponent_gap, 0) == 0;
}

class FrameTimeScale {
 public:
  // Creates the identity scale, whose time step equals the frame index.
  SERVEOPS_INLINE FrameTimeScale() {}

  // `seconds_bits` holds a float32. Both products are rounded to `precision_bits` bits.
  SERVEOPS_INLINE FrameTimeScale(uint32_t seconds_bits, const BinaryFloat& tokens_per_second,
                                 int precision_bits)
      : precision_bits_(precision_bits) {
    const int64_t biased_exponent = seconds_bits >> 23 & 0xff;
    const BinaryFloat seconds{(seconds_bits & 0x7fffff) | (biased_exponent ? 0x800000u : 0u),
                              max_int64(biased_exponent, 1) - 150};
    interval_ = compute_rounded_product(seconds, tokens_per_second, precision_bits);
    const bool is_negative = seconds_bits >> 31 != 0 && seconds.mantissa != 0;
    const bool has_overflow =
        precision_bits == kFloatBits && !is_below_power_of_two(interval_, 128);
    is_valid_ = !is_negative && biased_exponent != 0xff && !has_overflow;
  }

  // Returns -1 if `seconds_bits` is invalid or the time is at least 2^kMaxTimeStepBits.
  SERVEOPS_INLINE int64_t compute_step(int64_t frame_index) const {
    const BinaryFloat time = compute_time(frame_index);
    if (!is_valid_ || !is_below_power_of_two(time, kMaxTimeStepBits)) return -1;
    if (is_below_power_of_two(time, 0)) return 0;
    return time.exponent < 0 ? time.mantissa >> -time.exponent : time.mantissa << time.exponent;
  }

 private:
  SERVEOPS_INLINE BinaryFloat compute_time(int64_t frame_index) const {
    const BinaryFloat rounded_frame =
        compute_rounded_product({static_cast<uint64_t>(frame_index), 0}, {1, 0}, precision_bits_);
    return compute_rounded_product(rounded_frame, interval_, precision_bits_);
  }

  BinaryFloat interval_{1, 0};
  int precision_bits_ = 32;
  bool is_valid_ = true;
};

}  // namespace serveops::ascend
