// The first pass clears the bitmask. The row kernel sets the bits of the kept tokens, and then
// derives the count and the ids from them.
#include "csrc_common/ops/sampling/sampling_mask.h"

#include "csrc_cuda/sampling/first_pass.cuh"

namespace serveops::cuda {
namespace {

using Arguments = KernelArguments<SamplingMaskParams>;
using Request = SamplingMaskParams::Request;

struct MaskSummary {
  __device__ __forceinline__ void operator()(const Arguments& arguments, WarpTiles& tiles,
                                             const Request& request) const {
    const SamplingMaskParams& params = arguments.params;
    const uint32_t word_count = params.get_word_count();
    const bool needs_weights = needs_row_weight(request.filters);
    const float scale = request.filters.get_scale();
    tiles.for_each_tile([&](const LogitFragment& fragment, uint32_t group_index) {
      const uint32_t word_index = fragment.get_word_index();
      if (word_index < word_count) params.bitmask[int64_t{tiles.row} * word_count + word_index] = 0;
      arguments.store_group(tiles.row, group_index, fragment, needs_weights, scale);
    });
  }
};

// Sets the bits of the keys >= `threshold`, and makes them visible to the cluster's first block.
__device__ __forceinline__ void set_kept_bits(const GroupedRow& row, const ThresholdSearch& search,
                                              const Filters& filters, Key threshold,
                                              uint32_t* mask_words, uint32_t word_count) {
  if (collects_kept_keys(filters)) {
    if (row.cluster.rank != 0) return;
    search.for_each_kept_key(threshold, [&](Key key) {
      atomicOr(&mask_words[get_key_id(key) / 32], 1u << get_key_id(key) % 32);
    });
    return __syncthreads();
  }
  row.for_each_group(threshold, kMaxKey, [&](const LogitFragment& fragment, bool is_active) {
    const uint32_t bits = transpose_nibbles(fragment.match_keys_from(threshold));
    const uint32_t word_index = fragment.get_word_index();
    if (is_active && word_index < word_count) mask_words[word_index] = bits;
  });
  // Cluster::synchronize_blocks orders only shared memory.
  __threadfence(), row.cluster.synchronize_blocks(), __threadfence();
}

// Writes the first `max_ids` ids whose bits are set, and returns the number of set bits.
__device__ __forceinline__ uint32_t write_kept_ids(const uint32_t* mask_words, uint32_t word_count,
                                                   int32_t* ids, uint32_t max_ids) {
  __shared__ uint32_t warp_bit_counts[kRowWarps];
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t words_per_thread = (word_count + kRowThreads - 1) / kRowThreads;
  const uint32_t begin_word = min(threadIdx.x * words_per_thread, word_count);
  const uint32_t end_word = min(begin_word + words_per_thread, word_count);
  uint32_t thread_bit_count = 0;
#pragma unroll 5
  for (uint32_t word_index = begin_word; word_index < end_word; ++word_index)
    thread_bit_count += __popc(mask_words[word_index]);
  const uint32_t lane_end = scan_warp(thread_bit_count);
  if (lane == 31) warp_bit_counts[warp] = lane_end;
  __syncthreads();
  const uint32_t warp_end = scan_warp(lane < kRowWarps ? warp_bit_counts[lane] : 0);
  uint32_t index = __shfl_sync(kFullWarpMask, warp_end, warp) - warp_bit_counts[warp] + lane_end -
                   thread_bit_count;
  const uint32_t row_bit_count = __shfl_sync(kFullWarpMask, warp_end, 31);
  const uint32_t end_index = min(index + thread_bit_count, max_ids);
  for (uint32_t word_index = begin_word; index < end_index; ++word_index) {
    for (uint32_t bits = mask_words[word_index]; bits && index < end_index; bits &= bits - 1) {
      ids[index++] = word_index * 32 + __ffs(bits) - 1;
    }
  }
  return row_bit_count;
}

__global__ void __launch_bounds__(kRowThreads, 1)
    write_masks(const __grid_constant__ Arguments arguments) {
  __shared__ ThresholdSearch::Scratch scratch;
  __shared__ Request request;
  bool is_idle_block;
  GroupedRow row = arguments.load_row(request, is_idle_block);
  if (is_idle_block) return;
  const SamplingMaskParams& params = arguments.params;
  const Filters& filters = request.filters;
  const uint32_t word_count = params.get_word_count();
  uint32_t* const mask_words = params.bitmask + int64_t{row.index} * word_count;
  int32_t* const ids = params.ids + row.index * params.max_ids;
  ThresholdSearch search(row, scratch);
  if (filters.is_active) search.load_sample(filters);
  wait_for_previous_kernel();

  uint32_t kept_count = 0;
  if (!filters.is_active) {  // The first pass skipped this row.
    for (uint32_t word_index = threadIdx.x; word_index < word_count; word_index += kRowThreads)
      mask_words[word_index] = 0;
  } else if (row.reduce_maxima()) {
    const Cutoff cutoff =
        search.find_cutoff(filters, INFINITY, arguments.get_row_weights(row.index));
    const Key threshold = get_mask_threshold(filters, row.max_logit, cutoff.threshold);
    set_kept_bits(row, search, filters, threshold, mask_words, word_count);
    if (row.cluster.rank == 0)
      kept_count = write_kept_ids(mask_words, word_count, ids, params.max_ids);
  }
  if (row.cluster.rank != 0) return;
  for (int64_t i = kept_count + threadIdx.x; i < params.max_ids; i += kRowThreads) ids[i] = -1;
  if (threadIdx.x == 0) params.counts[row.index] = kept_count;
}

}  // namespace

int64_t get_workspace_bytes(const SamplingMaskParams& params) {
  WorkspaceAllocator allocator(nullptr);
  Arguments::create(params, allocator, nullptr);
  return allocator.get_used_bytes();
}

void launch_op(const SamplingMaskParams& params, const LaunchContext& context) {
  if (params.logits.row_count == 0) return;
  WorkspaceAllocator allocator(context.workspace);
  const auto arguments = Arguments::create(params, allocator, context.record);
  enqueue_first_pass(arguments, MaskSummary{}, context);
  enqueue_kernel<Start::kEarly>(write_masks, arguments.get_row_blocks(), kRowThreads, context,
                                arguments);
}

}  // namespace serveops::cuda
