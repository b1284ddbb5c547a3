// A keyed permutation of [0, size) that is evaluated one element at a time.
//
// It is a Feistel network with modular addition on [0, high_count) x [0, 2^low_bits), the smallest
// such rectangle that holds `size`. A result >= `size` is encrypted again until it is in range
// (cycle walking). Addition, unlike xor, reaches odd permutations too. Every release must give the
// same results.
#pragma once

#include "csrc_common/math/philox.h"

namespace serveops {

struct Permutation {
  static constexpr uint32_t kFirstMultiplier = 0x7FEB352D, kSecondMultiplier = 0x846CA68B;

  uint32_t size, high_count;
  int low_bits, round_count;

#ifndef SERVEOPS_AICORE
  static Permutation create(int64_t size) {
    const int bit_count = size <= 2 ? 1 : 64 - __builtin_clzll(size - 1);
    const int low_bits = (bit_count + 1) / 2;
    // Each round scales the bias by about 2^(-bit_count / 2), so a small `size` needs more rounds.
    return {static_cast<uint32_t>(size), static_cast<uint32_t>(ceil_div(size, 1 << low_bits)),
            low_bits, static_cast<int>(clamp(ceil_div(64, bit_count), 4, 24))};
  }
#endif

  SERVEOPS_INLINE Philox make_key(uint64_t seed, int64_t row) const {
    return Philox::generate_block(seed, row, size);
  }

  // Returns a 16-bit hash of `half_block` and `key`. This is the Feistel round function.
  SERVEOPS_INLINE static uint32_t mix_bits(uint32_t half_block, uint32_t key) {
    const uint32_t hash = half_block * kFirstMultiplier + key;
    return (hash ^ hash >> 15) * kSecondMultiplier >> 16;
  }

  SERVEOPS_INLINE void apply_round(uint32_t& high, uint32_t& low, const Philox& key) const {
    const uint32_t sum = high + (mix_bits(low, key.x) * high_count >> 16),
                   reduced_sum = sum - high_count;
    high = reduced_sum < sum ? reduced_sum : sum;
    low = (low + (mix_bits(high, key.y) >> (16 - low_bits))) & ((1u << low_bits) - 1);
  }

  SERVEOPS_INLINE static Philox get_next_key(const Philox& key) {
    return {key.z, key.w, key.x + 0x9E3779B9u, key.y + 0xBB67AE85u};
  }

  // Applies the Feistel network once to each of `values`. A result may be >= `size`.
  template <int kValueCount>
  SERVEOPS_INLINE void encrypt_values(uint32_t (&values)[kValueCount], Philox key) const {
    uint32_t high[kValueCount], low[kValueCount];
    for (int i = 0; i < kValueCount; ++i) {
      high[i] = values[i] >> low_bits;
      low[i] = values[i] & ((1u << low_bits) - 1);
    }
    for (int round_index = 0; round_index < round_count; ++round_index, key = get_next_key(key)) {
      for (int i = 0; i < kValueCount; ++i) apply_round(high[i], low[i], key);
    }
    for (int i = 0; i < kValueCount; ++i) values[i] = high[i] << low_bits | low[i];
  }

  // Encrypts `value`, a result of `encrypt_values`, again until it is below `size`.
  SERVEOPS_INLINE uint32_t walk_cycle(uint32_t value, const Philox& key) const {
    uint32_t values[1] = {value};
    while (values[0] >= size) encrypt_values(values, key);
    return values[0];
  }
};

}  // namespace serveops
