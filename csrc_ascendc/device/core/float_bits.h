// Bit-level float operations. The scalar unit has no doubles, so conversions use integers.
#pragma once

#include "csrc_ascendc/device/core/local_memory.h"

namespace serveops::ascend {

constexpr float kInfinity = __builtin_inff(), kMaxFloat = 0x1.fffffep127f,
                kLowestFloat = -kMaxFloat;

__aicore__ inline uint32_t get_float_bits(float value) {
  return __builtin_bit_cast(uint32_t, value);
}

__aicore__ inline float make_float(uint64_t bits) {
  return __builtin_bit_cast(float, static_cast<uint32_t>(bits));
}

__aicore__ inline bool is_finite(float value) {
  return value >= kLowestFloat && value <= kMaxFloat;
}
__aicore__ inline float min_float(float a, float b) { return a < b ? a : b; }
__aicore__ inline float max_float(float a, float b) { return a > b ? a : b; }

// Returns a monotonic integer that increases by one between adjacent floats. Both zeros map to 0.
__aicore__ inline int64_t convert_to_ordinal(float value) {
  const int64_t magnitude = get_float_bits(value) & 0x7fffffff;
  return get_float_bits(value) >> 31 ? -magnitude : magnitude;
}

__aicore__ inline float convert_from_ordinal(int64_t ordinal) {
  return make_float(ordinal < 0 ? 0x80000000 - ordinal : ordinal);
}

// An IEEE 754 binary format.
struct FloatFormat {
  int32_t total_bits, fraction_bits;

  __aicore__ inline int64_t get_bias() const { return (1 << (total_bits - fraction_bits - 2)) - 1; }

  __aicore__ inline uint64_t get_infinity_bits() const {
    return static_cast<uint64_t>(2 * get_bias() + 1) << fraction_bits;
  }

  // Rounds mantissa * 2^exponent to nearest, with ties to even. `mantissa` is at most 2^63.
  __aicore__ inline uint64_t round_to_nearest(uint64_t mantissa, int64_t exponent) const {
    if (mantissa == 0) return 0;
    const int64_t leading_exponent = 63 - AscendC::ScalarCountLeadingZero(mantissa) + exponent;
    const int64_t biased_exponent = max_int64(leading_exponent + get_bias(), 1);
    const int64_t dropped_bit_count = biased_exponent - get_bias() - fraction_bits - exponent;
    if (dropped_bit_count > 63) return 0;
    const uint64_t rounded_mantissa = dropped_bit_count <= 0
                                          ? mantissa << -dropped_bit_count
                                          : (mantissa + (uint64_t{1} << (dropped_bit_count - 1)) -
                                             1 + (mantissa >> dropped_bit_count & 1)) >>
                                                dropped_bit_count;
    const uint64_t rounded_bits =
        (static_cast<uint64_t>(biased_exponent - 1) << fraction_bits) + rounded_mantissa;
    return rounded_bits < get_infinity_bits() ? rounded_bits : get_infinity_bits();
  }

  __aicore__ inline uint64_t convert_bits(uint64_t source_bits,
                                          const FloatFormat& source_format) const {
    const uint64_t sign = (source_bits >> (source_format.total_bits - 1) & 1) << (total_bits - 1);
    const uint64_t magnitude = source_bits & ((uint64_t{1} << (source_format.total_bits - 1)) - 1);
    if (magnitude == source_format.get_infinity_bits()) return sign | get_infinity_bits();
    if (magnitude > source_format.get_infinity_bits())
      return get_infinity_bits() | uint64_t{1} << (fraction_bits - 1);
    const int64_t biased_exponent =
        max_int64(static_cast<int64_t>(magnitude >> source_format.fraction_bits), 1);
    const uint64_t mantissa =
        magnitude - (static_cast<uint64_t>(biased_exponent - 1) << source_format.fraction_bits);
    return sign | round_to_nearest(mantissa, biased_exponent - source_format.get_bias() -
                                                 source_format.fraction_bits);
  }
};

__aicore__ inline FloatFormat get_float32_format() { return {32, 23}; }

}  // namespace serveops::ascend
