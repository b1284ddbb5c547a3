// Builds the int8 copy that quantized_head.h describes. The arithmetic is in float64, in which no
// float32 input can overflow or underflow.
#pragma once

#include "csrc_common/ops/lm_head/quantized_head.h"

namespace serveops {

// A non-finite weight makes its column's mean non-finite, and so every logit NaN.
struct QuantizeLmHeadParams {
  FloatMatrix weight;
  int8_t* codes;              // [V, weight.get_padded_column_count()]
  TokenStats* token_stats;    // [V]
  ColumnStats* column_stats;  // [D]

  SERVEOPS_INLINE float compute_column_mean(double column_sum) const {
    return column_sum / max_int64(weight.row_count, 1);
  }

  // `square_sum` is the sum of (weight - mean)^2 over the column.
  SERVEOPS_INLINE float compute_column_scale(double square_sum) const {
    return fmin(fmax(sqrt(square_sum / max_int64(weight.row_count, 1)), double{FLT_MIN}),
                double{FLT_MAX});
  }

  // Writes the token's codes and TokenStats. Returns a Fault if this thread read a non-finite
  // value.
  template <class ThreadGroup>
  SERVEOPS_INLINE Fault quantize_token(int64_t token, ThreadGroup group) const {
    const int64_t column_count = weight.column_count,
                  padded_column_count = weight.get_padded_column_count();
    // Above 132,104 columns, smaller codes keep a sum of int8 products within int32.
    const double max_code = min_int64(kMaxCode, kMaxInt32 / (128 * max_int64(column_count, 1)));
    Fault fault;
    double max_magnitude = 0;
    for (int64_t j = group.get_index(); j < column_count; j += group.kCount) {
      const float value = weight.load_element(token, j);
      if (!(fabsf(value) <= FLT_MAX)) {
        fault.keep_first_fault(
            Fault::create_with_float(Op::quantize_lm_head, ErrorCode::kWeight, token, value));
      }
      const double magnitude = fabs(normalize_weight(value, j));
      if (magnitude > max_magnitude) max_magnitude = magnitude;
    }
    const float scale = round_up_to_float(group.reduce_max(max_magnitude) / fmax(max_code, 1.0));

    const double inverse_scale = max_code / fmax(max_code, 1.0) / scale;
    double error_square_sum = 0;
    for (int64_t j = group.get_index(); j < padded_column_count; j += group.kCount) {
      const double value =
          j < column_count ? normalize_weight(weight.load_element(token, j), j) : 0;
      const double code = rint(value * inverse_scale), error = value - code * scale;
      codes[token * padded_column_count + j] = static_cast<int8_t>(code);
      error_square_sum += error * error;
    }
    const float error_norm = round_up_to_float(sqrt(group.reduce_sum(error_square_sum)));
    if (group.get_index() == 0) token_stats[token] = {scale, error_norm};
    return fault;
  }

  // The result is 0 in a column that has a non-finite value, and otherwise at most about sqrt(V).
  SERVEOPS_INLINE double normalize_weight(float value, int64_t column) const {
    const ColumnStats stats = column_stats[column];
    return fabsf(stats.mean) <= FLT_MAX ? (double{value} - stats.mean) / stats.scale : 0;
  }
};
SERVEOPS_DECLARE_KERNELS(QuantizeLmHeadParams)

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>> quantize_lm_head(const Tensor<Host>& weight) {
  Host host(Op::quantize_lm_head, weight);
  const Argument weight_view = view_float_matrix(host, "weight", weight, "[V, D]");
  QuantizeLmHeadParams params{};
  if constexpr (Host::kRuns) params.weight = FloatMatrix::create(weight_view);

  const Shape<Host> shape = host.get_shape(weight);
  const Dim<Host> padded_column_count =
      (shape[1] + (kCodeAlignment - 1)) / kCodeAlignment * kCodeAlignment;
  auto codes = host.allocate_tensor({shape[0], padded_column_count}, DType::kInt8);
  auto token_stats = host.allocate_tensor({shape[0], 2}, DType::kFloat32);
  auto column_stats = host.allocate_tensor({shape[1], 2}, DType::kFloat32);
  if constexpr (Host::kRuns) {
    params.codes = get_data_as<int8_t>(host, codes);
    params.token_stats = get_data_as<TokenStats>(host, token_stats);
    params.column_stats = get_data_as<ColumnStats>(host, column_stats);
    host.launch_op(params);
  }
  return {std::move(codes), std::move(token_stats), std::move(column_stats)};
}

}  // namespace serveops
