// The arguments that define the distribution of `sample`, `top_logprobs` and `sampling_mask`.
#pragma once

#include "csrc_common/ops/sampling/cutoff.h"
#include "csrc_common/ops/sampling/logits.h"
#include "csrc_common/ops/sampling/settings.h"

namespace serveops {

SERVEOPS_INLINE Fault validate_filters(Op op, int64_t row, float temperature, float top_p,
                                       float min_p) {
  const InvalidSetting invalid_setting = find_invalid_setting(temperature, top_p, min_p);
  if (invalid_setting.code == ErrorCode::kNone) return {};
  return Fault::create_with_float(op, invalid_setting.code, row, invalid_setting.value);
}

struct FilterParams {
  Op op;
  FilterOrder order;
  bool truncate_top_p;
  MaskedLogits logits;
  RowMap map;
  RealSetting temperature, top_p, min_p;
  IntSetting top_k;

  // `request_index` is the result of `map.get_request` for `row`.
  SERVEOPS_INLINE Filters load_filters(int64_t row, int64_t request_index, Fault& fault) const {
    if (request_index < 0) return {};
    const RawSetting raw_values[] = {
        temperature.load_raw_value(request_index), top_k.load_raw_value(request_index),
        top_p.load_raw_value(request_index), min_p.load_raw_value(request_index)};
    const float row_temperature = temperature.decode_raw_value(raw_values[0]);
    const float row_top_p = top_p.decode_raw_value(raw_values[2]),
                row_min_p = min_p.decode_raw_value(raw_values[3]);
    fault = validate_filters(op, row, row_temperature, row_top_p, row_min_p);
    if (fault) return {};
    return Filters::create(row_temperature, top_k.decode_raw_value(raw_values[1]), row_top_p,
                           row_min_p, logits.vocab_size, order, truncate_top_p);
  }

  // Returns the filters of every row, if all settings are scalars.
  std::optional<Filters> get_scalar_filters() const {
    if (!(temperature.is_scalar() && top_k.is_scalar() && top_p.is_scalar() && min_p.is_scalar())) {
      return {};
    }
    return Filters::create(temperature.scalar, top_k.scalar, top_p.scalar, min_p.scalar,
                           logits.vocab_size, order, truncate_top_p);
  }
};

// Each setting is its tensor if there is one, and otherwise its scalar.
template <class Host>
FilterParams check_filters(
    Host& host, const Tensor<Host>& logits, const OptionalTensor<Host>& temperature_tensor,
    const OptionalTensor<Host>& top_k_tensor, const OptionalTensor<Host>& top_p_tensor,
    const OptionalTensor<Host>& min_p_tensor, const OptionalTensor<Host>& token_bitmask,
    float temperature, Dim<Host> top_k, float top_p, float min_p, const OptionalTensor<Host>& rows,
    int64_t filter_order = 0, bool truncate_top_p = false) {
  const Argument logits_view = view_logits(host, logits);
  const Argument temperature_view = view_real_setting(host, "temperature", temperature_tensor);
  const Argument top_k_view = view_int_setting(host, "top_k", top_k_tensor);
  const Argument top_p_view = view_real_setting(host, "top_p", top_p_tensor);
  const Argument min_p_view = view_real_setting(host, "min_p", min_p_tensor);
  const Argument mask_view = view_token_bitmask(host, token_bitmask);
  const Argument rows_view = view_optional_tensor(host, "rows", rows).expect_per_row_ints();
  const Op op = logits_view.op;
  expect_between(op, "filter_order", filter_order, 0, static_cast<int>(FilterOrder::kJoint));
  reject_invalid_scalar(op, validate_filters(op, 0, temperature_view ? 1 : temperature,
                                             top_p_view ? 1 : top_p, min_p_view ? 0 : min_p));
  FilterParams params{op, static_cast<FilterOrder>(filter_order), truncate_top_p};
  if constexpr (Host::kRuns) {
    const Logits logit_matrix = Logits::create(logits_view);
    params.logits = {logit_matrix, TokenBitmask::create(mask_view, logit_matrix)};
    params.map = RowMap::create(host, rows_view, rows, logit_matrix.row_count);
    params.temperature = RealSetting::create_per_request(temperature_view, temperature, params.map);
    params.top_k = IntSetting::create_per_request(top_k_view, top_k, params.map);
    params.top_p = RealSetting::create_per_request(top_p_view, top_p, params.map);
    params.min_p = RealSetting::create_per_request(min_p_view, min_p, params.map);
  }
  return params;
}

}  // namespace serveops
