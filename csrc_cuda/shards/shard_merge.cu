// One block merges each row.
#include "csrc_common/ops/shards/row_merge.h"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {
namespace {

constexpr int kMergeThreads = 512, kCopiedWords = 2400;

struct BlockGroup {
  template <class Body>
  __device__ __forceinline__ static void for_each(int item_count, Body body) {
    for (int index = threadIdx.x; index < item_count; index += kMergeThreads) body(index);
    __syncthreads();
  }

  template <class Body>
  __device__ __forceinline__ static void run_in_one_thread(Body body) {
    if (threadIdx.x == 0) body();
    __syncthreads();
  }

  __device__ static uint32_t increment_counter(uint32_t& counter) { return atomicAdd(&counter, 1); }
};

__global__ void __launch_bounds__(kMergeThreads, 2)
    merge_rows(const __grid_constant__ ShardMergeParams params, Fault* record) {
  __shared__ MergeScratch scratch;
  // The header merge and the binary searches are chains of dependent loads, so they read a copy.
  __shared__ int64_t shared_summaries[kCopiedWords];
  RowSummaries summaries = params.get_row_summaries(blockIdx.x);
  if (const int word_count = params.get_used_summary_words();
      !params.previous_plans && params.rank_count * word_count <= kCopiedWords) {
    BlockGroup::for_each(params.rank_count * word_count, [&](int i) {
      shared_summaries[i] = summaries.get_words(i / word_count)[i % word_count];
    });
    summaries = {shared_summaries, word_count};
  }
  const Fault fault = RowMerge<BlockGroup>(params, blockIdx.x, summaries, scratch).merge_row();
  if (fault) store_fault(record, fault);
}

}  // namespace

void launch_op(const ShardMergeParams& params, const LaunchContext& context) {
  if (params.row_count > 0)
    enqueue_kernel(merge_rows, params.row_count, kMergeThreads, context, params, context.record);
}

}  // namespace serveops::cuda
