// Double-buffered queues between global memory and the vector unit.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"

namespace serveops::ascend {

constexpr uint8_t kDoubleBuffer = 2;

// A double-buffered queue from global memory to the vector unit.
class InputQueue {
 public:
  __aicore__ inline explicit InputQueue(int64_t tile_bytes) {
    GetTPipePtr()->InitBuffer(queue_, kDoubleBuffer, static_cast<uint32_t>(tile_bytes));
  }

  // Returns a tensor in which the loaded data starts at `byte_offset`.
  __aicore__ inline ByteTensor load_tile(const GlobalBytes& source, int64_t byte_count,
                                         uint32_t byte_offset = 0) {
    const ByteTensor tile = queue_.AllocTensor<uint8_t>();
    copy_to_local(tile[byte_offset], source, {byte_count});
    queue_.EnQue(tile);
    return queue_.DeQue<uint8_t>();
  }

  __aicore__ inline void free_tile(ByteTensor tile) { queue_.FreeTensor(tile); }

 private:
  AscendC::TQue<TPosition::VECIN, 1> queue_;
};

// A double-buffered queue from the vector unit to global memory.
class OutputQueue {
 public:
  __aicore__ inline explicit OutputQueue(int64_t tile_bytes) {
    GetTPipePtr()->InitBuffer(queue_, kDoubleBuffer, static_cast<uint32_t>(tile_bytes));
  }

  __aicore__ inline Int32Tensor allocate_tile() { return queue_.AllocTensor<int32_t>(); }

  __aicore__ inline void store_tile(const Int32Tensor& tile, const GlobalBytes& destination,
                                    CopyShape shape) {
    const Int32Tensor enqueued_tile = enqueue_tile(tile);
    copy_to_global(destination, enqueued_tile, shape);
    free_tile(enqueued_tile);
  }

  // To copy one tile several times, issue the copies between `enqueue_tile` and `free_tile`.
  __aicore__ inline Int32Tensor enqueue_tile(const Int32Tensor& tile) {
    queue_.EnQue(tile);
    return queue_.DeQue<int32_t>();
  }

  __aicore__ inline void free_tile(Int32Tensor tile) { queue_.FreeTensor(tile); }

 private:
  AscendC::TQue<TPosition::VECOUT, 1> queue_;
};

}  // namespace serveops::ascend
