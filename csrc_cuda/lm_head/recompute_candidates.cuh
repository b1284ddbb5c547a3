// Replaces the estimates that may be among a row's `k` largest logits by exact dot products.
//
// The threshold is a value that `k` tokens' likely lower bounds reach. Proven lower bounds would
// give several times as many candidates. Those `k` tokens are recomputed, and if one is below the
// threshold, its logit becomes the threshold of a second scan.
#pragma once

#include "csrc_cuda/lm_head/exact_logits.cuh"
#include "csrc_cuda/runtime/first_fault.cuh"

namespace serveops::cuda {

// Returns a value that between `k` and `k + k / 16` of `group_bounds` reach, or more if bounds tie.
// Every thread must call this function.
template <int kGroupsPerThread>
__device__ __forceinline__ float find_threshold(const uint32_t* group_bounds, int k) {
  uint32_t bound_ordinals[kGroupsPerThread];
  uint2 ordinal_extremes{};  // The inverted minimum, and the maximum.
#pragma unroll
  for (int i = 0; i < kGroupsPerThread; ++i) {
    bound_ordinals[i] = group_bounds[i * kRowThreads + threadIdx.x];
    ordinal_extremes = {max(ordinal_extremes.x, ~bound_ordinals[i]),
                        max(ordinal_extremes.y, bound_ordinals[i])};
  }
  ordinal_extremes = reduce_block_max(ordinal_extremes);
  uint32_t low_ordinal = ~ordinal_extremes.x, high_ordinal = ordinal_extremes.y;
#pragma unroll 1
  while (low_ordinal < high_ordinal) {
    const uint32_t middle_ordinal = high_ordinal - (high_ordinal - low_ordinal) / 2;
    int group_count = 0;
#pragma unroll
    for (const uint32_t bound_ordinal : bound_ordinals)
      group_count += __syncthreads_count(bound_ordinal >= middle_ordinal);
    group_count < k ? high_ordinal = middle_ordinal - 1 : low_ordinal = middle_ordinal;
    if (group_count >= k && group_count <= k + k / 16) break;
  }
  return decode_ordinal(low_ordinal);
}

// Every thread of the block must call each method.
class CandidateScan {
  static constexpr int kTilesPerThread = 4, kChunkTiles = kTilesPerThread * kRowThreads;

 public:
  // The tiles and candidates are indexed within a chunk of kChunkTiles.
  struct Scratch {
    uint16_t tiles[kChunkTiles];
    uint16_t candidates[kRowThreads * 32];  // The tile's index * 32, plus the token's lane.
    int tile_count, candidate_count;
    ExactLogits exact_logits;
  };

  __device__ CandidateScan(const LmHeadArguments& arguments, int64_t row, Scratch& scratch,
                           Fault* record)
      : arguments_(arguments),
        row_(row),
        logits_(arguments.logits + row * arguments.weight.row_count),
        estimator_(arguments.estimators[row]),
        scratch_(scratch),
        record_(record) {}

  // Loads the bounds of a chunk, which has every `tile_stride`-th tile from `first_tile`.
  __device__ __forceinline__ void load_chunk(int first_tile, int tile_stride) {
    first_tile_ = first_tile, tile_stride_ = tile_stride;
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      const int tile = first_tile + (i * kRowThreads + threadIdx.x) * tile_stride;
      tile_bounds_[i] = tile < arguments_.tile_count
                            ? arguments_.tile_bounds[row_ * arguments_.tile_count + tile]
                            : NAN;
    }
  }

  // Recomputes the tokens whose upper bound is in [threshold, max_bound], in the loaded chunk and
  // the later chunks. Returns the minimum of `threshold` and the logits whose likely lower bound
  // reached `threshold`.
  __device__ __forceinline__ float recompute_tiles(float threshold, float max_bound) {
    float min_logit = threshold;
    for (; first_tile_ < arguments_.tile_count && !estimator_.is_exact;
         load_chunk(first_tile_ + kChunkTiles * tile_stride_, tile_stride_)) {
      const int tile_count = select_tiles(threshold);
      for (int start_index = 0; start_index < tile_count; start_index += kRowThreads) {
        select_candidates(start_index, min(start_index + kRowThreads, tile_count), threshold,
                          max_bound);
        for (int i = 0; i < scratch_.candidate_count; i += ExactLogits::kCapacity)
          min_logit = fminf(min_logit, recompute_logits(i, threshold));
      }
    }
    if (!__syncthreads_or(min_logit < threshold)) return threshold;
    return decode_ordinal(~reduce_block_max(~encode_ordinal(min_logit)));
  }

 private:
  __device__ int64_t get_token(int candidate) const {
    return arguments_.get_token(first_tile_ + candidate / 32 * tile_stride_, candidate / 8 % 4,
                                candidate % 8);
  }

  // Returns the number of tiles whose bound reaches `threshold`.
  __device__ __forceinline__ int select_tiles(float threshold) {
    __syncthreads();
    if (threadIdx.x == 0) scratch_.tile_count = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTilesPerThread; ++i) {
      if (tile_bounds_[i] >= threshold) {
        scratch_.tiles[atomicAdd(&scratch_.tile_count, 1)] = i * kRowThreads + threadIdx.x;
      }
    }
    __syncthreads();
    return scratch_.tile_count;
  }

  // Selects from `scratch_.tiles[start_index:end_index]`, which are at most kRowThreads.
  __device__ __forceinline__ void select_candidates(int start_index, int end_index, float threshold,
                                                    float max_bound) {
    __syncthreads();
    if (threadIdx.x == 0) scratch_.candidate_count = 0;
    __syncthreads();
    constexpr int kLoadsInFlight = 4;
    for (int first_index = start_index + threadIdx.x / 32; first_index < end_index;
         first_index += kLoadsInFlight * kRowWarps) {
      int candidates[kLoadsInFlight];
      float upper_bounds[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        candidates[i] =
            scratch_.tiles[min(first_index + i * kRowWarps, end_index - 1)] * 32 + threadIdx.x % 32;
        const int64_t token = arguments_.clamp_token(get_token(candidates[i]));
        upper_bounds[i] =
            __ldcg(logits_ + token) + estimator_.bound_error(arguments_.token_stats[token]);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first_index + i * kRowWarps < end_index &&
            get_token(candidates[i]) < arguments_.weight.row_count &&
            upper_bounds[i] >= threshold && upper_bounds[i] <= max_bound) {
          scratch_.candidates[atomicAdd(&scratch_.candidate_count, 1)] = candidates[i];
        }
      }
    }
    __syncthreads();
  }

  // Recomputes `scratch_.candidates` from `start_index`, at most ExactLogits::kCapacity of them.
  // Returns this thread's part of the result of `recompute_tiles`.
  __device__ __forceinline__ float recompute_logits(int start_index, float threshold) {
    const uint32_t token_count =
        min(scratch_.candidate_count - start_index, ExactLogits::kCapacity);
    const uint32_t token =
        get_token(scratch_.candidates[start_index + min(threadIdx.x, token_count - 1)]);
    const bool has_token = threadIdx.x < token_count;
    const float estimate = has_token ? __ldcg(logits_ + token) : 0;
    const float logit = scratch_.exact_logits.compute_logits(arguments_, row_, token, token_count);
    if (!has_token) return threshold;
    const float error_bound = estimator_.bound_error(arguments_.token_stats[token]);
    logits_[token] = logit;
    if (const Fault fault = arguments_.validate_logit(row_, token, logit, estimate, error_bound)) {
      if (record_) store_fault(record_, fault);
      record_ = nullptr;
      return threshold;
    }
    return arguments_.get_likely_lower_bound(estimate, error_bound) >= threshold ? logit
                                                                                 : threshold;
  }

  const LmHeadArguments& arguments_;
  const int64_t row_;
  float* const logits_;
  const LogitEstimator estimator_;
  Scratch& scratch_;
  Fault* record_;  // Null once this thread has stored a fault.
  // The tiles of the loaded chunk, and their bounds.
  int first_tile_, tile_stride_;
  float tile_bounds_[kTilesPerThread];
};

// A row has `split_count` blocks, whose tiles are interleaved, since most candidates have low ids.
__global__ void __launch_bounds__(kRowThreads, 2)
    recompute_candidates(const __grid_constant__ LmHeadArguments arguments, int split_count,
                         Fault* record) {
  __shared__ CandidateScan::Scratch scratch;
  const int64_t row = blockIdx.x / split_count;
  const uint32_t* const group_bounds = arguments.group_bounds + row * arguments.group_count;
  wait_for_previous_kernel();
  CandidateScan scan(arguments, row, scratch, record);
  scan.load_chunk(blockIdx.x % split_count, split_count);
  float threshold = arguments.group_count == kRowThreads
                        ? find_threshold<1>(group_bounds, arguments.k)
                        : find_threshold<kMaxGroupsPerThread>(group_bounds, arguments.k);
  // The second scan covers the whole row. It skips the first scan's candidates, but may read a
  // recomputed logit as an estimate, and then writes the same value again.
#pragma unroll 1
  for (float max_bound = INFINITY;; scan.load_chunk(0, 1)) {
    const float min_logit = scan.recompute_tiles(threshold, max_bound);
    if (!(min_logit < threshold) || max_bound != INFINITY) return;
    max_bound = nextafterf(threshold, -INFINITY), threshold = min_logit;
  }
}

inline void enqueue_recompute_candidates(const LmHeadArguments& arguments,
                                         const LaunchContext& context) {
  const int64_t row_count = arguments.hidden.row_count;
  const int resident_block_count = 2 * get_device_attribute(cudaDevAttrMultiProcessorCount);
  const int split_count = clamp(resident_block_count / row_count, 1, arguments.tile_count);
  enqueue_kernel<Start::kEarly>(recompute_candidates, row_count * split_count, kRowThreads, context,
                                arguments, split_count, context.record);
}

}  // namespace serveops::cuda
