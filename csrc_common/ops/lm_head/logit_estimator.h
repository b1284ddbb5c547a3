// Estimates a logit from the int8 copy, and bounds its distance from the float32 dot product.
//
// A row h of `hidden` is scaled to s = h * column_scale, and rounded to s = step * n + r, with n a
// vector of 16-bit integers. In the terms of quantized_head.h, the exact logit of a token is
//
//   h . mean  +  step * scale * (n . codes)  +  s . error  +  scale * (r . codes)
//
// The first two terms are the estimate. By Cauchy-Schwarz the last two are at most
// |s| * error_norm + |r| * scale * |codes|, where |codes| <= 127 * sqrt(D). The float32 roundings
// of the estimate and of the recomputed logit add at most
//
//   rounding_factor * (sum |h * mean|  +  |s| * (scale * |codes| + error_norm))  +  D * 2^-149
#pragma once

#include "csrc_common/ops/lm_head/quantized_head.h"

namespace serveops {

// The largest |n|. Any such n is 256 * high + low for two int8 digits.
constexpr int kMaxHiddenCode = 127 * 256;

// A recomputed logit must be summed in at least this many independent partial sums.
constexpr int kDotLanes = 32;

struct LogitEstimator {
  float step, offset;
  float error_factor, scale_factor, margin;
  bool is_exact;  // True for a row of zeros, or one whose logits are all NaN.

  // `dot_product` is n . codes. Unfused arithmetic gives the same bits in every kernel.
  SERVEOPS_INLINE float estimate_logit(float dot_product, TokenStats token_stats) const {
    return multiply_unfused(multiply_unfused(dot_product, token_stats.scale), step) + offset;
  }

  SERVEOPS_INLINE float bound_error(TokenStats token_stats) const {
    return multiply_unfused(token_stats.error_norm, error_factor) +
           multiply_unfused(token_stats.scale, scale_factor) + margin;
  }

  // Calls `store_column(column, h, n)` for each column of the padded row.
  template <class ThreadGroup, class StoreColumn>
  SERVEOPS_INLINE static LogitEstimator create(const FloatMatrix& hidden, int64_t row,
                                               const ColumnStats* column_stats, int64_t vocab_size,
                                               ThreadGroup group, StoreColumn store_column) {
    const int64_t column_count = hidden.column_count;
    double max_scaled = 0, square_sum = 0, mean_dot = 0, mean_magnitude = 0;
    for (int64_t j = group.get_index(); j < column_count; j += group.kCount) {
      const double value = hidden.load_element(row, j);
      const double scaled_value = value * column_stats[j].scale,
                   mean_term = value * column_stats[j].mean;
      if (fabs(scaled_value) > max_scaled) max_scaled = fabs(scaled_value);
      square_sum += scaled_value * scaled_value, mean_dot += mean_term,
          mean_magnitude += fabs(mean_term);
    }
    max_scaled = group.reduce_max(max_scaled);
    const double norm = sqrt(group.reduce_sum(square_sum));
    mean_dot = group.reduce_sum(mean_dot), mean_magnitude = group.reduce_sum(mean_magnitude);

    // `max_sum` bounds sum |h * weight| for every token. Below 2^100, nothing overflows float32.
    const double max_sum =
        mean_magnitude + norm * sqrt(static_cast<double>(vocab_size) * column_count);
    const bool is_bounded = max_sum < 0x1p100;
    const float step = is_bounded ? round_up_to_float(max_scaled / kMaxHiddenCode) : 1;
    const double inverse_step = 1.0 / step;
    double residual_square_sum = 0;
    for (int64_t j = group.get_index(); j < hidden.get_padded_column_count(); j += group.kCount) {
      const float value = j < column_count ? hidden.load_element(row, j) : 0;
      const double scaled_value =
          j < column_count && is_bounded ? double{value} * column_stats[j].scale : 0;
      const double code = rint(scaled_value * inverse_step), residual = scaled_value - code * step;
      store_column(j, value, static_cast<int>(code));
      residual_square_sum += residual * residual;
    }
    const double residual_norm = sqrt(group.reduce_sum(residual_square_sum));

    if (!(max_sum <= DBL_MAX)) return {0, NAN, 0, 0, 0, true};
    if (!is_bounded) return {0, 0, 0, 0, INFINITY, false};  // Every token is recomputed.
    // A term passes through at most D / kDotLanes + 16 roundings in the recomputed logit. The other
    // 48 cover the estimate, and the sum or difference of the estimate and the bound.
    const double rounding_factor =
        expm1((static_cast<double>(column_count) / kDotLanes + 64) * 0x1p-24);
    const double max_code_norm = kMaxCode * sqrt(static_cast<double>(column_count));
    return {step,
            static_cast<float>(mean_dot),
            round_up_to_float(norm * (1 + rounding_factor)),
            round_up_to_float(max_code_norm * (residual_norm + rounding_factor * norm)),
            round_up_to_float(rounding_factor * mean_magnitude + column_count * 0x1p-148),
            norm == 0};
  }
};

}  // namespace serveops
