// The lowest logit that min_p keeps: max_logit + temperature * ln(min_p), rounded up.
//
// The other backends compute the threshold in double, so that they agree on a token at the
// boundary. Here the logarithm is computed in fixed point, to about 2^-30.
#pragma once

#include "csrc_ascendc/device/core/float_bits.h"

namespace serveops::ascend {

// A positive float as mantissa * 2^exponent, with the mantissa's leading bit at 2^23.
struct UnpackedFloat {
  uint64_t mantissa;
  int64_t exponent;

  __aicore__ inline explicit UnpackedFloat(float value) {
    const int64_t biased_exponent = max_int64(get_float_bits(value) >> 23, 1);
    const uint64_t stored_mantissa =
        get_float_bits(value) - (static_cast<uint64_t>(biased_exponent - 1) << 23);
    const int64_t shift = AscendC::ScalarCountLeadingZero(stored_mantissa) - 40;
    mantissa = stored_mantissa << shift;
    exponent = biased_exponent - 150 - shift;
  }
};

// Returns -ln(probability) in units of 2^-32, for `probability` in (0, 1].
__aicore__ inline uint64_t compute_negative_log(float probability) {
  constexpr uint64_t kLn2 = 0xB17217F8;
  const UnpackedFloat unpacked(probability);
  // Squaring a number in [1, 2) shifts the next bit out of its base-2 logarithm.
  uint64_t remainder = unpacked.mantissa << 8, fraction = 0;
  for (int32_t bit = 0; bit < 32; ++bit) {
    remainder = remainder * remainder >> 31;
    fraction = fraction << 1 | remainder >> 32;
    remainder >>= remainder >> 32;
  }
  return static_cast<uint64_t>(-23 - unpacked.exponent) * kLn2 - (fraction * kLn2 >> 32);
}

__aicore__ inline float compute_min_p_threshold(float max_logit, float temperature, float min_p) {
  if (min_p == 0) return kLowestFloat;
  const UnpackedFloat scale(temperature);
  const uint64_t logit_gap = compute_negative_log(min_p) * scale.mantissa;
  // `logit_gap` is split into an exact float and a remainder, for compensated summation.
  const int64_t dropped_bit_count = max_int64(40 - AscendC::ScalarCountLeadingZero(logit_gap), 0);
  const uint64_t leading_bits = logit_gap >> dropped_bit_count << dropped_bit_count;
  const float high_part =
      -make_float(get_float32_format().round_to_nearest(leading_bits, scale.exponent - 32));
  const float remainder = -make_float(
      get_float32_format().round_to_nearest(logit_gap - leading_bits, scale.exponent - 32));
  const float sum = max_logit + high_part, rounded_addend = sum - max_logit;
  const float rounding_error =
      (max_logit - (sum - rounded_addend)) + (high_part - rounded_addend) + remainder;
  const float threshold = sum + rounding_error;
  return threshold - sum < rounding_error ? convert_from_ordinal(convert_to_ordinal(threshold) + 1)
                                          : threshold;
}

}  // namespace serveops::ascend
