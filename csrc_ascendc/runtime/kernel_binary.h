// The kernels' device binary, embedded in this library and loaded onto one device.
//
// CANN's generated launch stubs are not used: after a failed load they do nothing and report
// success, and they allocate device memory on every launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <unordered_map>

namespace serveops::ascend {

// Every call returns an aclError, and needs the device to be current.
class KernelBinary {
 public:
  // The binary is never unloaded, since captured graphs keep its address.
  int load_kernels();

  template <class Args>
  int launch_kernel(std::string_view name, int64_t core_count, const Args& args,
                    void* stream) const {
    // CANN's build gives each kernel a last argument, which only a debug build uses.
    struct {
      Args args;
      void* overflow_status;
    } launch_args{args, nullptr};
    return launch_kernel(name, core_count, &launch_args, sizeof launch_args, stream);
  }

 private:
  int launch_kernel(std::string_view name, int64_t core_count, void* args, size_t argument_bytes,
                    void* stream) const;

  std::unordered_map<std::string_view, void*> functions_;
};

}  // namespace serveops::ascend
