// Integer helpers that compile for the host, for CUDA and for AscendC.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SERVEOPS_INLINE __host__ __device__ __forceinline__
#elif defined(SERVEOPS_AICORE)
#define SERVEOPS_INLINE __aicore__ inline
#else
#define SERVEOPS_INLINE inline __attribute__((always_inline))
#endif

#define SERVEOPS_EXPORT extern "C" __attribute__((visibility("default")))

namespace serveops {

constexpr int64_t kMaxInt32 = 0x7fffffff;

SERVEOPS_INLINE constexpr int64_t min_int64(int64_t a, int64_t b) { return a < b ? a : b; }
SERVEOPS_INLINE constexpr int64_t max_int64(int64_t a, int64_t b) { return a > b ? a : b; }
SERVEOPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

SERVEOPS_INLINE constexpr int64_t clamp(int64_t value, int64_t min_value, int64_t max_value) {
  return min_int64(max_int64(value, min_value), max_value);
}

// Whether 0 <= value < limit.
SERVEOPS_INLINE constexpr bool is_in_range(int64_t value, int64_t limit) {
  return static_cast<uint64_t>(value) < static_cast<uint64_t>(limit);
}

// Returns `a - b` modulo 2^64, for unchecked data on which signed overflow would be undefined.
SERVEOPS_INLINE constexpr int64_t wrapping_sub(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
}

#ifndef SERVEOPS_AICORE
// Divides any non-negative int64 by a fixed number with one multiplication.
struct Divider {
  int64_t divisor;
  uint64_t multiplier;
  int shift;

  // No kernel divides by an empty dimension, so a `size` of 0 is treated as 1.
  static Divider create(int64_t size) {
    const uint64_t divisor = max_int64(size, 1);
    const int shift = divisor == 1 ? 0 : 64 - __builtin_clzll(divisor - 1);
    const unsigned __int128 excess = (uint64_t{1} << shift) - divisor;
    return {max_int64(size, 1), static_cast<uint64_t>((excess << 64) / divisor) + 1, shift};
  }

  SERVEOPS_INLINE int64_t compute_quotient(int64_t dividend) const {
    const uint64_t unsigned_dividend = dividend;
#ifdef __CUDA_ARCH__
    const uint64_t product_high = __umul64hi(unsigned_dividend, multiplier);
#else
    const uint64_t product_high =
        static_cast<unsigned __int128>(unsigned_dividend) * multiplier >> 64;
#endif
    return (product_high + unsigned_dividend) >> shift;
  }
};
#endif

}  // namespace serveops
