// Scalar reads of global memory, and copies between it and the Unified Buffer.
#pragma once

#include "csrc_ascendc/device/core/local_memory.h"

namespace serveops::ascend {

using GlobalBytes = GlobalTensor<uint8_t>;

// The largest gap, in bytes, between the blocks of a strided copy.
constexpr int64_t kMaxCopyGap = 0xffffffff;

template <class T = uint8_t>
__aicore__ inline GlobalTensor<T> view_global_tensor(const GmArray& array) {
  GlobalTensor<T> tensor;
  tensor.SetGlobalBuffer(reinterpret_cast<__gm__ T*>(array.address),
                         array.element_count * array.item_bytes / sizeof(T));
  return tensor;
}

// Returns the memory of `array` from element `index` on.
__aicore__ inline GlobalBytes slice_global_array(const GmArray& array, int64_t index) {
  return view_global_tensor(array)[index * array.item_bytes];
}

// Reads an element with the scalar unit. The scalar cache is not coherent within a launch, so the
// current launch must not write the element. An earlier launch may: the cache is invalidated
// between kernels.
__aicore__ inline int64_t read_int(const GmArray& array, int64_t index) {
  if (array.item_bytes == 8) return view_global_tensor<int64_t>(array).GetValue(index);
  return view_global_tensor<int32_t>(array).GetValue(index);
}

__aicore__ inline int64_t get_element_index(const GmTable& table, int64_t row, int64_t column = 0) {
  return row * table.row_stride + column * table.column_stride;
}

__aicore__ inline int64_t read_int(const GmTable& table, int64_t row, int64_t column = 0) {
  return read_int(table.memory, get_element_index(table, row, column));
}

// The blocks of a copy are `gap_bytes` apart in global memory, and each is aligned to 32 bytes in
// the Unified Buffer.
struct CopyShape {
  int64_t block_bytes;
  int64_t block_count = 1, gap_bytes = 0;
};

template <class T>
__aicore__ inline void copy_to_local(const LocalTensor<T>& destination, const GlobalBytes& source,
                                     CopyShape shape) {
  const AscendC::DataCopyExtParams params{static_cast<uint16_t>(shape.block_count),
                                          static_cast<uint32_t>(shape.block_bytes),
                                          static_cast<uint32_t>(shape.gap_bytes), 0, 0};
  AscendC::DataCopyPad(view_tensor_as<uint8_t>(destination), source, params,
                       AscendC::DataCopyPadExtParams<uint8_t>{false, 0, 0, 0});
}

template <class T>
__aicore__ inline void copy_to_global(const GlobalBytes& destination, const LocalTensor<T>& source,
                                      CopyShape shape) {
  const AscendC::DataCopyExtParams params{static_cast<uint16_t>(shape.block_count),
                                          static_cast<uint32_t>(shape.block_bytes), 0,
                                          static_cast<uint32_t>(shape.gap_bytes), 0};
  AscendC::DataCopyPad(destination, view_tensor_as<uint8_t>(source), params);
}

}  // namespace serveops::ascend
