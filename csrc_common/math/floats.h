// Reads and writes float32, float16 and bfloat16 elements as float32.
#pragma once

#include <cmath>
#include <cstring>

#include "csrc_common/core/dtype.h"
#include "csrc_common/core/portable.h"

namespace serveops {

SERVEOPS_INLINE uint32_t float_to_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

SERVEOPS_INLINE float bits_to_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// A fused multiply-add would round differently from the other backends. The CPU kernels are
// compiled with -ffp-contract=off.
SERVEOPS_INLINE float multiply_unfused(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

SERVEOPS_INLINE float from_bfloat16(uint16_t bits) { return bits_to_float(uint32_t{bits} << 16); }

SERVEOPS_INLINE float from_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  // Masks replace branches, so that the compiler vectorises a loop of conversions.
  const int32_t magnitude = bits & 0x7fff;
  const uint32_t subnormal_mask = -uint32_t{magnitude < 0x400},
                 special_mask = -uint32_t{magnitude >= 0x7c00};
  const uint32_t normal = ((magnitude << 13) + (112 << 23)) | (special_mask & 0x7f800000);
  const uint32_t subnormal = float_to_bits(static_cast<float>(magnitude) * 0x1p-24f);
  return bits_to_float((bits & 0x8000u) << 16 | (normal & ~subnormal_mask) |
                       (subnormal & subnormal_mask));
#endif
}

// to_bfloat16 and to_float16 round to nearest, ties to even.

SERVEOPS_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = float_to_bits(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

SERVEOPS_INLINE uint16_t to_float16(float value) {
  const uint32_t sign = float_to_bits(value) >> 16 & 0x8000,
                 magnitude = float_to_bits(value) & 0x7fffffff;
  if (value != value) return 0x7e00;
  if (magnitude >= float_to_bits(65520.0f)) return sign | 0x7c00;
  // The ulp of 0.5f equals the spacing of float16 subnormals, so the addition rounds.
  if (magnitude < float_to_bits(0x1p-14f))
    return sign | (float_to_bits(bits_to_float(magnitude) + 0.5f) & 0x7ff);
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

SERVEOPS_INLINE float read_float(const void* data, int64_t index, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? from_float16(bits) : from_bfloat16(bits);
}

SERVEOPS_INLINE void write_float(void* data, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] =
        dtype == DType::kFloat16 ? to_float16(value) : to_bfloat16(value);
  }
}

}  // namespace serveops
