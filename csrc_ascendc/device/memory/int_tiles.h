// Loads integers of any width for the vector unit, which has no 64-bit arithmetic.
#pragma once

#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

class IntTiles {
 public:
  // Replaces a value outside int32. It is neither an id nor the padding -1.
  static constexpr int32_t kOutOfRangeId = -2;

  Int32Tensor low, high;  // The two words of each value.

  __aicore__ inline explicit IntTiles(int64_t tile_size)
      : low(allocate_zeroed_tensor(tile_size)),
        high(allocate_zeroed_tensor(tile_size)),
        input_queue_(8 * tile_size) {}

  __aicore__ inline void load_words(const GmArray& array, int64_t first_index,
                                    int64_t element_count) {
    read_tile(array, first_index, element_count);
    if (array.item_bytes != 8) VectorOps(element_count).shift_lanes_right(high, low, 31);
  }

  // Writes the values to `low`, and overwrites `high`.
  __aicore__ inline void load_int32_values(const GmArray& array, int64_t first_index,
                                           int64_t element_count,
                                           const Int32Tensor& scratch_buffer) {
    read_tile(array, first_index, element_count);
    if (array.item_bytes == 8) narrow_to_int32(low, high, scratch_buffer, element_count);
  }

  // Combines the words `low` and `high` of each value into an int32 in `low`.
  __aicore__ inline static void narrow_to_int32(const Int32Tensor& low, const Int32Tensor& high,
                                                const Int32Tensor& scratch_buffer,
                                                int64_t element_count) {
    // A value fits if its high word only extends the sign of the low one.
    const VectorOps ops(element_count);
    ops.shift_lanes_right(scratch_buffer, low, 31);
    ops.clamp_lanes(high, high, -2, 1);
    ops.subtract_lanes(high, high, scratch_buffer);
    ops.flag_nonzero_lanes(high, high);
    ops.multiply_lanes(scratch_buffer, low, high);
    ops.subtract_lanes(low, low, scratch_buffer);
    ops.multiply_lanes(high, high, int32_t{kOutOfRangeId});
    ops.add_lanes(low, low, high);
  }

 private:
  __aicore__ inline void read_tile(const GmArray& array, int64_t first_index,
                                   int64_t element_count) {
    const VectorOps ops(element_count);
    const ByteTensor tile = input_queue_.load_tile(slice_global_array(array, first_index),
                                                   element_count * array.item_bytes);
    if (array.item_bytes == 8) {
      ops.split_words(low, high, view_tensor_as<int32_t>(tile));
    } else if (array.item_bytes == 4) {
      ops.copy_lanes(low, view_tensor_as<int32_t>(tile));
    } else if (array.item_bytes == 2) {
      ops.cast_lanes(view_tensor_as<float>(high), view_tensor_as<int16_t>(tile));
      ops.cast_lanes(low, view_tensor_as<float>(high), AscendC::RoundMode::CAST_RINT);
    } else {
      ops.cast_lanes(view_tensor_as<half>(high), tile);
      ops.cast_lanes(low, view_tensor_as<half>(high), AscendC::RoundMode::CAST_RINT);
    }
    input_queue_.free_tile(tile);
  }

  InputQueue input_queue_;
};

}  // namespace serveops::ascend
