// The workspace and the tile layout that lm_head's three kernels share.
#pragma once

#include "csrc_common/ops/lm_head/lm_head.h"
#include "csrc_cuda/runtime/workspace.h"
#include "csrc_cuda/sampling/reduce.cuh"

namespace serveops::cuda {

// The 16 rows of an mma's A operand hold the two digits of kPanelRows rows of `hidden`.
constexpr int kPanelRows = 8;

// `ldmatrix` loads matrices of kPanelRows rows of 16 bytes. A panel has two for each 16 columns:
// its high digits, then its low digits.
constexpr int kMatrixBytes = kPanelRows * 16;
constexpr int kStepMatrixPairs = kCodeAlignment / 16;  // A step is kCodeAlignment columns.
constexpr int kPanelStepBytes = kStepMatrixPairs * 2 * kMatrixBytes;

// A slab is the panels that one block of `estimate_logits` multiplies.
constexpr int kMaxSlabPanels = 8;

// An iteration of `estimate_logits` reads the digits of at most kMaxLoopSteps steps.
constexpr int kMaxLoopSteps = 8;

constexpr int kMaxGroupsPerThread = 4;

struct LmHeadArguments : LmHeadParams {
  int step_count;         // The padded width, in units of kCodeAlignment.
  int padded_step_count;  // A multiple of kMaxLoopSteps. The digits of the extra steps are 0.
  int slab_panel_count;   // A power of two.
  int slab_count;
  int tile_count;  // The vocabulary, in units of 32 tokens.
  // A power of two that depends only on `k`, so that a row's threshold is the same in any batch.
  int group_count;
  // The fraction of its bound that an estimate's error rarely exceeds.
  float likely_error_fraction;
  bool can_load_vectors;  // Whether each row of `weight` consists of aligned 16-byte vectors.

  int8_t* digits;              // [slab_count, padded_step_count, slab_panel_count, kPanelStepBytes]
  float* float_hidden;         // [B, padded width]
  LogitEstimator* estimators;  // [B]
  uint32_t* group_bounds;      // [B, group_count]: the ordinal of the largest likely lower bound.
  float* tile_bounds;          // [B, tile_count]: the largest upper bound.

  static LmHeadArguments create(const LmHeadParams& params, WorkspaceAllocator& allocator) {
    LmHeadArguments arguments{params};
    const FloatMatrix& weight = params.weight;
    const int64_t row_count = params.hidden.row_count,
                  padded_width = weight.get_padded_column_count();
    arguments.step_count = padded_width / kCodeAlignment;
    arguments.padded_step_count = ceil_div(arguments.step_count, kMaxLoopSteps) * kMaxLoopSteps;
    int& panel_count = arguments.slab_panel_count = 1;
    while (panel_count < kMaxSlabPanels && panel_count * kPanelRows < row_count) panel_count *= 2;
    arguments.slab_count = ceil_div(row_count, panel_count * kPanelRows);
    arguments.tile_count = ceil_div(weight.row_count, 32);
    arguments.group_count = kRowThreads * (params.k <= 128 ? 1 : kMaxGroupsPerThread);
    // Independent quantization errors give a standard deviation of 1 / sqrt(D) of the bound.
    arguments.likely_error_fraction = 4 / sqrt(max_int64(weight.column_count, 16));
    arguments.can_load_vectors = weight.column_stride == 1 &&
                                 (weight.column_count | weight.row_stride) % 8 == 0 &&
                                 reinterpret_cast<uintptr_t>(weight.data) % 16 == 0;
    arguments.digits = allocator.allocate_array<int8_t>(int64_t{arguments.slab_count} *
                                                        arguments.padded_step_count * panel_count *
                                                        kPanelStepBytes);
    arguments.float_hidden = allocator.allocate_array<float>(row_count * padded_width);
    arguments.estimators = allocator.allocate_array<LogitEstimator>(row_count);
    arguments.group_bounds = allocator.allocate_array<uint32_t>(row_count * arguments.group_count);
    arguments.tile_bounds = allocator.allocate_array<float>(row_count * arguments.tile_count);
    return arguments;
  }

  // A value that the exact logit nearly always reaches. `estimate` is within `error_bound` of it.
  __device__ float get_likely_lower_bound(float estimate, float error_bound) const {
    return fmaf(-likely_error_fraction, error_bound, estimate);
  }

  // The address of the high digit of hidden[row][column]. The low digit is kMatrixBytes further.
  // Matrix pair i has word i of each 16 columns, because a lane loads 16 consecutive codes.
  __device__ int8_t* locate_digit(uint32_t row, uint32_t column) const {
    const uint32_t panel = row / kPanelRows;
    const uint64_t step =
        uint64_t{panel / kMaxSlabPanels} * padded_step_count + column / kCodeAlignment;
    return digits + (step * slab_panel_count + panel % kMaxSlabPanels) * kPanelStepBytes +
           column / 4 % 4 * 2 * kMatrixBytes + row % kPanelRows * 16 + column / 16 % 4 * 4 +
           column % 4;
  }

  // A tile is one run of 8 tokens from each quarter of the vocabulary. Likely tokens have low ids,
  // so they fall into different groups and tiles. The result may be past the vocabulary.
  __device__ uint32_t get_token(uint32_t tile, uint32_t quarter, uint32_t index) const {
    return (quarter * tile_count + tile) * 8 + index;
  }

  __device__ uint32_t clamp_token(uint32_t token) const {
    return min(token, static_cast<uint32_t>(weight.row_count - 1));
  }
};

}  // namespace serveops::cuda
