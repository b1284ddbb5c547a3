// One block per row adds each token to the bin of the first pivot that is <= its key.
#include "csrc_common/ops/shards/shard_totals.h"

#include "csrc_cuda/sampling/shared_atomics.cuh"
#include "csrc_cuda/shards/shard_row.cuh"

namespace serveops::cuda {
namespace {

// Each lane has its own bank, since most tokens map to the same few bins.
struct Bins {
  uint32_t counts[kPivotCount][32], weight_low[kPivotCount][32], weight_high[kPivotCount][32];

  __device__ void add_tokens(int bin, uint32_t token_count, WeightSum weight) {
    const uint32_t lane = threadIdx.x % 32;
    atomicAdd(&counts[bin][lane], token_count);
    add_to_shared_sum(weight_low[bin][lane], weight_high[bin][lane], weight);
  }
};

__global__ void __launch_bounds__(kRowThreads, 2)
    sum_row_totals(const __grid_constant__ ShardTotalsParams params,
                   const __grid_constant__ ShardRows shard_rows) {
  __shared__ Bins bins;
  __shared__ Key pivots[kPivotCount];
  __shared__ Totals bin_totals;
  const int64_t row = blockIdx.x;
  const Plan& plan = params.plans[row];
  const int pivot_count = plan.get_active_pivot_count(), last_pivot = pivot_count - 1;
  const float max_logit = plan.header.max_logit, scale = plan.header.filters.get_scale(),
              min_weighted_logit = plan.min_weighted_logit;
  const uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (threadIdx.x < kPivotCount) pivots[threadIdx.x] = plan.pivots[threadIdx.x];
  for (int bin = warp; bin < pivot_count; bin += kRowWarps) {
    bins.counts[bin][lane] = bins.weight_low[bin][lane] = bins.weight_high[bin][lane] = 0;
  }
  __syncthreads();

  const auto get_weight = [&](float logit) {
    return logit >= min_weighted_logit ? compute_fixed_weight(logit, max_logit, scale) : 0;
  };
  if (pivot_count > 0) {
    shard_rows.for_each_fragment(row, [&](const ShardRange& range, const LogitFragment& fragment) {
      // In `sample` the last pivot gets most of the row, so its tokens are summed in registers.
      const uint32_t earlier_bin_mask =
          last_pivot ? range.match_threshold(fragment, pivots[last_pivot - 1]) : 0;
      const uint32_t last_bin_mask =
          range.match_threshold(fragment, pivots[last_pivot]) & ~earlier_bin_mask;
      if (last_bin_mask) {
        WeightSum weight_sum = 0;
        fragment.for_each_logit([&](float logit, int i) {
          weight_sum += last_bin_mask >> i & 1 ? get_weight(logit) : 0;
        });
        bins.add_tokens(last_pivot, __popc(last_bin_mask), weight_sum);
      }
      for (uint32_t token_mask = earlier_bin_mask; token_mask; token_mask &= token_mask - 1) {
        const Key key = range.load_key(row, fragment, __ffs(token_mask) - 1);
        bins.add_tokens(count_keys_above(pivots, last_pivot - 1, key), 1,
                        get_weight(get_key_logit(key)));
      }
    });
  }
  __syncthreads();

  for (int bin = warp; bin < pivot_count; bin += kRowWarps) {
    const uint32_t token_count = sum_lanes<32>(bins.counts[bin][lane]);
    const WeightSum weight_sum =
        sum_lanes<32>(WeightSum{bins.weight_high[bin][lane]} << 32 | bins.weight_low[bin][lane]);
    if (lane == 0) bin_totals.counts[bin] = token_count, bin_totals.weights[bin] = weight_sum;
  }
  __syncthreads();
  if (threadIdx.x >= kPivotCount) return;
  uint32_t token_count = 0;
  WeightSum weight_sum = 0;
  for (int bin = threadIdx.x < pivot_count ? static_cast<int>(threadIdx.x) : -1; bin >= 0; --bin) {
    token_count += bin_totals.counts[bin], weight_sum += bin_totals.weights[bin];
  }
  params.totals[row].counts[threadIdx.x] = token_count,
  params.totals[row].weights[threadIdx.x] = weight_sum;
}

}  // namespace

void launch_op(const ShardTotalsParams& params, const LaunchContext& context) {
  if (params.logits.get_row_count() == 0) return;
  enqueue_kernel(sum_row_totals, params.logits.get_row_count(), kRowThreads, context, params,
                 ShardRows::create(params.logits));
}

}  // namespace serveops::cuda
