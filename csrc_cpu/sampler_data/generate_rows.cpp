// geometric_decay_logits and populate_indices, whose values depend only on the column.
#include "csrc_common/ops/sampler_data/geometric_decay_logits.h"
#include "csrc_common/ops/sampler_data/populate_indices.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

void write_columns(const GeometricDecayParams& params, float* row, int64_t begin, int64_t end) {
  const int64_t first_zero_column = clamp(params.get_first_zero_column(), begin, end);
  for (int64_t column = begin; column < first_zero_column; ++column)
    row[column] = params.get_value(column);
  memset(row + first_zero_column, 0, (end - first_zero_column) * sizeof(float));
}

SERVEOPS_VECTORISED void write_columns(const PopulateIndicesParams& params, int32_t* row,
                                       int32_t begin, int32_t end) {
  for (int32_t column = begin; column < end; ++column) row[column] = params.get_value(column);
}

template <class Params>
Fault generate_rows(const Params& params, Threads threads) {
  const int64_t column_count = params.column_count;
  parallel_for(threads, params.row_count * column_count, kGrainBytes,
               [&](int64_t begin, int64_t end) {
                 for (int64_t row_start = begin - begin % column_count; row_start < end;
                      row_start += column_count) {
                   auto* row = params.out + row_start;
                   const int64_t end_column = min_int64(end - row_start, column_count);
                   // Copying a short row is faster than computing it.
                   if (column_count <= 1024 && row_start - column_count >= begin) {
                     memcpy(row, row - column_count, end_column * sizeof *row);
                   } else {
                     write_columns(params, row, max_int64(begin - row_start, 0), end_column);
                   }
                 }
               });
  return {};
}

}  // namespace

Fault launch_op(const GeometricDecayParams& params, Threads threads) {
  return generate_rows(params, threads);
}
Fault launch_op(const PopulateIndicesParams& params, Threads threads) {
  return generate_rows(params, threads);
}

}  // namespace serveops::cpu
