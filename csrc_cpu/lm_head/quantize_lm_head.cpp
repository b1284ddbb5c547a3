#include "csrc_common/ops/lm_head/quantize_lm_head.h"

#include "csrc_cpu/lm_head/serial_group.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

// Column statistics are computed in strips of this width, so that each pass uses whole cache lines.
constexpr int64_t kStripColumns = 128;

void compute_strip_stats(const QuantizeLmHeadParams& params, int64_t first_column) {
  const FloatMatrix weight = params.weight;
  const int64_t column_count = min_int64(kStripColumns, weight.column_count - first_column);
  ColumnStats* const column_stats = params.column_stats + first_column;
  double column_sums[kStripColumns] = {}, square_sums[kStripColumns] = {};
  for (int64_t token = 0; token < weight.row_count; ++token) {
    for (int64_t j = 0; j < column_count; ++j)
      column_sums[j] += weight.load_element(token, first_column + j);
  }
  for (int64_t j = 0; j < column_count; ++j)
    column_stats[j].mean = params.compute_column_mean(column_sums[j]);
  for (int64_t token = 0; token < weight.row_count; ++token) {
    for (int64_t j = 0; j < column_count; ++j) {
      const double deviation =
          double{weight.load_element(token, first_column + j)} - column_stats[j].mean;
      square_sums[j] += deviation * deviation;
    }
  }
  for (int64_t j = 0; j < column_count; ++j)
    column_stats[j].scale = params.compute_column_scale(square_sums[j]);
}

}  // namespace

Fault launch_op(const QuantizeLmHeadParams& params, Threads threads) {
  const FloatMatrix& weight = params.weight;
  parallel_for(threads, ceil_div(weight.column_count, kStripColumns),
               kGrainBytes / max_int64(weight.row_count * kStripColumns, 1),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i)
                   compute_strip_stats(params, i * kStripColumns);
               });
  return parallel_for_with_fault(
      threads, weight.row_count, kGrainBytes / max_int64(weight.column_count, 1),
      [params](int64_t begin, int64_t end) {
        for (int64_t token = begin; token < end; ++token) {
          if (const Fault fault = params.quantize_token(token, SerialGroup{})) return fault;
        }
        return Fault{};
      });
}

}  // namespace serveops::cpu
