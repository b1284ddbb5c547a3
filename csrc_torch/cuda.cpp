// Registers the CUDA kernels of torch.ops.serveops.
#include <ATen/cuda/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "csrc_cuda/runtime/fault_methods.h"
#include "csrc_torch/python_callbacks.h"
#include "csrc_torch/register_ops.h"

namespace serveops::torch_binding {
namespace {

struct CudaHost : DeviceHost {
  using DeviceHost::DeviceHost;

  Tensor allocate_tensor(at::IntArrayRef shape, DType dtype) const {
    return allocate_tensor_on_device(shape, to_scalar_type(dtype));
  }

  Tensor allocate_like(at::IntArrayRef shape, const Tensor& like) const {
    return allocate_tensor_on_device(shape, like.scalar_type());
  }

  // Skipping the dispatcher saves time on each result, but would hide the allocation from a
  // dispatch mode.
  Tensor allocate_tensor_on_device(at::IntArrayRef shape, at::ScalarType scalar_type) const {
    if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python))
      return at::empty(shape, make_options(scalar_type));
    return at::detail::empty_cuda(shape, scalar_type, device_, std::nullopt);
  }

  void* get_stream() const { return c10::cuda::getCurrentCUDAStream(device_.index()).stream(); }

  bool is_capturing_scalars() const {
    const c10::DeviceGuard guard(device_);
    return cuda::is_capturing(get_stream()) && !is_compiler_capturing();
  }

  template <class Params>
  void launch_op(const Params& params) {
    const c10::DeviceGuard guard(device_);
    const std::string warning =
        cuda::run_op(params, get_stream(), device_.index(), [&](int64_t workspace_bytes) {
          return get_data(
              temporaries_.emplace_back(allocate_tensor({workspace_bytes}, DType::kUInt8)));
        });
    if (!warning.empty()) emit_python_warning(warning);
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(serveops, CUDA, library) { register_ops<CudaHost, CUDA>(library); }

PyMODINIT_FUNC PyInit_serveops_torch_cuda() {
  static PyMethodDef methods[] = {
      {"set_capture_predicate", set_capture_predicate, METH_O},
      cuda::kGetUsedDevicesMethod,
      cuda::kTakeFaultMessageMethod,
      {},
  };
  return define_module("serveops_torch_cuda", methods);
}

}  // namespace serveops::torch_binding
