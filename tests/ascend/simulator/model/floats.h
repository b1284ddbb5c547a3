// The 16-bit floats, and the error of the instructions whose accuracy the vendor does not state.
#pragma once

#include <cmath>

#include "tensors.h"

namespace model {

// Exp and Ln have an error of up to kMaxUlpError ulps, which is a hash of the input.
constexpr int kMaxUlpError = 4;

inline float add_ulp_error(float exact_result, float input) {
  if (!std::isnormal(exact_result)) return exact_result;
  const uint32_t hash = __builtin_bit_cast(uint32_t, input) * 0x9E3779B1 + 0xE0000000;
  const int ulp_error =
      static_cast<int>((hash >> 16) * (2 * kMaxUlpError + 1) >> 16) - kMaxUlpError;
  return __builtin_bit_cast(float, __builtin_bit_cast(int32_t, exact_result) + ulp_error);
}

// SIMULATED_FAILURE=Ln halves Ln, and imprecise_Ln adds 28 ulps of relative error.
inline float get_ln_scale() {
  return is_failure_simulated("Ln")             ? 0.5f
         : is_failure_simulated("imprecise_Ln") ? 1 + 28 * 0x1p-23f
                                                : 1;
}

// The kernels cast only small integers to half, as an intermediate type to or from uint8.
inline half convert_to_half(float value) {
  require_rule(value >= 0 && value <= 2048 && value == int(value),
               "Cast: src must be an integer in [0, 2048] when D is half, got {}", value);
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return {uint16_t(bits == 0 ? 0 : (bits >> 13) - (112 << 10))};
}

inline float convert_to_float(half value) {
  const uint32_t magnitude = value.bits & 0x7fff, rebias = magnitude >= 0x7c00 ? 224 : 112;
  const float absolute_value = magnitude < 0x400
                                   ? magnitude * 0x1p-24f
                                   : __builtin_bit_cast(float, (magnitude + (rebias << 10)) << 13);
  return value.bits >> 15 ? -absolute_value : absolute_value;
}

inline float convert_to_float(bfloat16_t value) {
  return __builtin_bit_cast(float, uint32_t{value.bits} << 16);
}

}  // namespace model
