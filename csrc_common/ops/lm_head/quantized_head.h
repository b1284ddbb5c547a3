// The int8 copy of an LM head's weight:
//
//   weight[v][j] = mean[j] + column_scale[j] * (scale[v] * codes[v][j] + error[v][j])
//
// `error` is not stored, only an upper bound on the norm of each of its rows.
#pragma once

#include <cfloat>

#include "csrc_common/core/host.h"
#include "csrc_common/math/floats.h"

namespace serveops {

constexpr int kMaxCode = 127;

// Each row of `codes` is padded with zeros to a multiple of this.
constexpr int kCodeAlignment = 64;

struct TokenStats {
  float scale;
  float error_norm;
};

struct ColumnStats {
  float mean;
  float scale;  // The RMS of the column minus `mean`, and at least FLT_MIN.
};

// Returns a normal float32 above `value`. The excess also covers a few later float32 roundings.
SERVEOPS_INLINE float round_up_to_float(double value) {
  return static_cast<float>(value * (1 + 0x1p-16) + FLT_MIN);
}

// A strided matrix of float32, float16 or bfloat16.
struct FloatMatrix {
  const char* data;
  DType dtype;
  int64_t row_count, column_count;
  int64_t row_stride, column_stride;

  static FloatMatrix create(const Argument& matrix) {
    if (max_int64(matrix.sizes[0], matrix.sizes[1]) > kMaxInt32) {
      matrix.reject_shape("fewer than 2^31 rows and columns");
    }
    expect_result_fits(matrix.op, matrix.sizes[0], matrix.sizes[1]);
    return {matrix.data,     matrix.dtype,         matrix.sizes[0],
            matrix.sizes[1], matrix.get_stride(0), matrix.get_stride(1)};
  }

  SERVEOPS_INLINE float load_element(int64_t row, int64_t column) const {
    return read_float(data, row * row_stride + column * column_stride, dtype);
  }

  SERVEOPS_INLINE int64_t get_padded_column_count() const {
    return ceil_div(column_count, kCodeAlignment) * kCodeAlignment;
  }
};

template <class Host>
Argument view_float_matrix(Host& host, const char* name, const Tensor<Host>& tensor,
                           const char* expected_shape) {
  const Argument matrix = host.view_tensor(name, tensor);
  const bool is_float = matrix.dtype >= DType::kFloat16 && matrix.dtype <= DType::kFloat32;
  return matrix.expect_dtype(is_float, "float32, float16 or bfloat16")
      .expect_rank(2, 2, expected_shape);
}

// The functions that process one row take a `ThreadGroup`, which is a CUDA block or one CPU thread:
//
//   get_index(), kCount               this thread's first column, and the step to its next
//   reduce_sum(x), reduce_max(x)      reductions of a double over the threads

}  // namespace serveops
