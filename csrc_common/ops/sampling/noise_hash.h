// The seed rule and the hash behind the Gumbel noise of `sample`. AscendC includes this file, so it
// uses no standard library. serveops/reference/gumbel_max.py is the same in NumPy.
#pragma once

#include "csrc_common/math/philox.h"

namespace serveops {

// Returns the seed of request `request_index` when one scalar `seed` serves the batch. The offset
// is SplitMix64's finaliser, a bijection that maps 0 to 0, so nearby values of `seed` give disjoint
// row seeds.
SERVEOPS_INLINE uint64_t derive_row_seed(uint64_t seed, uint64_t request_index) {
  request_index = (request_index ^ request_index >> 30) * 0xBF58476D1CE4E5B9;
  request_index = (request_index ^ request_index >> 27) * 0x94D049BB133111EB;
  return seed + (request_index ^ request_index >> 31);
}

// Maps each token id to 31 random bits, for one seed and step.
struct NoiseHash {
  static constexpr uint32_t kFirstMultiplier = 0x9E3779B1, kSecondMultiplier = 0x7FEB352D,
                            kThirdMultiplier = 0x846CA68B;

  uint32_t offset, mask;

  SERVEOPS_INLINE static NoiseHash create(uint64_t seed, uint64_t step) {
    const Philox words = Philox::generate_block(0, seed, step);
    return {words.x, words.y};
  }

  // Returns a uniformly distributed odd number. A smaller hash gives the token more noise.
  SERVEOPS_INLINE uint32_t hash_token(uint32_t id) const {
    uint32_t x = (id + offset) * kFirstMultiplier;
    x = (x ^ x >> 16 ^ mask) * kSecondMultiplier;
    return ((x ^ x >> 15) | 1) * kThirdMultiplier;
  }
};

}  // namespace serveops
