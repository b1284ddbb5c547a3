// Loads a range of a table's row into contiguous elements of the Unified Buffer.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_ascendc/device/vector/vector_ops.h"

namespace serveops::ascend {

class StridedReader {
 public:
  // Elements have 8 bytes if `is_int64`, and otherwise 2 or 4.
  __aicore__ inline explicit StridedReader(bool is_int64)
      : stage_(allocate_tensor(kBatchSize * kBlockWords)),
        offsets_(allocate_tensor(2 * kBatchSize)) {
    const VectorOps ops(is_int64 ? 2 * kBatchSize : kBatchSize);
    ops.fill_lane_indices(offsets_);
    sync_pipes<HardEvent::S_V>();
    // A strided copy puts each element in a separate block. `offsets_` gathers their words.
    ops.shift_lanes_right(stage_, offsets_, is_int64 ? 1 : 0);
    ops.multiply_lanes(stage_, stage_, kBlockBytes - (is_int64 ? 8 : 4));
    ops.multiply_lanes(offsets_, offsets_, 4);
    ops.add_lanes(offsets_, offsets_, stage_);
  }

  // `out` is ready for the vector unit after an MTE2_V event.
  __aicore__ inline void start_read(const ByteTensor& out, const GmTable& table, int64_t row,
                                    int64_t first_column, int64_t column_count) const {
    const int64_t item_bytes = table.memory.item_bytes,
                  gap_bytes = (table.column_stride - 1) * item_bytes;
    sync_pipes<HardEvent::V_MTE2>();
    if (gap_bytes == 0)
      return copy_to_local(
          out, slice_global_array(table.memory, get_element_index(table, row, first_column)),
          {column_count * item_bytes});
    for (int64_t batch_start = 0; batch_start < column_count; batch_start += kBatchSize) {
      const int64_t batch_size = min_int64(kBatchSize, column_count - batch_start);
      const int64_t elements_per_copy = is_in_range(gap_bytes, kMaxCopyGap) ? batch_size : 1;
      for (int64_t i = 0; i < batch_size; i += elements_per_copy) {
        copy_to_local(
            stage_[i * kBlockWords],
            slice_global_array(table.memory,
                               get_element_index(table, row, first_column + batch_start + i)),
            {item_bytes, elements_per_copy, elements_per_copy > 1 ? gap_bytes : 0});
      }
      sync_pipes<HardEvent::MTE2_V>();
      if (item_bytes == 2) {
        VectorOps(batch_size)
            .gather_lanes(view_tensor_as<uint16_t>(out)[batch_start],
                          view_tensor_as<uint16_t>(stage_), offsets_);
      } else {
        VectorOps(batch_size * item_bytes / 4)
            .gather_lanes(view_tensor_as<int32_t>(out[batch_start * item_bytes]), stage_, offsets_);
      }
      sync_pipes<HardEvent::V_MTE2>();
    }
  }

  __aicore__ inline void read_row(const ByteTensor& out, const GmTable& table, int64_t row,
                                  int64_t first_column, int64_t column_count) const {
    start_read(out, table, row, first_column, column_count);
    sync_pipes<HardEvent::MTE2_V>();
  }

 private:
  static constexpr int64_t kBatchSize = 256;

  Int32Tensor stage_, offsets_;
};

}  // namespace serveops::ascend
