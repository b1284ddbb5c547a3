#include "csrc_common/ops/lm_head/quantize_lm_head.h"

#include "csrc_cuda/lm_head/block_group.cuh"
#include "csrc_cuda/runtime/first_fault.cuh"

namespace serveops::cuda {
namespace {

// One block for each column. Adjacent blocks share the weight's cache lines in L2.
__global__ void __launch_bounds__(kRowThreads) measure_columns(const QuantizeLmHeadParams params) {
  const FloatMatrix& weight = params.weight;
  const int64_t column = blockIdx.x;
  double column_sum = 0, squared_deviation_sum = 0;
  for (int64_t token = threadIdx.x; token < weight.row_count; token += kRowThreads) {
    column_sum += weight.load_element(token, column);
  }
  const float mean = params.compute_column_mean(BlockGroup::reduce_sum(column_sum));
  for (int64_t token = threadIdx.x; token < weight.row_count; token += kRowThreads) {
    const double deviation = double{weight.load_element(token, column)} - mean;
    squared_deviation_sum += deviation * deviation;
  }
  const float scale = params.compute_column_scale(BlockGroup::reduce_sum(squared_deviation_sum));
  if (threadIdx.x == 0) params.column_stats[column] = {mean, scale};
}

__global__ void __launch_bounds__(kRowThreads)
    quantize_tokens(const QuantizeLmHeadParams params, Fault* record) {
  FirstFault faults;
  for (int64_t token = blockIdx.x; token < params.weight.row_count; token += gridDim.x) {
    faults.record_error(params.quantize_token(token, BlockGroup{}), token);
  }
  faults.report_first_fault(record);
}

}  // namespace

void launch_op(const QuantizeLmHeadParams& params, const LaunchContext& context) {
  if (params.weight.column_count > 0) {
    enqueue_kernel(measure_columns, params.weight.column_count, kRowThreads, context, params);
  }
  enqueue_kernel(quantize_tokens, int64_t{get_block_count(params.weight.row_count, 1)}, kRowThreads,
                 context, params, context.record);
}

}  // namespace serveops::cuda
