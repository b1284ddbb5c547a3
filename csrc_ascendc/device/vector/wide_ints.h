// Exact int64 vector arithmetic, on 16-bit digits in int32 lanes, so that a carry fits.
#pragma once

#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

class WideInts {
 public:
  static constexpr int32_t kTileSize = 512, kDigitCount = 4;

  // Least significant first. The last digit has the sign and any carry out of 64 bits.
  Int32Tensor digits[kDigitCount];

  __aicore__ inline WideInts() : scratch_buffer_(allocate_tensor(2 * kTileSize)) {
    for (int32_t k = 0; k < kDigitCount; ++k) digits[k] = allocate_tensor(kTileSize);
  }

  __aicore__ inline void assign_words(const Int32Tensor& low_words, const Int32Tensor& high_words,
                                      int64_t lane_count) {
    const VectorOps ops(lane_count);
    ops.keep_low_bits(digits[0], low_words, 16);
    ops.shift_unsigned_right(digits[1], low_words, 16);
    ops.keep_low_bits(digits[2], high_words, 16);
    ops.shift_lanes_right(digits[3], high_words, 16);
  }

  __aicore__ inline void assign_sum(const WideInts& other, int64_t constant, int64_t lane_count) {
    const VectorOps ops(lane_count);
    for (int32_t k = 0; k < kDigitCount; ++k, constant >>= 16) {
      const bool is_last_digit = k == kDigitCount - 1;
      ops.add_lanes(digits[k], other.digits[k],
                    static_cast<int32_t>(is_last_digit ? constant : constant & 0xffff));
      if (k > 0) ops.add_lanes(digits[k], digits[k], scratch_buffer_);
      if (is_last_digit) break;
      ops.shift_lanes_right(scratch_buffer_, digits[k], 16);
      ops.keep_low_bits(digits[k], digits[k], 16);
    }
  }

  // Writes -1 where the value is negative, and otherwise 0.
  __aicore__ inline void write_sign_mask(const Int32Tensor& out, int64_t lane_count) const {
    VectorOps(lane_count).shift_lanes_right(out, digits[kDigitCount - 1], 31);
  }

  // Writes the values as int64, and overwrites `digits`.
  __aicore__ inline void store_as_int64(const Int32Tensor& out, int64_t lane_count) {
    const VectorOps ops(lane_count);
    for (int32_t word_index = 0; word_index < 2; ++word_index) {
      ops.shift_lanes_left(digits[2 * word_index + 1], digits[2 * word_index + 1], 16);
      ops.compute_or(scratch_buffer_[word_index * kTileSize], digits[2 * word_index],
                     digits[2 * word_index + 1]);
    }
    // Word i comes from lane i / 2 of the low or the high half of `scratch_buffer_`.
    const Int32Tensor &offsets = digits[0], &half_offsets = digits[1];
    for (int32_t first_word = 0; first_word < 2 * lane_count; first_word += kTileSize) {
      const VectorOps word_ops(min_int64(kTileSize, 2 * lane_count - first_word));
      word_ops.fill_lane_indices(offsets);
      word_ops.keep_low_bits(half_offsets, offsets, 1);
      word_ops.multiply_lanes(half_offsets, half_offsets, kTileSize * 4);
      word_ops.shift_lanes_right(offsets, offsets, 1);
      word_ops.multiply_lanes(offsets, offsets, 4);
      word_ops.add_lanes(offsets, offsets, half_offsets);
      word_ops.gather_lanes(out[first_word], scratch_buffer_[first_word / 2], offsets);
    }
  }

 private:
  Int32Tensor scratch_buffer_;
};

}  // namespace serveops::ascend
