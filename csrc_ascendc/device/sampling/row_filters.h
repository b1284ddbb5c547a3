// The filters of one row of `sample`, `top_logprobs` or `sampling_mask`, and the work they need.
#pragma once

#include "csrc_ascendc/device/sampling/settings.h"
#include "csrc_common/ops/sampling/row_filters.h"

namespace serveops::ascend {

struct RowFilters : Filters {
  const Op op;
  int64_t request_index;
  ErrorRecord error;

  __aicore__ inline RowFilters(const SamplingArgs& args, int64_t row)
      : Filters{}, op(static_cast<Op>(args.faults.op)) {
    request_index = read_request_index(args.map, row, error);
    if (request_index < 0) return;
    float settings[3];
    for (int32_t i = 0; i < 3; ++i) settings[i] = read_float(args.float_settings[i], request_index);
    const InvalidSetting invalid_setting =
        find_invalid_setting(settings[0], settings[1], settings[2]);
    error.check_float(invalid_setting.code == ErrorCode::kNone, invalid_setting.code,
                      invalid_setting.value);
    if (error.has_error()) return;
    static_cast<Filters&>(*this) =
        Filters::create(settings[0], read_int(args.top_k, request_index), settings[1], settings[2],
                        args.logits.table.column_count, static_cast<FilterOrder>(args.filter_order),
                        args.truncate_top_p != 0);
  }

  // Whether the row is sampled from Gumbel-max candidates, with no threshold search.
  __aicore__ inline bool has_candidates() const {
    return is_active && op == Op::sample && top_k == 0;
  }

  __aicore__ inline bool has_weights() const { return op == Op::top_logprobs || top_p < 1; }

  // Whether the tile summaries hold counts, and weights if `has_weights`.
  __aicore__ inline bool has_bucket_sums() const {
    return has_weights() || top_k > (op == Op::sample ? 1 : 0);
  }

  __aicore__ inline bool has_pivots() const {
    return is_active && has_bucket_sums() && !has_candidates();
  }

  // Whether top_p is a fraction of less than the whole row because of min_p.
  __aicore__ inline bool has_min_p_total() const { return min_p > 0 && is_min_p_before_top_p(); }
};

}  // namespace serveops::ascend
