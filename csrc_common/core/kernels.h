// Declares an op's launcher for each device. A launcher never allocates or synchronises.
#pragma once

#include "csrc_common/core/fault.h"

// Marks a function that a binding calls. It is exported only from a library of kernels alone.
#ifdef SERVEOPS_EXPORT_KERNELS
#define SERVEOPS_KERNEL_API __attribute__((visibility("default")))
#else
#define SERVEOPS_KERNEL_API
#endif

namespace serveops {

namespace cpu {

using RangeBody = void (*)(int64_t begin, int64_t end, void* context);

// Calls `body` on disjoint ranges that cover [0, item_count), each of about `grain_size` items or
// more.
using Threads = void (*)(int64_t item_count, int64_t grain_size, RangeBody body, void* context);

}  // namespace cpu

namespace cuda {

struct LaunchContext {
  void* stream;   // A cudaStream_t of the current device.
  Fault* record;  // Where a kernel reports an invalid input value.
  // `get_workspace_bytes(params)` of uninitialised, 16-byte aligned device memory.
  char* workspace;
};

// An op that needs a workspace declares an overload of this function.
template <class Params>
int64_t get_workspace_bytes(const Params&) {
  return 0;
}

}  // namespace cuda

namespace ascend {

struct LaunchContext;  // In csrc_ascendc/runtime/launch_context.h.

}  // namespace ascend

// The CPU launcher returns the first Fault, and the op's results are then unspecified. CUDA and
// Ascend kernels write the fallback output and a fault record. Ascend's launcher returns an
// aclError.
#define SERVEOPS_DECLARE_KERNELS(Params)                                                  \
  namespace cpu {                                                                         \
  SERVEOPS_KERNEL_API Fault launch_op(const Params& params, Threads threads);             \
  }                                                                                       \
  namespace cuda {                                                                        \
  SERVEOPS_KERNEL_API void launch_op(const Params& params, const LaunchContext& context); \
  }                                                                                       \
  namespace ascend {                                                                      \
  int launch_op(const Params& params, const LaunchContext& context);                      \
  }

#define SERVEOPS_DECLARE_CUDA_WORKSPACE(Params)                          \
  namespace cuda {                                                       \
  SERVEOPS_KERNEL_API int64_t get_workspace_bytes(const Params& params); \
  }

}  // namespace serveops
