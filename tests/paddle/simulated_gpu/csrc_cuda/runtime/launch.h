// Replaces the CUDA kernels with the CPU kernels, which can read the simulated device's memory.
#pragma once

#include <cstring>
#include <utility>

#include "all_ops.h"
#include "csrc_common/core/fault_text.h"
#include "csrc_common/core/strict_mode.h"

namespace serveops::cuda {

inline void* last_stream;
inline int last_device;
inline bool capturing;
inline Fault record;

// The tests call these three through ctypes.
SERVEOPS_EXPORT __attribute__((used)) inline void* get_last_stream() { return last_stream; }
SERVEOPS_EXPORT __attribute__((used)) inline int get_last_device() { return last_device; }
SERVEOPS_EXPORT __attribute__((used)) inline void set_capturing(bool value) { capturing = value; }

inline uint64_t get_used_devices() { return 0; }

inline std::string take_fault_message() {
  return record ? format_fault(std::exchange(record, {})) : "";
}

inline bool is_capturing(void*) { return capturing; }

template <class Params, class AllocateWorkspace>
std::string run_op(const Params& params, void* stream, int device,
                   AllocateWorkspace allocate_workspace) {
  last_stream = stream;
  last_device = device;
  memset(allocate_workspace(64), 0, 64);
  const auto run_serially = [](int64_t count, int64_t, cpu::RangeBody body, void* context) {
    body(0, count, context);
  };
  record.keep_first_fault(cpu::launch_op(params, run_serially));
  if (record && is_strict_mode()) throw_error(Error::kValue, take_fault_message());
  return record ? format_fault(record) : "";
}

}  // namespace serveops::cuda
