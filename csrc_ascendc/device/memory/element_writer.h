// Writes single elements to global memory with the copy engine, which leaves adjacent bytes intact.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"

namespace serveops::ascend {

class ElementWriter {
 public:
  __aicore__ inline ElementWriter()
      : blocks_(allocate_tensor<int64_t>(kBlockCount * kElementsPerBlock)) {}

  // Stores the low `array.item_bytes` bytes of `bits`.
  __aicore__ inline void write_element(const GmArray& array, int64_t index, int64_t bits) {
    if (used_block_count_ == kBlockCount) {
      sync_pipes<HardEvent::MTE3_S>();
      used_block_count_ = 0;
    }
    const LocalTensor<int64_t> block = blocks_[used_block_count_++ * kElementsPerBlock];
    block.SetValue(0, bits);
    sync_pipes<HardEvent::S_MTE3>();
    copy_to_global(slice_global_array(array, index), block, {array.item_bytes});
  }

  __aicore__ inline void write_element(const GmTable& table, int64_t row, int64_t column,
                                       int64_t bits) {
    write_element(table.memory, get_element_index(table, row, column), bits);
  }

 private:
  static constexpr uint32_t kBlockCount = 32, kElementsPerBlock = kBlockBytes / 8;

  LocalTensor<int64_t> blocks_;
  uint32_t used_block_count_ = 0;
};

}  // namespace serveops::ascend
