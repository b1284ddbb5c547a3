// The error codes for invalid input values. AscendC has no standard library, so its kernels
// include this file without fault.h.
#pragma once

#include "csrc_common/core/op.h"
#include "csrc_common/core/portable.h"

namespace serveops {

enum class ErrorCode : uint8_t {
  kNone,
#define ERROR_CODE(name, message) name,
#include "csrc_common/core/error_codes.def"
};

SERVEOPS_INLINE uint64_t pack_fault_header(Op op, ErrorCode error_code, int64_t row) {
  return static_cast<uint64_t>(row) << 16 | static_cast<uint64_t>(op) << 8 |
         static_cast<uint64_t>(error_code);
}

}  // namespace serveops
