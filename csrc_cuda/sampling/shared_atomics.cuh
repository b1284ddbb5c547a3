#pragma once

#include <cstdint>

namespace serveops::cuda {

// Adds `addend` to the 64-bit sum whose halves are `low_word` and `high_word`. Shared memory has no
// fast 64-bit atomic addition. The sum is complete after the next barrier.
__device__ __forceinline__ void add_to_shared_sum(uint32_t& low_word, uint32_t& high_word,
                                                  uint64_t addend) {
  const uint32_t low_addend = addend, carry = atomicAdd(&low_word, low_addend) > ~low_addend;
  if (const uint32_t high_addend = (addend >> 32) + carry) atomicAdd(&high_word, high_addend);
}

}  // namespace serveops::cuda
