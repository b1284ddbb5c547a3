// The Host of csrc_common/core/host.h for torch tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "csrc_common/core/host.h"
#include "csrc_common/math/fill.h"
#include "csrc_common/math/float_mode.h"

namespace serveops {

// Each library has one binding file, and so one definition.
void throw_error(Error error, const std::string& message) {
  TORCH_CHECK_TYPE(error != Error::kType, message);
  TORCH_CHECK(error != Error::kRuntime, message);
  TORCH_CHECK_VALUE(false, message);
}

namespace torch_binding {

#define SERVEOPS_FOR_EACH_DTYPE(X)     \
  X(Bool, kBool);                      \
  X(Char, kInt8);                      \
  X(Short, kInt16);                    \
  X(Int, kInt32);                      \
  X(Long, kInt64);                     \
  X(Byte, kUInt8);                     \
  X(UInt16, kUInt16);                  \
  X(UInt32, kUInt32);                  \
  X(UInt64, kUInt64);                  \
  X(Half, kFloat16);                   \
  X(BFloat16, kBFloat16);              \
  X(Float, kFloat32);                  \
  X(Double, kFloat64);                 \
  X(Float8_e4m3fn, kFloat8E4M3FN);     \
  X(Float8_e4m3fnuz, kFloat8E4M3FNUZ); \
  X(Float8_e5m2, kFloat8E5M2);         \
  X(Float8_e5m2fnuz, kFloat8E5M2FNUZ); \
  X(Float8_e8m0fnu, kFloat8E8M0FNU);   \
  X(ComplexHalf, kComplex32);          \
  X(ComplexFloat, kComplex64);         \
  X(ComplexDouble, kComplex128)

// Matches by name the dtypes that torch 2.10 has no enumerator for.
inline DType find_dtype_by_name(at::ScalarType type) {
  const std::string_view name = c10::toString(type);
  if (name == "Float8_e5m3fnu") return DType::kFloat8E5M3FNU;
  return name == "BComplex32" ? DType::kBComplex32 : DType::kOpaque;
}

inline DType to_dtype(at::ScalarType type) {
#define SERVEOPS_CASE(torch_name, serveops_name) \
  case at::ScalarType::torch_name:               \
    return DType::serveops_name
  switch (type) {
    SERVEOPS_FOR_EACH_DTYPE(SERVEOPS_CASE);
    default:
      return find_dtype_by_name(type);
  }
#undef SERVEOPS_CASE
}

inline at::ScalarType to_scalar_type(DType dtype) {
#define SERVEOPS_CASE(torch_name, serveops_name) \
  case DType::serveops_name:                     \
    return at::ScalarType::torch_name
  switch (dtype) {
    SERVEOPS_FOR_EACH_DTYPE(SERVEOPS_CASE);
    default:
      return at::ScalarType::Undefined;
  }
#undef SERVEOPS_CASE
}

// Infers shapes, for meta and fake tensors.
class MetaHost {
 public:
  using Tensor = at::Tensor;
  using Dim = c10::SymInt;
  using Scalar = at::Scalar;
  static constexpr bool kRuns = false;

  MetaHost(Op op, const Tensor& like) : op_(op), device_(like.device()) {}

  Argument view_tensor(const char* name, const Tensor& tensor) const {
    if (tensor.device() != device_) {
      reject_argument(Error::kValue, op_, name, " must be on ", device_.str(), ", got ",
                      tensor.device().str());
    }
    return {op_, name, to_dtype(tensor.scalar_type()), static_cast<int>(tensor.dim())};
  }

  static std::vector<Dim> get_shape(const Tensor& tensor) { return tensor.sym_sizes().vec(); }

  Tensor allocate_tensor(c10::SymIntArrayRef shape, DType dtype) const {
    return at::empty_symint(shape, make_options(to_scalar_type(dtype)));
  }

  Tensor allocate_like(c10::SymIntArrayRef shape, const Tensor& like) const {
    return at::empty_symint(shape, make_options(like.scalar_type()));
  }

 protected:
  at::TensorOptions make_options(at::ScalarType type) const {
    return at::TensorOptions(device_).dtype(type);
  }

  Op op_;
  at::Device device_;
  DefaultFloatMode float_mode_;
};

// The base of each device's Host, which adds `launch_op`.
class DeviceHost : protected MetaHost {
 public:
  using MetaHost::MetaHost;
  using MetaHost::Scalar;
  using MetaHost::Tensor;
  using Dim = int64_t;
  static constexpr bool kRuns = true;

  Argument view_tensor(const char* name, const Tensor& tensor) const {
    return attach_memory(MetaHost::view_tensor(name, tensor), tensor);
  }

  Argument view_contiguous_tensor(const char* name, const Tensor& tensor) {
    return view_tensor(name, temporaries_.emplace_back(tensor.contiguous()));
  }

  Argument view_tensor_on_cpu(const char* name, const Tensor& tensor) {
    return attach_memory(MetaHost::view_tensor(name, tensor),
                         temporaries_.emplace_back(tensor.contiguous().cpu()));
  }

  static std::vector<Dim> get_shape(const Tensor& tensor) { return tensor.sizes().vec(); }

  Tensor allocate_tensor(at::IntArrayRef shape, DType dtype) const {
    return at::empty(shape, make_options(to_scalar_type(dtype)));
  }

  Tensor allocate_like(at::IntArrayRef shape, const Tensor& like) const {
    return at::empty(shape, make_options(like.scalar_type()));
  }

  static char* get_data(const Tensor& tensor) {
    return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
  }

  static bool is_capturing_scalars() { return false; }

  static Number to_number(const Scalar& scalar) {
    if (scalar.type() == at::kUInt64) return {static_cast<long double>(scalar.toUInt64()), 0};
    if (scalar.isIntegral(/*includeBool=*/true))
      return {static_cast<long double>(scalar.toLong()), 0};
    const c10::complex<double> value = scalar.toComplexDouble();
    return {value.real(), value.imag()};
  }

 protected:
  // Freed when the call returns, which is safe because the allocator orders reuse on the stream.
  std::vector<Tensor> temporaries_;

 private:
  static Argument attach_memory(Argument argument, const Tensor& tensor) {
    argument.item_bytes = tensor.element_size();
    argument.data = get_data(tensor);
    argument.sizes = tensor.sizes().data();
    argument.strides = tensor.is_contiguous() ? nullptr : tensor.strides().data();
    return argument;
  }
};

}  // namespace torch_binding
}  // namespace serveops
