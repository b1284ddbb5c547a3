// Partitions the workspace of an op into arrays.
#pragma once

#include "csrc_common/core/portable.h"

namespace serveops::cuda {

// A bump allocator. With a null `workspace` it only computes `get_used_bytes`.
class WorkspaceAllocator {
 public:
  explicit WorkspaceAllocator(char* workspace) : workspace_(workspace) {}

  // Returns null if `element_count` is 0.
  template <class Element>
  Element* allocate_array(int64_t element_count) {
    char* address = workspace_ && element_count > 0 ? workspace_ + used_bytes_ : nullptr;
    used_bytes_ += ceil_div(element_count * sizeof(Element), 16) * 16;
    return reinterpret_cast<Element*>(address);
  }

  int64_t get_used_bytes() const { return used_bytes_; }

 private:
  char* workspace_;
  int64_t used_bytes_ = 0;
};

}  // namespace serveops::cuda
