// The first pass samples a row that is greedy or has no filter. For a filtered row it summarizes
// each group, and the row kernel samples: by TopPCandidates if that applies, and otherwise from the
// exact threshold, among the collected keys or in the groups with the highest score bounds.
#include "csrc_common/ops/sampling/sample.h"

#include "csrc_cuda/sampling/first_pass.cuh"
#include "csrc_cuda/sampling/top_p_candidates.cuh"

namespace serveops::cuda {
namespace {

using Arguments = KernelArguments<SampleParams>;
using Request = SampleParams::Request;

SERVEOPS_INLINE bool is_sampled_in_first_pass(const Filters& filters) {
  return filters.is_unfiltered() || filters.is_greedy();
}

struct ScoreSummary {
  ScoredToken* warp_tokens;  // The highest-scoring token of each warp of the first pass.
  uint32_t warps_per_row;
  uint32_t* score_bounds;  // The ordinal of an upper bound on each group's scores.

  static ScoreSummary create(WorkspaceAllocator& allocator, const Arguments& arguments) {
    const GroupedLogits& logits = arguments.logits;
    const uint32_t warps_per_row = arguments.blocks_per_row.divisor * kPassWarps;
    return {allocator.allocate_array<ScoredToken>(logits.row_count * warps_per_row), warps_per_row,
            allocator.allocate_array<uint32_t>(logits.row_count * logits.group_count)};
  }

  // Every kind of row shares one tile loop, which measured faster than one loop per kind. A
  // filtered row therefore also stores `warp_tokens`, which nothing reads.
  __device__ __forceinline__ void operator()(const Arguments& arguments, WarpTiles& tiles,
                                             const Request& request) const {
    const Filters& filters = request.filters;
    const bool is_greedy = filters.is_greedy(), is_unfiltered = filters.is_unfiltered();
    const bool needs_bounds = !collects_kept_keys(filters);
    const bool needs_weights = needs_row_weight(filters) ||
                               TopPCandidates::is_applicable(filters, tiles.logits.group_count);
    const GumbelNoise noise = request.noise;
    const float temperature = filters.temperature, scale = needs_weights ? filters.get_scale() : 0;
    ScoredToken best_token;
    tiles.for_each_tile([&](const LogitFragment& fragment, uint32_t group) {
      if (is_greedy) return best_token.keep_higher_score(find_argmax(fragment));
      if (needs_bounds) {
        const uint32_t lane_bound = compute_score_bound(fragment, noise, temperature);
        if (is_unfiltered) {
          best_token = find_gumbel_max(tiles.logits, tiles.row, fragment, lane_bound, noise,
                                       temperature, best_token);
          return;
        }
        const uint32_t group_bound =
            reduce_lanes<kGroupLanes>(lane_bound, [](uint32_t a, uint32_t b) { return max(a, b); });
        arguments.store_group_value(score_bounds, tiles.row, group, group_bound);
      }
      arguments.store_group(tiles.row, group, fragment, needs_weights, scale);
    });
    if (threadIdx.x % 32 == 0)
      warp_tokens[int64_t{tiles.row} * warps_per_row + tiles.warp] = best_token;
  }

  // Returns the id of the row's highest-scoring `warp_tokens` entry, or -1. The block's first warp
  // calls this method.
  __device__ __forceinline__ int64_t reduce_warp_tokens(int64_t row) const {
    constexpr int kLoadsInFlight = 5;  // One iteration then covers most vocabularies.
    ScoredToken best_token;
    for (uint32_t start = threadIdx.x; start < warps_per_row; start += 32 * kLoadsInFlight) {
      ScoredToken loaded_tokens[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded_tokens[i] =
            warp_tokens[row * warps_per_row + min(start + 32 * i, warps_per_row - 1)];
      }
#pragma unroll
      for (const ScoredToken& token : loaded_tokens) best_token.keep_higher_score(token);
    }
    return static_cast<int32_t>(reduce_warp_max(best_token).id);  // kLastId becomes -1.
  }
};

// The row kernel of a call in which the first pass has sampled every row.
__global__ void write_tokens(const __grid_constant__ Arguments arguments,
                             const ScoreSummary summary) {
  bool is_active = false;
  if (threadIdx.x == 0) {
    is_active = arguments.load_request(blockIdx.x, /*reports_fault=*/true).filters.is_active;
  }
  is_active = __any_sync(kFullWarpMask, is_active);
  wait_for_previous_kernel();
  const int64_t token = is_active ? summary.reduce_warp_tokens(blockIdx.x) : -1;
  if (threadIdx.x == 0) arguments.params.tokens[blockIdx.x] = token;
}

// Returns the higher-scoring of `best_token` and this block's Gumbel-max token among keys >=
// `threshold`. Each warp scores four groups per iteration, in descending order of `score_bounds`,
// until no bound reaches the highest score.
__device__ __forceinline__ ScoredToken sample_groups(const GroupedRow& row,
                                                     const uint32_t* score_bounds,
                                                     const Request& request, Key threshold,
                                                     ScoredToken best_token) {
  const uint32_t lane = threadIdx.x % 32, group_count = row.logits.group_count;
  const Cluster& cluster = row.cluster;
  const float temperature = request.filters.temperature;
#pragma unroll 1
  for (uint32_t start = cluster.rank; start < group_count;
       start += kRowThreads * cluster.block_count) {
    const uint32_t index = start + threadIdx.x * cluster.block_count,
                   thread_group = min(index, group_count - 1);
    uint32_t score_bound = score_bounds[thread_group];
    if (index >= group_count ||
        get_group_key_upper_bound(row.group_maxima[thread_group], thread_group) < threshold) {
      score_bound = 0;
    }
    const auto can_exceed_best_score = [&] {
      return score_bound != 0 && score_bound >= best_token.score_ordinal;
    };
#pragma unroll 1
    while (__syncthreads_or(can_exceed_best_score())) {
      if (__any_sync(kFullWarpMask, can_exceed_best_score())) {
        uint32_t group = 0;
#pragma unroll
        for (uint32_t subwarp = 0; subwarp < kTileGroups; ++subwarp) {
          const uint32_t max_lane =
              __ffs(__ballot_sync(kFullWarpMask, score_bound == reduce_warp_max(score_bound))) - 1;
          const uint32_t max_group = __shfl_sync(kFullWarpMask, thread_group, max_lane);
          if (lane / kGroupLanes == subwarp) group = max_group;
          if (lane == max_lane) score_bound = 0;
        }
        LogitFragment fragment(row.logits, row.index, group);
        fragment.keep_tokens(fragment.match_keys_from(threshold));
        best_token = find_gumbel_max(row.logits, row.index, fragment,
                                     compute_score_bound(fragment, request.noise, temperature),
                                     request.noise, temperature, best_token);
      }
      best_token = reduce_block_max(best_token);
    }
  }
  return best_token;
}

// Returns kLastId if TopPCandidates cannot decide. It is not inlined, because a jump over its code
// would cost every other filter an instruction cache miss.
__device__ __noinline__ int64_t sample_by_candidates(GroupedRow row, const float* group_weights,
                                                     const uint32_t* score_bounds,
                                                     const Request& request,
                                                     TopPCandidates::Scratch& scratch) {
  TopPCandidates candidates(row, request.filters, scratch);
  wait_for_previous_kernel();
  candidates.load_groups(group_weights, score_bounds);
  if (!row.reduce_maxima()) return -1;
  return candidates.sample_token(request.noise);
}

__device__ __forceinline__ int64_t sample_filtered_row(GroupedRow& row, const float* group_weights,
                                                       const uint32_t* score_bounds,
                                                       const Request& request) {
  __shared__ union {
    ThresholdSearch::Scratch search;
    TopPCandidates::Scratch candidates;
  } scratch;
  const Filters& filters = request.filters;
  if (TopPCandidates::is_applicable(filters, row.logits.group_count)) {
    const int64_t token =
        sample_by_candidates(row, group_weights, score_bounds, request, scratch.candidates);
    if (token != kLastId) return token;
    __syncthreads();  // The search reuses `scratch`.
  }

  ThresholdSearch search(row, scratch.search);
  search.load_sample(filters);
  wait_for_previous_kernel();
  if (!row.reduce_maxima()) return -1;

  const Cutoff cutoff = search.find_cutoff(filters, kMaxLogitGap, group_weights);
  const auto score_key = [&](Key key) {
    return request.noise.score_token(get_key_logit(key), get_key_id(key), filters.temperature,
                                     cutoff.get_log_fraction(key));
  };
  ScoredToken best_token;
  if (collects_kept_keys(filters)) {
    search.for_each_kept_key(cutoff.threshold,
                             [&](Key key) { best_token.keep_higher_score(score_key(key)); });
    return reduce_block_max(best_token).id;
  }
  // `sample_groups` ignores `log_fraction`, so the truncated token is scored first.
  const bool is_truncated = cutoff.log_fraction != 0;
  if (is_truncated) best_token = score_key(cutoff.threshold);
  best_token =
      sample_groups(row, score_bounds, request, cutoff.threshold + is_truncated, best_token);
  return row.cluster.reduce_max(best_token).id;
}

// With two blocks per multiprocessor, registers spill, and two rows may share a multiprocessor
// while another is idle.
__global__ void __launch_bounds__(kRowThreads, 1)
    sample_rows(const __grid_constant__ Arguments arguments, const ScoreSummary summary) {
  __shared__ Request request;  // In shared memory, to leave the registers for logits.
  bool is_idle_block;
  GroupedRow row = arguments.load_row(request, is_idle_block);
  if (is_idle_block) return;
  const Filters& filters = request.filters;
  int64_t token = -1;
  if (filters.is_active && !is_sampled_in_first_pass(filters)) {
    token =
        sample_filtered_row(row, arguments.get_row_weights(row.index),
                            summary.score_bounds + arguments.get_first_group(row.index), request);
  } else {
    wait_for_previous_kernel();
    if (filters.is_active && threadIdx.x < 32) token = summary.reduce_warp_tokens(row.index);
  }
  if (row.cluster.rank == 0 && threadIdx.x == 0) arguments.params.tokens[row.index] = token;
}

}  // namespace

int64_t get_workspace_bytes(const SampleParams& params) {
  WorkspaceAllocator allocator(nullptr);
  ScoreSummary::create(allocator, Arguments::create(params, allocator, nullptr));
  return allocator.get_used_bytes();
}

void launch_op(const SampleParams& params, const LaunchContext& context) {
  const int64_t row_count = params.logits.row_count;
  if (row_count == 0) return;
  WorkspaceAllocator allocator(context.workspace);
  const auto arguments = Arguments::create(params, allocator, context.record);
  const auto summary = ScoreSummary::create(allocator, arguments);
  enqueue_first_pass(arguments, summary, context);
  const std::optional<Filters> filters = params.get_scalar_filters();
  if (filters && is_sampled_in_first_pass(*filters)) {
    return enqueue_kernel<Start::kEarly>(write_tokens, row_count, 32, context, arguments, summary);
  }
  enqueue_kernel<Start::kEarly>(sample_rows, arguments.get_row_blocks(), kRowThreads, context,
                                arguments, summary);
}

}  // namespace serveops::cuda
