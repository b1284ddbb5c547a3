// The pass over the int8 copy, which is bound by memory bandwidth up to about 16 rows.
//
// A warp multiplies one tile of 32 tokens by a slab of digits on the tensor cores. The codes are
// loaded from global memory directly into the B operand's registers, 16 bytes to a lane. That
// permutes the columns within a step, which leaves the products unchanged because the digits have
// the same permutation. A library GEMM would write both digits' int32 products to memory, for
// another pass to read.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "csrc_cuda/lm_head/arguments.cuh"

namespace serveops::cuda {

constexpr int kEstimateWarps = 4, kEstimateThreads = 32 * kEstimateWarps;

// Leaves `destination` unchanged unless `is_enabled`. The compiler would move a read-only (.nc)
// load after the wait for the previous kernel, which the first loads must overlap.
__device__ __forceinline__ void load_streaming(uint4& destination, const int8_t* address,
                                               bool is_enabled) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;"
      "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(destination.x), "+r"(destination.y), "+r"(destination.z), "+r"(destination.w)
      : "l"(address), "r"(int{is_enabled}));
#endif
}

// Loads an A operand. `row_address`, in shared memory, is row `lane % 8` of matrix `lane / 8`.
__device__ __forceinline__ uint4 load_digits(uint32_t row_address) {
  uint4 digits{};
#if __CUDA_ARCH__ >= 800
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(digits.x), "=r"(digits.y), "=r"(digits.z), "=r"(digits.w)
               : "r"(row_address));
#endif
  return digits;
}

// `accumulators` has the products of the high digits with two tokens, then those of the low digits.
__device__ __forceinline__ void accumulate_products(int (&accumulators)[4], uint4 digits,
                                                    uint32_t first_codes, uint32_t second_codes) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+r"(accumulators[0]), "+r"(accumulators[1]), "+r"(accumulators[2]), "+r"(accumulators[3])
      : "r"(digits.x), "r"(digits.y), "r"(digits.z), "r"(digits.w), "r"(first_codes),
        "r"(second_codes));
#endif
}

// The products of one row and a block's tokens: [quarter][warp][index in the tile's run]. The
// padding keeps the stores of a warp in different banks.
using RowProducts = float[4 * 32 + 8];

// Writes the estimates of `row_count` rows from `first_row`, and updates their bounds. A warp
// processes one row, with 32 consecutive tokens in each quarter, so its accesses are whole cache
// lines.
__device__ __forceinline__ void write_estimates(const LmHeadArguments& arguments, int64_t first_row,
                                                int row_count, int first_tile,
                                                const RowProducts* products,
                                                const TokenStats (&block_stats)[4][32],
                                                const LogitEstimator* estimators) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, tile = first_tile + lane / 8;
  const int64_t vocab_size = arguments.weight.row_count, warp_row = first_row + warp;
  const bool has_tile = tile < arguments.tile_count;
  TokenStats token_stats[4];
  bool has_token[4];
  float* logits[4];
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const uint32_t token = arguments.get_token(first_tile, quarter, lane);
    has_token[quarter] = has_tile && token < vocab_size;
    logits[quarter] = arguments.logits + warp_row * vocab_size + token;
    token_stats[quarter] = block_stats[quarter][lane];
    if (!has_token[quarter]) token_stats[quarter].scale = NAN;  // fmaxf then ignores the token.
  }
  uint32_t* group_bound = arguments.group_bounds + warp_row * arguments.group_count +
                          ((first_tile * 8 + lane) & (arguments.group_count - 1));
  float* tile_bound = arguments.tile_bounds + warp_row * arguments.tile_count + tile;
#pragma unroll 4
  for (int row = warp; row < row_count; row += kEstimateWarps) {
    const LogitEstimator estimator = estimators[row];
    float lower_bound = -INFINITY, upper_bound = -INFINITY;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float estimate =
          estimator.estimate_logit(products[row][quarter * 32 + lane], token_stats[quarter]);
      const float error_bound = estimator.bound_error(token_stats[quarter]);
      if (has_token[quarter]) *logits[quarter] = estimate;
      logits[quarter] += kEstimateWarps * vocab_size;
      lower_bound = fmaxf(lower_bound, arguments.get_likely_lower_bound(estimate, error_bound));
      upper_bound = fmaxf(upper_bound, estimate + error_bound);
    }
    atomicMax(group_bound, encode_ordinal(lower_bound));
    upper_bound = reduce_lanes<8>(upper_bound, [](float a, float b) { return fmaxf(a, b); });
    if (has_tile && lane % 8 == 0) *tile_bound = upper_bound;
    group_bound += kEstimateWarps * arguments.group_count;
    tile_bound += kEstimateWarps * arguments.tile_count;
  }
}

// Each lane keeps the codes of kSteps steps in flight. The digits of kChunkSteps steps form a
// chunk, and shared memory holds two chunks.
template <int kPanels, int kSteps, int kChunkSteps, int kMinBlocks>
__global__ void __launch_bounds__(kEstimateThreads, kMinBlocks)
    estimate_logits(const __grid_constant__ LmHeadArguments arguments) {
  static_assert(kMaxLoopSteps % kSteps == 0 && kSteps % kChunkSteps == 0);
  constexpr int kChunkVectors = kChunkSteps * kPanels * kPanelStepBytes / 16;
  __shared__ union {
    uint4 chunks[2][kChunkVectors];
    RowProducts products[kPanels * kPanelRows];
  } buffers;
  __shared__ alignas(8) TokenStats block_stats[4][32];
  __shared__ alignas(8) LogitEstimator estimators[kPanels * kPanelRows];
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // Consecutive blocks read the same codes, so that a large batch finds them in L2.
  const unsigned slab_count = kPanels == kMaxSlabPanels ? arguments.slab_count : 1;
  const int64_t slab = blockIdx.x % slab_count;
  const int first_tile = blockIdx.x / slab_count * kEstimateWarps;
  int remaining_step_count = arguments.step_count;

  const int8_t* next_codes[4];
  uint4 codes[kSteps][4] = {};
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const int64_t token =
        arguments.clamp_token(arguments.get_token(first_tile + warp, quarter, lane / 4));
    next_codes[quarter] =
        arguments.codes + token * arguments.step_count * kCodeAlignment + lane % 4 * 16;
  }
  // `step` is relative to `next_codes`, and is skipped unless it is below `step_count`.
  const auto load_codes = [&](int step, int step_count) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      load_streaming(codes[step][quarter], next_codes[quarter] + step * kCodeAlignment,
                     step < step_count);
    }
  };
  const uint4* next_digits =
      reinterpret_cast<const uint4*>(arguments.digits + slab * arguments.padded_step_count *
                                                            kPanels * kPanelStepBytes) +
      threadIdx.x;
  const auto copy_chunk = [&](int buffer, bool is_enabled) {
#pragma unroll
    for (int i = 0; i < kChunkVectors; i += kEstimateThreads) {
      if (is_enabled)
        __pipeline_memcpy_async(&buffers.chunks[buffer][i + threadIdx.x], next_digits + i, 16);
    }
    __pipeline_commit();
    next_digits += kChunkVectors;
  };

#pragma unroll
  for (int step = 0; step < kSteps; ++step) load_codes(step, remaining_step_count);
  __pipeline_memcpy_async(
      &block_stats[warp][lane],
      arguments.token_stats + arguments.clamp_token(arguments.get_token(first_tile, warp, lane)),
      sizeof(TokenStats));
  wait_for_previous_kernel();
  const int64_t first_row = slab * kPanels * kPanelRows;
  const int row_count = min_int64(arguments.hidden.row_count - first_row, kPanels * kPanelRows);
  for (int i = threadIdx.x; i < row_count * sizeof(LogitEstimator) / 8; i += kEstimateThreads) {
    __pipeline_memcpy_async(reinterpret_cast<uint2*>(estimators) + i,
                            reinterpret_cast<const uint2*>(arguments.estimators + first_row) + i,
                            8);
  }
  copy_chunk(0, remaining_step_count > 0);

  int accumulators[kPanels][4][4] = {};
#pragma unroll 1
  for (int buffer = 1; remaining_step_count > 0; remaining_step_count -= kSteps) {
#pragma unroll
    for (const int8_t*& code_pointer : next_codes) code_pointer += kSteps * kCodeAlignment;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step % kChunkSteps == 0) {
        __pipeline_wait_prior(0);
        __syncthreads();
        copy_chunk(buffer, step + kChunkSteps < kSteps || remaining_step_count > kSteps);
        buffer ^= 1;
      }
      const uint32_t lane_address = __cvta_generic_to_shared(&buffers.chunks[buffer][lane]);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const uint32_t address =
            lane_address + (step % kChunkSteps * kPanels + panel) * kPanelStepBytes;
        const uint4 first_digits = load_digits(address),
                    second_digits = load_digits(address + kPanelStepBytes / 2);
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
          const uint4 code_vector = codes[step][quarter];
          accumulate_products(accumulators[panel][quarter], first_digits, code_vector.x,
                              code_vector.y);
          accumulate_products(accumulators[panel][quarter], second_digits, code_vector.z,
                              code_vector.w);
        }
      }
      load_codes(step, remaining_step_count - kSteps);
    }
  }

  __pipeline_wait_prior(0);
  __syncthreads();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    float* const products = buffers.products[panel * kPanelRows + lane / 4];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int (&digit_sums)[4] = accumulators[panel][quarter];
      *reinterpret_cast<float2*>(products + quarter * 32 + warp * 8 + lane % 4 * 2) = {
          fmaf(digit_sums[0], 256, digit_sums[2]), fmaf(digit_sums[1], 256, digit_sums[3])};
    }
  }
  __syncthreads();
  write_estimates(arguments, first_row, row_count, first_tile, buffers.products, block_stats,
                  estimators);
}

template <int kPanels, int kSteps, int kChunkSteps, int kMinBlocks>
void enqueue_estimate_logits(const LmHeadArguments& arguments, const LaunchContext& context) {
  enqueue_kernel<Start::kEarly>(
      estimate_logits<kPanels, kSteps, kChunkSteps, kMinBlocks>,
      ceil_div(arguments.tile_count, kEstimateWarps) * arguments.slab_count, kEstimateThreads,
      context, arguments);
}

}  // namespace serveops::cuda
