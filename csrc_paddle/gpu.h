// The code that needs a GPU build of Paddle. The tests replace this file to simulate a device.
#pragma once

#include <cuda_runtime.h>

#include "paddle/phi/api/include/tensor.h"

namespace serveops::paddle_binding {

inline bool is_gpu(const phi::Place& place) { return place.GetType() == phi::AllocationType::GPU; }

// Makes a tensor's device the current device for the guard's lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(const paddle::Tensor& tensor)
      : tensor_(tensor), device_(tensor.place().GetDeviceId()), previous_device_(device_) {
    cudaGetDevice(&previous_device_);
    if (previous_device_ != device_) cudaSetDevice(device_);
  }

  ~DeviceGuard() {
    if (previous_device_ != device_) cudaSetDevice(previous_device_);
  }

  // Tensor::stream returns the current device's stream, whichever device the tensor is on.
  void* get_stream() const { return tensor_.stream(); }

 private:
  const paddle::Tensor& tensor_;
  int device_, previous_device_;
};

}  // namespace serveops::paddle_binding
