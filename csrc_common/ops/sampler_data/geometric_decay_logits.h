#pragma once

#include <cstring>

#include "csrc_common/core/host.h"

namespace serveops {

struct GeometricDecayParams {
  float* out;
  int64_t row_count, column_count;
  int64_t num_large;
  float large_value;

  SERVEOPS_INLINE int64_t get_first_zero_column() const { return max_int64(num_large, 128); }

  SERVEOPS_INLINE float get_value(int64_t column) const {
    if (column >= get_first_zero_column()) return 0;
    if (column < num_large) return large_value + static_cast<float>(column) / 10.0f;
    // 10 / 2^column, by lowering the exponent of 10.
    const uint32_t bits = 0x41200000u - (static_cast<uint32_t>(column) << 23);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
};
SERVEOPS_DECLARE_KERNELS(GeometricDecayParams)

template <class Host>
Tensor<Host> geometric_decay_logits(const Tensor<Host>& like, Dim<Host> batch_size,
                                    Dim<Host> vocab_size, Dim<Host> num_large, double large_value) {
  constexpr Op op = Op::geometric_decay_logits;
  Host host(op, like);
  if constexpr (Host::kRuns) {
    expect_between(op, "batch_size", batch_size, 0, kMaxElements);
    expect_between(op, "vocab_size", vocab_size, 0, kMaxElements);
    expect_between(op, "num_large", num_large, 0, INT64_MAX);
    expect_result_fits(op, batch_size, vocab_size);
  }

  auto out = host.allocate_tensor({batch_size, vocab_size}, DType::kFloat32);
  if constexpr (Host::kRuns) {
    host.launch_op(GeometricDecayParams{get_data_as<float>(host, out), batch_size, vocab_size,
                                        num_large, static_cast<float>(large_value)});
  }
  return out;
}

}  // namespace serveops
