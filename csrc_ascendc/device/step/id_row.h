// Rows of token ids in global memory, for csrc_common/ops/step/sequences.h.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_common/ops/step/sequences.h"

namespace serveops::ascend {

struct GmIdRow {
  const GmArray& memory;
  int64_t start, stride;

  __aicore__ inline int64_t operator[](int64_t index) const {
    return read_int(memory, start + index * stride);
  }
};

__aicore__ inline GmIdRow get_id_row(const GmTable& table, int64_t row) {
  return {table.memory, row * table.row_stride, table.column_stride};
}

__aicore__ inline GmIdRow get_sequence(const GmSequences& table, int64_t request_index,
                                       int64_t sequence_index) {
  return {table.memory,
          request_index * table.request_stride + sequence_index * table.sequence_stride,
          table.token_stride};
}

}  // namespace serveops::ascend
