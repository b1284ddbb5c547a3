// Strided tables of token sequences: the sequences of bias rules, and stop sequences.
#pragma once

#include "csrc_common/core/host.h"
#include "csrc_common/ops/step/sequences.h"

namespace serveops {

// A `Row` of sequences.h over memory that the kernel does not write.
struct IdRow {
  Ints ids;
  int64_t start, stride;

  SERVEOPS_INLINE int64_t operator[](int64_t index) const { return ids[start + index * stride]; }
};

// For each request, `sequence_count` sequences of `length` ids. Strides are in elements.
struct SequenceTable {
  Ints ids;
  int64_t sequence_count, length;
  int64_t request_stride, sequence_stride, token_stride;

  // `table` is [R, S, length], [S, length] for all requests, or omitted.
  static SequenceTable create(const Argument& table) {
    if (!table) return {};
    const int sequence_axis = table.rank - 2;
    return {{table.data, table.item_bytes},  table.sizes[sequence_axis],
            table.sizes[sequence_axis + 1],  sequence_axis > 0 ? table.get_stride(0) : 0,
            table.get_stride(sequence_axis), table.get_stride(sequence_axis + 1)};
  }

  SERVEOPS_INLINE IdRow get_sequence(int64_t request_index, int64_t index) const {
    return {ids, request_index * request_stride + index * sequence_stride, token_stride};
  }
};

}  // namespace serveops
