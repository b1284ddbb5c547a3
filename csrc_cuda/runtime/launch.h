// Runs one op's CUDA kernels for a binding.
#pragma once

#include "all_ops.h"
#include "csrc_cuda/runtime/launch_scope.h"

namespace serveops::cuda {

// `allocate_workspace(workspace_bytes)` returns device memory that is valid until the op returns.
// `device` must be the current device. Returns a warning about an earlier op's fault, or an empty
// string.
template <class Params, class AllocateWorkspace>
std::string run_op(const Params& params, void* stream, int device,
                   AllocateWorkspace allocate_workspace) {
  const int64_t workspace_bytes = get_workspace_bytes(params);
  char* const workspace = workspace_bytes ? allocate_workspace(workspace_bytes) : nullptr;
  LaunchScope scope(stream, device, throw_error);
  launch_op(params, LaunchContext{stream, scope.get_record(), workspace});
  return scope.finish_launch();
}

}  // namespace serveops::cuda
