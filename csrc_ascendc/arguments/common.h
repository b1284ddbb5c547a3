// Building blocks of the kernels' argument structs.
//
// CANN's build parses the text of a kernel's arguments, and copies it. These structs must
// therefore be global, have no functions, and name only built-in types and each other.
#pragma once

#include <cstdint>

// A matrix split into `row_part_count` x `column_part_count` partitions, one for each core.
struct CoreGrid {
  int64_t row_count, column_count;
  int64_t granularity;  // Columns are split only at multiples of `granularity`.
  int32_t row_part_count, column_part_count;
};

// Contiguous global memory. `address` is 0 for an omitted argument or result.
struct GmArray {
  uint64_t address;
  int64_t element_count, item_bytes;
};

// A tensor seen as [outer, rows, bytes], with strides in bytes.
struct GmRows {
  GmArray memory;
  int64_t outer_stride, stride;
};

// A matrix of any strides, in elements. A value for each row is a matrix of one column.
struct GmTable {
  GmArray memory;  // From its first element to its last.
  int64_t column_count, row_stride, column_stride;
};

// The members are documented in csrc_common/ops/step/sequence_table.h.
struct GmSequences {
  GmArray memory;  // From its first element to its last.
  int64_t sequence_count, sequence_length;
  int64_t request_stride, sequence_stride, token_stride;
};

// A contiguous result whose rows come from a source, or are 16 bytes of fill repeated.
struct RowResult {
  CoreGrid grid;  // Rows by bytes.
  GmArray memory;
  uint64_t fill_low, fill_high;
};

struct FaultTarget {
  uint64_t records;  // One cache line for each core.
  int64_t op;
};

// Ids in [start, start + size) have local indices from `offset` on.
struct IdRange {
  int64_t start, size, offset;
};
