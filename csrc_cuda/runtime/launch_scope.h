// Fault records and error handling around each launch.
#pragma once

#include <mutex>
#include <string>

#include "csrc_common/core/argument.h"
#include "csrc_common/core/kernels.h"

namespace serveops::cuda {

SERVEOPS_KERNEL_API bool is_capturing(void* stream);

// Returns a mask with one bit for each device that has run an op.
SERVEOPS_KERNEL_API uint64_t get_used_devices();

// Clears the fault record and returns its message, or an empty string. Never synchronises.
SERVEOPS_KERNEL_API std::string take_fault_message();

class LaunchScope {
 public:
  // The binding's `throw_error`. It is a parameter so that the kernels link without a binding.
  using ErrorCallback = void (*)(Error error, const std::string& message);

  SERVEOPS_KERNEL_API LaunchScope(void* stream, int device, ErrorCallback throw_binding_error);

  Fault* get_record() const { return record_; }

  // Raises a CUDA error, or in strict mode this launch's fault. Returns a warning about an earlier
  // fault, or an empty string.
  SERVEOPS_KERNEL_API std::string finish_launch();

 private:
  void* stream_;
  Fault* record_;
  std::unique_lock<std::mutex> strict_lock_;
};

}  // namespace serveops::cuda
