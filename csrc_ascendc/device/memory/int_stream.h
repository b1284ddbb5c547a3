// Writes consecutive elements of an integer result, whole tiles at a time.
//
// A scalar store to global memory would write back a whole cache line, over another core's results.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

template <class T>
class IntStream {
 public:
  __aicore__ inline IntStream() : tile_(allocate_tensor<T>(kTileSize)) {}

  // If `array.address` is 0, the output is not requested and appends do nothing.
  __aicore__ inline void open_output(const GmArray& array, int64_t first_index) {
    array_ = array;
    next_index_ = first_index;
  }

  __aicore__ inline void append_value(int64_t value) {
    if (array_.address == 0) return;
    ensure_capacity();
    tile_.SetValue(buffered_count_++, static_cast<T>(value));
  }

  // The vector unit writes whole blocks and the scalar unit the ends, so they never share a block.
  __aicore__ inline void append_repeated_value(int64_t value, int64_t repeat_count) {
    while (array_.address != 0 && repeat_count > 0) {
      if (buffered_count_ % kBlockWords != 0 || repeat_count < kBlockWords) {
        append_value(value);
        --repeat_count;
        continue;
      }
      ensure_capacity();
      const int64_t word_count =
          min_int64(repeat_count - repeat_count % kBlockWords, kTileSize - buffered_count_);
      VectorOps(word_count).fill_lanes(tile_[buffered_count_], static_cast<T>(value));
      buffered_count_ += static_cast<uint32_t>(word_count);
      repeat_count -= word_count;
    }
  }

  __aicore__ inline void flush_values() {
    if (buffered_count_ == 0) return;
    sync_pipes<HardEvent::S_MTE3>();
    sync_pipes<HardEvent::V_MTE3>();
    copy_to_global(slice_global_array(array_, next_index_), tile_,
                   {buffered_count_ * array_.item_bytes});
    next_index_ += buffered_count_;
    buffered_count_ = 0;
    is_copy_pending_ = true;
  }

 private:
  static constexpr uint32_t kTileSize = 2048;

  __aicore__ inline void ensure_capacity() {
    if (buffered_count_ == kTileSize) flush_values();
    if (!is_copy_pending_) return;
    sync_pipes<HardEvent::MTE3_S>();
    sync_pipes<HardEvent::MTE3_V>();
    is_copy_pending_ = false;
  }

  LocalTensor<T> tile_;
  GmArray array_{};
  int64_t next_index_ = 0;
  uint32_t buffered_count_ = 0;
  bool is_copy_pending_ = false;
};

}  // namespace serveops::ascend
