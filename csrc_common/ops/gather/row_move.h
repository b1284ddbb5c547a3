// Shared by the ops that copy one source row, or the fill value, to each output row.
//
// Such an op's Params has a RowMove called `move` and two functions of an output row index:
// `locate_row`, and `diagnose_row`, which is called only if `locate_row` set `is_invalid`.
#pragma once

#include "csrc_common/core/fault.h"
#include "csrc_common/core/host.h"
#include "csrc_common/math/fill.h"

namespace serveops {

// A tensor viewed as [outer, rows, bytes], with each row's bytes contiguous.
struct Rows {
  const char* data = nullptr;
  int64_t outer_stride = 0, stride = 0;  // In bytes.
  int64_t bytes = 0;
  int64_t extent = 0;  // From `data` to the end of the last row.

  SERVEOPS_INLINE int64_t get_offset(int64_t outer_index, int64_t row) const {
    // Unsigned, since an offset is computed for invalid indices too, and then discarded.
    return static_cast<uint64_t>(outer_index) * outer_stride + static_cast<uint64_t>(row) * stride;
  }
};

constexpr int64_t kNoRow = -1;

struct RowLocation {
  int64_t offset;  // In bytes from the source's start, or kNoRow for the fill.
  bool is_invalid;
};

struct RowMove {
  Rows source;
  char* out;
  int64_t row_count;  // Rows of 0 bytes are located too, so that invalid indices are reported.
  Fill fill;
};

// Returns the stride of axes [begin_axis, end_axis) flattened into one axis, or -1 if they cannot
// be flattened.
inline int64_t get_merged_stride(const Argument& argument, int begin_axis, int end_axis) {
  int64_t stride = 0, merged_size = 1;
  for (int axis = end_axis - 1; axis >= begin_axis; --axis) {
    if (argument.sizes[axis] == 1) continue;
    if (merged_size == 1) stride = argument.get_stride(axis);
    if (argument.get_stride(axis) != stride * merged_size) return -1;
    merged_size *= argument.sizes[axis];
  }
  return stride;
}

// Views `tensor` with its rows along `axis`. Copies `tensor` only if no such view exists.
template <class Host>
Rows view_rows(Host& host, Argument argument, const Tensor<Host>& tensor, int axis) {
  const int64_t item_bytes = argument.item_bytes,
                row_size = argument.multiply_sizes(axis + 1, argument.rank);
  if (argument.get_element_count() == 0)
    return {nullptr, 0, 0, static_cast<int64_t>(uint64_t(row_size) * item_bytes), 0};
  if (get_merged_stride(argument, 0, axis) < 0 ||
      (row_size > 1 && get_merged_stride(argument, axis + 1, argument.rank) != 1)) {
    argument = host.view_contiguous_tensor(argument.name, tensor);
  }
  Rows rows{argument.data, get_merged_stride(argument, 0, axis) * item_bytes,
            get_merged_stride(argument, axis, axis + 1) * item_bytes, row_size * item_bytes};
  rows.extent =
      rows.get_offset(argument.multiply_sizes(0, axis) - 1, argument.sizes[axis] - 1) + rows.bytes;
  return rows;
}

}  // namespace serveops
