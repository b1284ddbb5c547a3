// Launches the kernels for sampler test data.
#include "csrc_ascendc/arguments/sampler_data.h"
#include "csrc_ascendc/launch/support.h"
#include "csrc_common/ops/sampler_data/geometric_decay_logits.h"
#include "csrc_common/ops/sampler_data/populate_indices.h"
#include "csrc_common/ops/sampler_data/shuffle_rows.h"

namespace serveops::ascend {
namespace {

int launch_generate_rows(void* out, int64_t row_count, int64_t column_count, GenerateRowsArgs args,
                         const LaunchContext& context) {
  if (row_count * column_count == 0) return ACL_SUCCESS;
  args.grid = plan_element_grid(row_count, column_count, 4096, context);
  args.out = make_array(out, row_count * column_count, 4);
  return SERVEOPS_LAUNCH(generate_rows, get_core_count(args.grid), args, context);
}

}  // namespace

int launch_op(const GeometricDecayParams& params, const LaunchContext& context) {
  return launch_generate_rows(params.out, params.row_count, params.column_count,
                              {{}, {}, params.num_large, params.large_value, /*writes_logits=*/1},
                              context);
}

int launch_op(const PopulateIndicesParams& params, const LaunchContext& context) {
  return launch_generate_rows(params.out, params.row_count, params.column_count, {}, context);
}

int launch_op(const ShuffleRowsParams& params, const LaunchContext& context) {
  const Permutation& permutation = params.permutation;
  const int64_t row_length = permutation.size, element_count = params.row_count * row_length;
  if (element_count == 0) return ACL_SUCCESS;
  ShuffleRowsArgs args{plan_element_grid(params.row_count, row_length,
                                         get_elements_per_gather(params.source.bytes), context),
                       make_rows(params.source),
                       make_array(params.seed_tensor, 1),
                       make_array(params.out, element_count, params.source.bytes),
                       make_array(params.indices, element_count),
                       params.seed,
                       static_cast<int32_t>(permutation.high_count),
                       permutation.low_bits,
                       permutation.round_count,
                       can_gather_on_chip(params.source, row_length, row_length)};
  return SERVEOPS_LAUNCH(shuffle_rows, get_core_count(args.grid), args, context);
}

}  // namespace serveops::ascend
