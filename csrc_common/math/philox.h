// Philox4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011).
#pragma once

#include "csrc_common/core/portable.h"

namespace serveops {

struct Philox {
  uint32_t x, y, z, w;

  // Words are taken from each 64-bit argument low half first.
  SERVEOPS_INLINE static Philox generate_block(uint64_t key, uint64_t counter_low,
                                               uint64_t counter_high) {
    Philox state{static_cast<uint32_t>(counter_low), static_cast<uint32_t>(counter_low >> 32),
                 static_cast<uint32_t>(counter_high), static_cast<uint32_t>(counter_high >> 32)};
    uint32_t key_low = static_cast<uint32_t>(key), key_high = static_cast<uint32_t>(key >> 32);
    for (int round_index = 0; round_index < 10; ++round_index) {
      const uint64_t x_product = uint64_t{0xD2511F53} * state.x,
                     z_product = uint64_t{0xCD9E8D57} * state.z;
      state = {static_cast<uint32_t>(z_product >> 32) ^ state.y ^ key_low,
               static_cast<uint32_t>(z_product),
               static_cast<uint32_t>(x_product >> 32) ^ state.w ^ key_high,
               static_cast<uint32_t>(x_product)};
      key_low += 0x9E3779B9;
      key_high += 0xBB67AE85;
    }
    return state;
  }
};

}  // namespace serveops
