// A stub of csrc_paddle/gpu.h, with which the binding treats the plugin's device as a GPU.
#pragma once

#include "paddle/phi/api/include/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"

namespace serveops::paddle_binding {

inline bool is_gpu(const phi::Place& place) {
  return place.GetType() == phi::AllocationType::CUSTOM;
}

struct DeviceGuard {
  const paddle::Tensor& tensor;

  explicit DeviceGuard(const paddle::Tensor& device_tensor) : tensor(device_tensor) {}

  void* get_stream() const {
    auto& contexts = paddle::experimental::DeviceContextPool::Instance();
    return static_cast<const phi::CustomContext*>(contexts.Get(tensor.place()))->stream();
  }
};

}  // namespace serveops::paddle_binding
