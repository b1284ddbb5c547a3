// The permutation of csrc_common/math/permutation.h, a tile of columns at a time.
#pragma once

#include "csrc_ascendc/device/vector/modular_multiply.h"
#include "csrc_common/math/permutation.h"

namespace serveops::ascend {

class VectorPermutation {
 public:
  // Each scratch tensor has kGatherLanes words, and is overwritten by `permute_columns`.
  __aicore__ inline VectorPermutation(const Permutation& permutation,
                                      const Int32Tensor& mixed_scratch,
                                      const Int32Tensor& upper_scratch,
                                      const Int32Tensor& scratch_buffer)
      : permutation_(permutation),
        high_(allocate_tensor(kGatherLanes)),
        low_(allocate_zeroed_tensor(kGatherLanes)),
        mixed_(mixed_scratch),
        upper_(upper_scratch),
        scratch_buffer_(scratch_buffer),
        in_range_(kGatherLanes) {}

  // Returns the permuted columns, synchronised for the vector and the scalar unit.
  __aicore__ inline Int32Tensor permute_columns(const Philox& key, int64_t first_column,
                                                int64_t column_count) {
    if (column_count < kMinVectorColumns) {
      sync_pipes<HardEvent::V_S>();
      for (uint32_t i = 0; i < column_count; ++i) {
        uint32_t column[1] = {static_cast<uint32_t>(first_column + i)};
        permutation_.encrypt_values(column, key);
        store_column_in_range(i, column[0], key);
      }
    } else {
      encrypt_lanes(key, first_column, column_count);
      // The scalar unit cycle-walks the out-of-range results, fewer than 2^low_bits per row.
      for (int64_t i = in_range_.find_unmarked_lane(0, column_count); i < column_count;
           i = in_range_.find_unmarked_lane(i + 1, column_count)) {
        store_column_in_range(i, high_.GetValue(static_cast<uint32_t>(i)), key);
      }
    }
    sync_pipes<HardEvent::S_V>();
    return high_;
  }

 private:
  // A round takes about 70 vector instructions for any number of lanes.
  static constexpr int64_t kMinVectorColumns = 32;

  __aicore__ inline void store_column_in_range(int64_t lane, uint32_t value, const Philox& key) {
    high_.SetValue(static_cast<uint32_t>(lane),
                   static_cast<int32_t>(permutation_.walk_cycle(value, key)));
  }

  __aicore__ inline void encrypt_lanes(Philox key, int64_t first_column, int64_t column_count) {
    const VectorOps ops(column_count);
    const uint32_t low_bits = permutation_.low_bits;
    const int32_t high_count = static_cast<int32_t>(permutation_.high_count);
    ops.fill_lane_indices(low_);
    ops.add_lanes(low_, low_, static_cast<int32_t>(first_column));
    sync_pipes<HardEvent::S_V>();
    ops.shift_unsigned_right(high_, low_, low_bits);
    ops.keep_low_bits(low_, low_, low_bits);
    for (int round_index = 0; round_index < permutation_.round_count;
         ++round_index, key = Permutation::get_next_key(key)) {
      mix_lanes(ops, low_, key.x);
      ops.multiply_lanes(mixed_, mixed_, high_count);
      ops.shift_lanes_right(mixed_, mixed_, 16);
      ops.add_lanes(high_, high_, mixed_);
      ops.add_lanes(high_, high_, -high_count);
      ops.shift_lanes_right(scratch_buffer_, high_, 31);
      ops.multiply_lanes(scratch_buffer_, scratch_buffer_, -high_count);
      ops.add_lanes(high_, high_, scratch_buffer_);

      mix_lanes(ops, high_, key.y);
      ops.shift_unsigned_right(mixed_, mixed_, 16 - low_bits);
      ops.add_lanes(low_, low_, mixed_);
      ops.keep_low_bits(low_, low_, low_bits);
    }
    ops.shift_lanes_left(high_, high_, low_bits);
    ops.add_lanes(high_, high_, low_);
    ops.add_lanes(low_, high_, -static_cast<int32_t>(permutation_.size));
    ops.shift_lanes_right(low_, low_, 31);
    in_range_.mark_equal_lanes(low_, -1, column_count);
    sync_pipes<HardEvent::V_S>();
  }

  // Computes Permutation::mix_bits of each lane into `mixed_`, by long multiplication.
  __aicore__ inline void mix_lanes(const VectorOps& ops, const Int32Tensor& half_value,
                                   uint32_t key) {
    constexpr SplitConstant kFirstMultiplier = split_constant(Permutation::kFirstMultiplier);
    constexpr SplitConstant kSecondMultiplier = split_constant(Permutation::kSecondMultiplier);
    static_assert(kFirstMultiplier.is_product_in_range() &&
                  kSecondMultiplier.is_product_in_range());
    multiply_add_modulo(ops, mixed_, half_value, kFirstMultiplier, key, upper_, scratch_buffer_);

    ops.shift_unsigned_right(upper_, mixed_, 15);
    ops.compute_xor(mixed_, mixed_, upper_, scratch_buffer_);

    ops.shift_unsigned_right(upper_, mixed_, 16);
    ops.multiply_lanes(upper_, upper_, kSecondMultiplier.low);
    ops.keep_low_bits(upper_, upper_, 16);
    ops.keep_low_bits(mixed_, mixed_, 16);
    ops.multiply_lanes(scratch_buffer_, mixed_, kSecondMultiplier.low);
    ops.shift_lanes_right(scratch_buffer_, scratch_buffer_, 16);
    ops.multiply_lanes(mixed_, mixed_, kSecondMultiplier.high);
    ops.add_lanes(mixed_, mixed_, scratch_buffer_);
    ops.add_lanes(mixed_, mixed_, upper_);
    ops.keep_low_bits(mixed_, mixed_, 16);
  }

  const Permutation permutation_;
  Int32Tensor high_, low_, mixed_, upper_, scratch_buffer_;
  LaneFlags in_range_;
};

}  // namespace serveops::ascend
