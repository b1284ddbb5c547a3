// `prepare_rows` splits each row of `hidden` into two int8 digits, `estimate_logits` reads the int8
// copy, and `recompute_candidates` replaces the estimates that may be among the `k` largest.
#include "csrc_cuda/lm_head/block_group.cuh"
#include "csrc_cuda/lm_head/estimate_logits.cuh"
#include "csrc_cuda/lm_head/recompute_candidates.cuh"

namespace serveops::cuda {
namespace {

// One block for each row of each slab. A row past the batch repeats the last row's digits.
__global__ void __launch_bounds__(kRowThreads)
    prepare_rows(const __grid_constant__ LmHeadArguments arguments) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x, padded_width = arguments.weight.get_padded_column_count();
  const bool has_row = row < arguments.hidden.row_count;
  const auto store_digits = [&](uint32_t column, int code) {
    int8_t* const digit = arguments.locate_digit(row, column);
    digit[0] = (code + 128) >> 8, digit[kMatrixBytes] = static_cast<int8_t>(code);
  };
  static_assert(kMaxLoopSteps * kCodeAlignment <= kRowThreads);
  if (const uint32_t column = padded_width + threadIdx.x;
      column / kCodeAlignment < arguments.padded_step_count) {
    store_digits(column, 0);
  }
  const LogitEstimator estimator = LogitEstimator::create(
      arguments.hidden, min_int64(row, arguments.hidden.row_count - 1), arguments.column_stats,
      arguments.weight.row_count, BlockGroup{}, [&](uint32_t column, float value, int code) {
        store_digits(column, code);
        if (has_row) arguments.float_hidden[row * padded_width + column] = value;
      });
  if (!has_row) return;
  if (threadIdx.x == 0) arguments.estimators[row] = estimator;
  for (int group = threadIdx.x; group < arguments.group_count; group += kRowThreads) {
    arguments.group_bounds[row * arguments.group_count + group] = encode_ordinal(-INFINITY);
  }
}

void enqueue_prepare_rows(const LmHeadArguments& arguments, const LaunchContext& context) {
  enqueue_kernel(prepare_rows,
                 int64_t{arguments.slab_count} * arguments.slab_panel_count * kPanelRows,
                 kRowThreads, context, arguments);
}

void dispatch_estimate_logits(const LmHeadArguments& arguments, const LaunchContext& context) {
  const int panel_count = arguments.slab_panel_count;
  if (panel_count == 1) return enqueue_estimate_logits<1, 8, 8, 3>(arguments, context);
  if (panel_count == 2) return enqueue_estimate_logits<2, 4, 4, 3>(arguments, context);
  if (panel_count == 4) return enqueue_estimate_logits<4, 4, 2, 3>(arguments, context);
  enqueue_estimate_logits<8, 4, 2, 2>(arguments, context);
}

}  // namespace

int64_t get_workspace_bytes(const LmHeadParams& params) {
  WorkspaceAllocator allocator(nullptr);
  LmHeadArguments::create(params, allocator);
  return allocator.get_used_bytes();
}

void launch_op(const LmHeadParams& params, const LaunchContext& context) {
  // The version of the loaded code, which is below the device's if the library was built for 7.5.
  cudaFuncAttributes attributes{};
  if (cudaFuncGetAttributes(&attributes, prepare_rows) != cudaSuccess) return;
  if (attributes.ptxVersion < 80) {
    reject_argument(Error::kRuntime, Op::lm_head,
                    "the GPU and the build must have compute capability 8.0 or newer, got ",
                    attributes.ptxVersion / 10, ".", attributes.ptxVersion % 10);
  }
  if (reinterpret_cast<uintptr_t>(params.codes) % 16 != 0 ||
      reinterpret_cast<uintptr_t>(params.token_stats) % 8 != 0) {
    reject_argument(Error::kValue, Op::lm_head,
                    "codes must be 16-byte aligned and token_stats 8-byte aligned, as "
                    "quantize_lm_head returns them, got misalignments of ",
                    reinterpret_cast<uintptr_t>(params.codes) % 16, " and ",
                    reinterpret_cast<uintptr_t>(params.token_stats) % 8, " bytes");
  }
  if (params.hidden.row_count == 0) return;
  WorkspaceAllocator allocator(context.workspace);
  const auto arguments = LmHeadArguments::create(params, allocator);
  enqueue_prepare_rows(arguments, context);
  dispatch_estimate_logits(arguments, context);
  enqueue_recompute_candidates(arguments, context);
}

}  // namespace serveops::cuda
