// The state that the torch binding passes to a launcher.
#pragma once

#include "csrc_ascendc/runtime/kernel_binary.h"

namespace serveops {
struct SampleParams;
struct SamplingMaskParams;
struct TopLogprobsParams;
}  // namespace serveops

namespace serveops::ascend {

struct LaunchContext {
  const KernelBinary* kernels;
  void* stream;        // An aclrtStream of the current device.
  void* records;       // Device memory: a cache line for each core, which starts with a Fault.
  int64_t core_count;  // Vector cores.
  char* workspace;     // `get_workspace_bytes(params)` of uninitialised device memory.
};

template <class Params>
int64_t get_workspace_bytes(const Params&) {
  return 0;
}
int64_t get_workspace_bytes(const SampleParams& params);
int64_t get_workspace_bytes(const SamplingMaskParams& params);
int64_t get_workspace_bytes(const TopLogprobsParams& params);

}  // namespace serveops::ascend
