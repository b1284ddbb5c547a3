// One block scans a slot's history backwards, a tile at a time, for its last token. Only those
// positions are compared further, and a match of `max_n` tokens ends the search.
#include <cub/block/block_reduce.cuh>

#include "csrc_common/ops/step/ngram_draft.h"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {
namespace {

constexpr int kSearchThreads = 512, kWriteThreads = 32, kTokensInFlight = 16;

// Returns the longest match among this thread's positions. Positions are visited in descending
// order, so the latest match is selected in a tie.
__device__ __forceinline__ NgramMatch find_thread_match(const NgramParams& params, int64_t slot,
                                                        int32_t total_len) {
  // The low 32 bits select candidates, and `compare_suffix` compares whole ids.
  const SlotTable& token_ids = params.state.token_ids;
  const int32_t last_word = *token_ids.get_low_word(slot, total_len - 1);
  NgramMatch best_match;
#pragma unroll 1
  for (int32_t tile_end = total_len - 1; tile_end > 0;
       tile_end -= kSearchThreads * kTokensInFlight) {
    const int32_t thread_end = tile_end - static_cast<int32_t>(threadIdx.x);
    int32_t low_words[kTokensInFlight];
#pragma unroll
    for (int u = 0; u < kTokensInFlight; ++u) {
      low_words[u] = *token_ids.get_low_word(slot, max(thread_end - u * kSearchThreads - 1, 0));
    }
    unsigned candidate_mask = 0;
#pragma unroll
    for (int u = 0; u < kTokensInFlight; ++u) {
      candidate_mask |=
          static_cast<unsigned>((low_words[u] == last_word) & (thread_end > u * kSearchThreads))
          << u;
    }
    for (; candidate_mask != 0 && best_match.length < params.max_n;
         candidate_mask &= candidate_mask - 1) {
      const NgramMatch match = params.compare_suffix(
          slot, total_len, thread_end - (__ffs(candidate_mask) - 1) * kSearchThreads);
      if (match.length > best_match.length) best_match = match;
    }
    if (__syncthreads_or(best_match.length == params.max_n)) break;
  }
  return best_match;
}

// Returns the block's longest match. In a tie, it returns the latest match.
__device__ __forceinline__ NgramMatch reduce_block_matches(const NgramMatch& match) {
  using BlockReduce = cub::BlockReduce<int64_t, kSearchThreads>;
  __shared__ typename BlockReduce::TempStorage storage;
  __shared__ int64_t max_key;
  const int64_t key =
      BlockReduce(storage).Reduce(int64_t{match.length} << 32 | match.end,
                                  [](int64_t a, int64_t b) { return max_int64(a, b); });
  if (threadIdx.x == 0) max_key = key;
  __syncthreads();
  return {static_cast<int32_t>(max_key >> 32), static_cast<int32_t>(max_key)};
}

__global__ void __launch_bounds__(kSearchThreads, 2)
    write_slot_drafts(const __grid_constant__ NgramParams params, Fault* record) {
  wait_for_previous_kernel();
  const int64_t slot = blockIdx.x;
  const DraftBudget budget = params.get_draft_budget(slot);
  const NgramMatch best_match =
      budget.max_draft_count > 0
          ? reduce_block_matches(find_thread_match(params, slot, budget.total_len))
          : NgramMatch{};
  if (threadIdx.x >= kWriteThreads) return;
  const int32_t draft_count =
      params.write_drafts(slot, budget, best_match, threadIdx.x, kWriteThreads);
  if (threadIdx.x != 0) return;
  params.draft_lens[slot] = draft_count;
  if (budget.fault) store_fault(record, budget.fault);
}

}  // namespace

void launch_op(const NgramParams& params, const LaunchContext& context) {
  if (params.state.slot_count == 0) return;
  enqueue_kernel<Start::kEarly>(write_slot_drafts, params.state.slot_count, kSearchThreads, context,
                                params, context.record);
}

}  // namespace serveops::cuda
