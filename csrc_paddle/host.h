// The Host of csrc_common/core/host.h that runs on Paddle tensors.
#pragma once

#include <cstdio>
#include <forward_list>

#include "all_ops.h"
#include "csrc_common/core/fault_text.h"
#include "csrc_common/math/float_mode.h"
#include "csrc_paddle/dense.h"
#include "csrc_paddle/types.h"

#ifdef SERVEOPS_WITH_GPU
#include "csrc_cuda/runtime/launch.h"
#include "csrc_paddle/gpu.h"
#endif

namespace serveops::paddle_binding {

#ifndef SERVEOPS_WITH_GPU
inline bool is_gpu(const phi::Place&) { return false; }

struct DeviceGuard {
  explicit DeviceGuard(const paddle::Tensor&) {}
};
#endif

inline bool is_host(const phi::Place& place) {
  return place.GetType() == phi::AllocationType::CPU ||
         place.GetType() == phi::AllocationType::GPUPINNED;
}

class RunHost {
 public:
  using Tensor = paddle::Tensor;
  using Dim = int64_t;
  using Scalar = Number;
  static constexpr bool kRuns = true;

  RunHost(Op op, const Tensor& first_input) : op_(op), place_(phi::CPUPlace()) {
    if (!first_input.is_dense_tensor() || !first_input.has_allocation() ||
        is_host(first_input.place()))
      return;
    if (first_input.place().GetType() == phi::AllocationType::UNDEFINED)
      return;  // get_contiguous_tensor rejects this tensor.
    place_ = first_input.place();
    if (!is_gpu(place_)) {
      PADDLE_THROW(common::errors::Unimplemented("%s: there is no kernel for Paddle's %s",
                                                 get_name(op), place_.DebugString()));
    }
    device_guard_.emplace(first_input);
  }

  // Copies a host `tensor` to the device. Python cannot, since a graph produces some host tensors.
  Argument view_tensor(const char* name, const Tensor& tensor) {
    const Tensor& contiguous_tensor = get_contiguous_tensor(name, tensor);
    if (contiguous_tensor.numel() == 0 || contiguous_tensor.place() == place_)
      return make_argument(name, contiguous_tensor);
    if (!is_host(contiguous_tensor.place())) {
      reject_argument(Error::kValue, op_, name, " must be on ", place_.DebugString(), ", got ",
                      contiguous_tensor.place().DebugString());
    }
    if (is_host(place_)) return make_argument(name, contiguous_tensor);
    if (is_capturing_scalars()) {
      reject_argument(Error::kValue, op_, name,
                      " must be a device tensor while a CUDA graph is captured,",
                      " got a value on the host; make the tensor before the capture");
    }
    // A copy from pinned memory is asynchronous, and the caller may reuse that memory first.
    return make_argument(
        name, retain_tensor(
                  copy_to_pageable_memory(contiguous_tensor).copy_to(place_, /*blocking=*/false)));
  }

  Argument view_contiguous_tensor(const char* name, const Tensor& tensor) {
    return view_tensor(name, tensor);
  }

  Argument view_tensor_on_cpu(const char* name, const Tensor& tensor) {
    return make_argument(name, copy_to_pageable_memory(get_contiguous_tensor(name, tensor)));
  }

  static std::vector<Dim> get_shape(const Tensor& tensor) { return tensor.shape(); }

  Tensor allocate_tensor(const std::vector<Dim>& shape, DType dtype) const {
    return allocate_tensor_on_place(shape, to_paddle_dtype(dtype));
  }

  Tensor allocate_like(const std::vector<Dim>& shape, const Tensor& like) const {
    return allocate_tensor_on_place(shape, like.dtype());
  }

  static char* get_data(const Tensor& tensor) {
    return tensor.numel() ? static_cast<char*>(const_cast<void*>(tensor.data())) : nullptr;
  }

  static Number to_number(const Scalar& scalar) { return scalar; }

  bool is_capturing_scalars() const {
#ifdef SERVEOPS_WITH_GPU
    if (is_gpu(place_)) return cuda::is_capturing(device_guard_->get_stream());
#endif
    return false;
  }

  template <class Params>
  void launch_op(const Params& params) {
#ifdef SERVEOPS_WITH_GPU
    if (is_gpu(place_)) return launch_gpu_kernels(params);
#endif
    const Fault fault = cpu::launch_op(params, run_range_serially);
    if (fault) throw_error(Error::kValue, format_fault(fault));
  }

 private:
  // Paddle provides no thread pool to a custom op.
  static void run_range_serially(int64_t item_count, int64_t, cpu::RangeBody body, void* context) {
    body(0, item_count, context);
  }

#ifdef SERVEOPS_WITH_GPU
  template <class Params>
  void launch_gpu_kernels(const Params& params) {
    const std::string warning = cuda::run_op(
        params, device_guard_->get_stream(), place_.GetDeviceId(), [&](int64_t workspace_bytes) {
          return get_data(retain_tensor(allocate_tensor({workspace_bytes}, DType::kUInt8)));
        });
    // A Predictor's thread cannot issue a Python warning.
    if (!warning.empty()) std::fprintf(stderr, "Warning: %s\n", warning.c_str());
  }
#endif

  const Tensor& retain_tensor(Tensor tensor) {
    return temporaries_.emplace_front(std::move(tensor));
  }

  // Rejects a tensor that is not dense or has no allocation.
  const Tensor& get_contiguous_tensor(const char* name, const Tensor& tensor) {
    if (tensor.defined() && !tensor.is_dense_tensor()) {
      reject_argument(Error::kType, op_, name,
                      " must be a dense tensor, got a sparse or distributed tensor");
    }
    if (!tensor.defined() || (!tensor.initialized() && tensor.numel() != 0)) {
      reject_argument(Error::kValue, op_, name, " must hold data, got a tensor that has no memory");
    }
    return tensor.numel() == 0 || tensor.is_contiguous() ? tensor
                                                         : retain_tensor(tensor.contiguous());
  }

  const Tensor& copy_to_pageable_memory(const Tensor& tensor) {
    if (tensor.numel() == 0 || tensor.is_cpu()) return tensor;
    return retain_tensor(tensor.copy_to(phi::CPUPlace(), /*blocking=*/true));
  }

  Argument make_argument(const char* name, const Tensor& tensor) const {
    const common::DDim& dims = tensor.dims();
    const int item_bytes = phi::SizeOf(tensor.dtype());
    return {op_,
            name,
            from_paddle_dtype(tensor.dtype()),
            dims.size(),
            true,
            item_bytes,
            get_data(tensor),
            dims.Get()};
  }

  Tensor allocate_tensor_on_place(const std::vector<Dim>& shape, phi::DataType dtype) const {
    expect_rank_fits(op_, shape.size());
    return create_tensor(shape, dtype, place_);
  }

  Op op_;
  phi::Place place_;
  DefaultFloatMode float_mode_;
  // Held for the whole call, since copies launch kernels too.
  std::optional<DeviceGuard> device_guard_;
  // Freed when the call returns, which is safe because the allocator orders reuse on the stream.
  std::forward_list<Tensor> temporaries_;
};

}  // namespace serveops::paddle_binding
