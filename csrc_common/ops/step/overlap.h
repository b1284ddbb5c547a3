// Checks that an argument which an op writes shares no memory with its other arguments.
#pragma once

#include <initializer_list>

#include "csrc_common/core/host.h"

namespace serveops {

// Returns the bytes that `view` spans, ignoring axes whose byte stride is a multiple of `period`.
inline int64_t get_span_bytes(const Argument& view, int64_t period) {
  int64_t span_bytes = view.item_bytes;
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t stride_bytes = view.get_stride(axis) * view.item_bytes;
    if (stride_bytes % period != 0) span_bytes += (view.sizes[axis] - 1) * stride_bytes;
  }
  return span_bytes;
}

// Returns false for views that are disjoint, or that interleave as the columns of one table do.
inline bool is_overlap_possible(const Argument& first_view, const Argument& second_view) {
  if (!first_view || !second_view || first_view.get_element_count() == 0 ||
      second_view.get_element_count() == 0)
    return false;
  const int64_t byte_distance =
      reinterpret_cast<intptr_t>(second_view.data) - reinterpret_cast<intptr_t>(first_view.data);
  const auto is_disjoint = [&](int64_t period) {
    const int64_t offset = (byte_distance % period + period) % period;
    return offset >= get_span_bytes(first_view, period) &&
           period - offset >= get_span_bytes(second_view, period);
  };
  // A period larger than any address range compares the whole spans.
  if (is_disjoint(int64_t{1} << 61)) return false;
  for (const Argument* view : {&first_view, &second_view}) {
    for (int axis = 0; axis < view->rank; ++axis) {
      const int64_t stride_bytes = view->get_stride(axis) * view->item_bytes;
      if (stride_bytes > 0 && is_disjoint(stride_bytes)) return false;
    }
  }
  return true;
}

// Kernels process slots in any order, so `written_view` must not overlap any of `other_views`.
template <class Host>
void expect_exclusive_memory(Host& host, const Argument& written_view, const Tensor<Host>& tensor,
                             std::initializer_list<Argument> other_views) {
  written_view.expect_writable_layout();
  // On Paddle, `written_view` views a copy if `tensor` is strided or on another device.
  if (written_view.get_element_count() > 0 && written_view.data != host.get_data(tensor)) {
    reject_argument(Error::kValue, written_view.op, written_view.name,
                    " is written, so it must be contiguous and on the device of token_ids, "
                    "got a strided tensor or another device");
  }
  for (const Argument& other_view : other_views) {
    if (is_overlap_possible(written_view, other_view)) {
      reject_argument(Error::kValue, written_view.op, written_view.name,
                      " is written, so it must not share memory with ", other_view.name);
    }
  }
}

}  // namespace serveops
