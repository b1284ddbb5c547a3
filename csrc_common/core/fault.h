// The record in which a kernel reports an invalid input value.
#pragma once

#include <cstring>

#include "csrc_common/core/error_code.h"

namespace serveops {

// A Fault is 16 aligned bytes, so that a device writes it with one store. All zero means no fault.
struct alignas(16) Fault {
  uint64_t header = 0;  // The row, the op and the error code, from `pack_fault_header`.
  int64_t value = 0;

  SERVEOPS_INLINE static Fault create(Op op, ErrorCode error_code, int64_t row, int64_t value) {
    return {pack_fault_header(op, error_code, row), value};
  }

  // Creates a Fault with a float `value`, for an `error_code` whose message has the placeholder
  // {f}.
  SERVEOPS_INLINE static Fault create_with_float(Op op, ErrorCode error_code, int64_t row,
                                                 float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return create(op, error_code, row, bits);
  }

  SERVEOPS_INLINE explicit operator bool() const { return header != 0; }

  SERVEOPS_INLINE void keep_first_fault(const Fault& other) {
    if (header == 0) *this = other;
  }
};

}  // namespace serveops
