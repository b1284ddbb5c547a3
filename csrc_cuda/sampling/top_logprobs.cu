#include "csrc_common/ops/sampling/top_logprobs.h"

#include "csrc_cuda/sampling/first_pass.cuh"

namespace serveops::cuda {
namespace {

using Arguments = KernelArguments<TopLogprobsParams>;
using Request = TopLogprobsParams::Request;
static_assert(kMaxTopLogprobs <= SelectedKeys::kCapacity);

struct RankSummary {
  uint16_t* partial_ranks;  // Each group's number of logits >= that of `request.token`.

  static RankSummary create(WorkspaceAllocator& allocator, const GroupedLogits& logits) {
    return {allocator.allocate_array<uint16_t>(logits.row_count * logits.group_count)};
  }

  __device__ __forceinline__ void operator()(const Arguments& arguments, WarpTiles& tiles,
                                             const Request& request) const {
    const GroupedLogits& logits = arguments.logits;
    const float token_logit =
        request.token < 0 ? INFINITY : logits.load_masked_logit(tiles.row, request.token);
    const float scale = request.filters.get_scale();
    tiles.for_each_tile([&](const LogitFragment& fragment, uint32_t group_index) {
      const uint32_t partial_rank =
          sum_lanes<kGroupLanes>(__popc(fragment.match_logits_at_least(token_logit)));
      arguments.store_group_value(partial_ranks, tiles.row, group_index, partial_rank);
      arguments.store_group(tiles.row, group_index, fragment, /*stores_weight=*/true, scale);
    });
  }

  // Computes the rank of the queried token. The whole block must call this method.
  __device__ __forceinline__ int64_t compute_rank(const GroupedRow& row) const {
    uint32_t partial_rank = 0;
    for (uint32_t group_index = threadIdx.x; group_index < row.logits.group_count;
         group_index += kRowThreads) {
      partial_rank += partial_ranks[int64_t{row.index} * row.logits.group_count + group_index];
    }
    // The last group's padding counts as -inf, and so ties with a token of -inf.
    return min_int64(
        reduce_block(partial_rank, [](uint32_t lane_rank) { return sum_lanes<32>(lane_rank); }),
        row.logits.vocab_size);
  }
};

__device__ __forceinline__ WeightSum sum_kept_weights(const GroupedRow& row, const Cutoff& cutoff,
                                                      float scale) {
  WeightSum weight_sum = 0;
  row.for_each_group(cutoff.threshold, kMaxKey, [&](LogitFragment& fragment, bool is_active) {
    fragment.keep_tokens(fragment.match_keys_from(cutoff.threshold));
    const float weight = fragment.sum_group_weights(row.max_logit, scale);
    if (is_active && threadIdx.x % kGroupLanes == 0)
      weight_sum += quantize_weight<WeightSum>(weight);
  });
  return row.cluster.reduce_sum(reduce_block_sum(weight_sum)) - cutoff.removed_weight;
}

__global__ void __launch_bounds__(kRowThreads, 1)
    write_logprobs(const __grid_constant__ Arguments arguments, const RankSummary summary) {
  __shared__ ThresholdSearch::Scratch scratch;
  __shared__ Request request;
  bool is_idle_block;
  GroupedRow row = arguments.load_row(request, is_idle_block);
  if (is_idle_block) return;
  const TopLogprobsParams& params = arguments.params;
  const Filters& filters = request.filters;
  ThresholdSearch search(row, scratch);
  if (filters.is_active) search.load_sample(filters);
  wait_for_previous_kernel();

  Normaliser normaliser = Normaliser::create_invalid();
  int64_t rank = 0;
  if (filters.is_active && row.reduce_maxima()) {
    const float scale = filters.get_scale();
    const float* const group_weights = arguments.get_row_weights(row.index);
    const Cutoff cutoff = search.find_cutoff(filters, INFINITY, group_weights);
    const WeightSum total_weight = filters.is_unfiltered() ? row.sum_weights(group_weights, scale)
                                                           : sum_kept_weights(row, cutoff, scale);
    if (row.cluster.rank != 0) return;
    row.cluster = {};  // Only the cluster's first block continues.
    rank = summary.compute_rank(row);
    normaliser = {row.max_logit, filters.temperature, compute_log_weight(total_weight), cutoff};
    if (params.k > 0) {
      search.for_each_top_key(params.k, [&](uint32_t index, Key key) {
        params.write_top_entry(row.index, index, normaliser, key);
      });
    }
  }
  if (row.cluster.rank != 0) return;
  if (!normaliser && threadIdx.x < params.k) {
    params.write_top_entry(row.index, threadIdx.x, normaliser, 0);
  }
  if (threadIdx.x == 0) params.write_token(row.index, request.token, normaliser, rank);
}

}  // namespace

int64_t get_workspace_bytes(const TopLogprobsParams& params) {
  WorkspaceAllocator allocator(nullptr);
  RankSummary::create(allocator, Arguments::create(params, allocator, nullptr).logits);
  return allocator.get_used_bytes();
}

void launch_op(const TopLogprobsParams& params, const LaunchContext& context) {
  if (params.logits.row_count == 0) return;
  WorkspaceAllocator allocator(context.workspace);
  const auto arguments = Arguments::create(params, allocator, context.record);
  const auto summary = RankSummary::create(allocator, arguments.logits);
  enqueue_first_pass(arguments, summary, context);
  enqueue_kernel<Start::kEarly>(write_logprobs, arguments.get_row_blocks(), kRowThreads, context,
                                arguments, summary);
}

}  // namespace serveops::cuda
