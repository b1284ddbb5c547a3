// Converts an op's Params to a kernel's arguments and core count.
#pragma once

#include <acl/acl_base.h>

#include "csrc_ascendc/runtime/launch_context.h"
#include "csrc_ascendc/shared/tiling.h"
#include "csrc_common/ops/gather/row_move.h"
#include "csrc_common/ops/step/sequence_table.h"
#include "csrc_common/ops/vocab/vocab_shard.h"

// Launches the kernel `serveops_<kernel>`, and returns an aclError.
#define SERVEOPS_LAUNCH(kernel, core_count, args, context) \
  (context).kernels->launch_kernel("serveops_" #kernel, core_count, args, (context).stream)

namespace serveops::ascend {

// These costs are estimates, in bytes that a copy engine would move in the same time.
constexpr int64_t kBytesPerCore = 16 << 10;  // The minimum work for which a core is started.
constexpr int64_t kBytesPerRow = 512;        // The scalar unit's work on one row.
constexpr int64_t kBytesPerCopy = 2048;      // Loading one element with a separate copy.

// A row is split among cores at multiples of this many bytes, which any fill pattern divides.
constexpr int64_t kRowGranularity = 8 << 10;
// The granularity of a split by elements, so that even one-byte results fill 512-byte lines.
constexpr int64_t kElementGranularity = 512;

inline GmArray make_array(const void* data, int64_t element_count, int64_t item_bytes) {
  return {reinterpret_cast<uint64_t>(data), element_count, item_bytes};
}

template <class T>
GmArray make_array(const T* data, int64_t element_count) {
  return make_array(data, element_count, sizeof(T));
}

inline GmArray make_array(const Ints& ints, int64_t element_count) {
  return make_array(ints.data, element_count, ints.item_bytes);
}

// The strides are in elements.
inline GmTable make_table(const void* data, int64_t item_bytes, int64_t row_count,
                          int64_t row_stride, int64_t column_count = 1, int64_t column_stride = 0) {
  const int64_t last_index = (row_count - 1) * row_stride + (column_count - 1) * column_stride;
  const int64_t element_count = data && row_count > 0 && column_count > 0 ? last_index + 1 : 0;
  return {make_array(data, element_count, item_bytes), column_count, row_stride, column_stride};
}

inline GmSequences make_sequences(const SequenceTable& table, int64_t request_count) {
  const int64_t last_index = (request_count - 1) * table.request_stride +
                             (table.sequence_count - 1) * table.sequence_stride +
                             (table.length - 1) * table.token_stride;
  const int64_t element_count =
      request_count > 0 && table.sequence_count > 0 && table.length > 0 ? last_index + 1 : 0;
  return {make_array(table.ids, element_count),
          table.sequence_count,
          table.length,
          table.request_stride,
          table.sequence_stride,
          table.token_stride};
}

inline GmRows make_rows(const Rows& rows) {
  return {make_array(rows.data, rows.extent), rows.outer_stride, rows.stride};
}

inline FaultTarget make_fault_target(Op op, const LaunchContext& context) {
  return {reinterpret_cast<uint64_t>(context.records), static_cast<int64_t>(op)};
}

// `lookup_count` counts the rows for which the scalar unit has work.
inline RowResult make_row_result(const RowMove& move, int64_t lookup_count,
                                 const LaunchContext& context) {
  const int64_t result_bytes = move.row_count * move.source.bytes;
  const int64_t core_count = choose_core_count(result_bytes + lookup_count * kBytesPerRow,
                                               kBytesPerCore, context.core_count);
  return {plan_grid(move.row_count, move.source.bytes, kRowGranularity, core_count),
          make_array(move.out, result_bytes), move.fill.low, move.fill.high};
}

inline CoreGrid plan_element_grid(int64_t row_count, int64_t column_count, int64_t granularity,
                                  const LaunchContext& context) {
  const int64_t cost_bytes = row_count * (column_count * 16 + kBytesPerRow);
  return plan_grid(row_count, column_count, granularity,
                   choose_core_count(cost_bytes, kBytesPerCore, context.core_count));
}

// Whether loading a row of `row_length` elements for each tile of `index_count` indices is cheaper
// than one copy per index.
inline bool can_gather_on_chip(const Rows& source, int64_t row_length, int64_t index_count) {
  const int64_t item_bytes = source.bytes;
  if (item_bytes == 0 || 16 % item_bytes != 0 || source.stride != item_bytes || row_length == 0)
    return false;
  return row_length * item_bytes <=
         min_int64(index_count, get_elements_per_gather(item_bytes)) * kBytesPerCopy;
}

inline void set_id_ranges(IdRange (&ranges)[2], const VocabShard& shard) {
  ranges[0] = {shard.org_start, shard.org_size, 0};
  ranges[1] = {shard.added_start, shard.added_size, shard.added_offset};
}

}  // namespace serveops::ascend
