// The Host of csrc_common/core/host.h that infers shapes and dtypes for Paddle's graphs.
#pragma once

#include <vector>

#include "csrc_common/core/host.h"
#include "csrc_common/math/fill.h"
#include "csrc_paddle/types.h"

namespace serveops::paddle_binding {

// A size, or -1 until the graph runs. Inference treats any negative size as unknown, and the kernel
// rejects it.
struct Size {
  int64_t value;

  Size(int64_t size) : value(size < 0 ? -1 : size) {}
  Size operator+(int64_t addend) const { return value < 0 ? -1 : wrapping_sub(value, -addend); }
  Size operator-(int64_t subtrahend) const { return *this + -subtrahend; }
  Size operator*(Size other) const {
    int64_t product;
    return value < 0 || other.value < 0 || __builtin_mul_overflow(value, other.value, &product)
               ? -1
               : product;
  }
  Size operator/(Size other) const {
    return value < 0 || other.value <= 0 ? -1 : value / other.value;
  }
  bool operator==(const Size&) const = default;
};

// Paddle infers shapes and dtypes in separate calls, so only `shape` or `dtype` is valid at a time.
struct TensorMeta {
  std::vector<Size> shape;
  phi::DataType dtype = phi::DataType::UNDEFINED;
  bool is_rank_known = true;
};

class InferHost {
 public:
  using Tensor = TensorMeta;
  using Dim = Size;
  using Scalar = Number;
  static constexpr bool kRuns = false;

  InferHost(Op op, const Tensor&) : op_(op) {}

  Argument view_tensor(const char* name, const Tensor& tensor) const {
    return {op_, name, from_paddle_dtype(tensor.dtype), static_cast<int>(tensor.shape.size()),
            tensor.is_rank_known};
  }

  static std::vector<Dim> get_shape(const Tensor& tensor) { return tensor.shape; }

  Tensor allocate_tensor(const std::vector<Dim>& shape, DType dtype) const {
    return allocate_like(shape, {{}, to_paddle_dtype(dtype)});
  }

  Tensor allocate_like(const std::vector<Dim>& shape, const Tensor& like) const {
    expect_rank_fits(op_, shape.size());
    return {shape, like.dtype};
  }

 private:
  Op op_;
};

}  // namespace serveops::paddle_binding
