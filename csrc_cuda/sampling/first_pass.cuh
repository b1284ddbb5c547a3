// The two kernels of `sample`, `top_logprobs` and `sampling_mask`. In the first pass, the whole
// device reads the logits once and summarizes each group. Then a block or a cluster for each row
// reads again only the groups that can affect the result.
#pragma once

#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/workspace.h"
#include "csrc_cuda/sampling/threshold_search.cuh"

namespace serveops::cuda {

// First-pass blocks are small, so that even one row occupies many multiprocessors.
constexpr int kPassThreads = 128;
constexpr int kPassWarps = kPassThreads / 32, kPassBlocksPerProcessor = 8;
constexpr int kTileGroups = 32 / kGroupLanes;  // A tile is the groups that a warp loads at once.

template <class Params>
struct KernelArguments {
  using Request = typename Params::Request;

  Params params;
  GroupedLogits logits;
  Divider blocks_per_row;  // The grid size of the first pass, per row.
  // With `rows`, the tables may be in host memory, so the kernel `gather_requests` copies each
  // row's settings to this array.
  Request* gathered_requests;
  float* group_maxima;   // The maximum logit of each group; +inf if it has a NaN.
  float* group_weights;  // Relative to each group's maximum; stored only for rows that use them.
  Fault* record;

  static KernelArguments create(const Params& params, WorkspaceAllocator& allocator,
                                Fault* record) {
    const GroupedLogits logits = GroupedLogits::create(params.logits);
    // Beyond `resident_block_count` blocks, a warp reads several tiles, which amortizes loading the
    // settings.
    const int64_t resident_block_count =
        get_device_attribute(cudaDevAttrMultiProcessorCount) * kPassBlocksPerProcessor;
    const int64_t max_blocks_per_row = ceil_div(logits.group_count, kPassWarps * kTileGroups);
    const int64_t tiles_per_warp = ceil_div(
        max_blocks_per_row, max_int64(resident_block_count / max_int64(logits.row_count, 1), 1));
    return {params,
            logits,
            Divider::create(ceil_div(max_blocks_per_row, max_int64(tiles_per_warp, 1))),
            allocator.allocate_array<Request>(params.map.has_rows ? logits.row_count : 0),
            allocator.allocate_array<float>(logits.row_count * logits.group_count),
            allocator.allocate_array<float>(logits.row_count * logits.group_count),
            record};
  }

  // One thread of a block calls this method, either in the first pass after
  // `wait_for_previous_kernel` or in the row kernel.
  __device__ __forceinline__ Request load_request(int64_t row, bool reports_fault) const {
    if (gathered_requests) return gathered_requests[row];
    Fault fault;
    const Request request = params.load_request(row, fault);
    if (fault && reports_fault) store_fault(record, fault);
    return request;
  }

  // One lane of a subwarp stores `value` in `group_values`, which has an element for each group.
  template <class Element, class Value>
  __device__ __forceinline__ void store_group_value(Element* group_values, uint32_t row,
                                                    uint32_t group_index, Value value) const {
    if (threadIdx.x % kGroupLanes == 0 && group_index < logits.group_count)
      group_values[get_first_group(row) + group_index] = value;
  }

  // Stores a group's maximum and, if `stores_weight`, its weight. The whole warp must call it. A
  // tile should end with this call: a jump over the weight's code misses the instruction cache,
  // which would delay any later store.
  __device__ __forceinline__ void store_group(uint32_t row, uint32_t group_index,
                                              const LogitFragment& fragment, bool stores_weight,
                                              float scale) const {
    const float group_max = fragment.reduce_group_max();
    store_group_value(group_maxima, row, group_index, group_max);
    if (!stores_weight) return;
    store_group_value(group_weights, row, group_index,
                      fragment.sum_group_weights(fmaxf(group_max, -FLT_MAX), scale));
  }

  // Loads the block's row into the shared `request`, at the start of a row kernel. A row that needs
  // no wide search uses only the cluster's first block, and `is_idle_block` is then true in the
  // others.
  __device__ __forceinline__ GroupedRow load_row(Request& request, bool& is_idle_block) const {
    __shared__ GroupedRow::Scratch scratch;
    const Cluster cluster = Cluster::get_current();
    const uint32_t row = blockIdx.x / cluster.block_count;
    if (threadIdx.x == 0) request = load_request(row, /*reports_fault=*/cluster.rank == 0);
    __syncthreads();
    const bool is_wide = request.filters.is_active && is_wide_search(request.filters);
    is_idle_block = !is_wide && cluster.rank != 0;
    return {logits, row, group_maxima + get_first_group(row), is_wide ? cluster : Cluster{},
            scratch};
  }

  // Returns the index of the first group of `row`, in an array with an element for each group.
  __device__ int64_t get_first_group(uint32_t row) const {
    return uint64_t{row} * logits.group_count;
  }

  __device__ const float* get_row_weights(uint32_t row) const {
    return group_weights + get_first_group(row);
  }

  // Returns the launch size of a row kernel.
  LaunchShape get_row_blocks() const {
    const std::optional<Filters> filters = params.get_scalar_filters();
    if (filters && !is_wide_search(*filters)) return logits.row_count;
    const int cluster_size =
        select_cluster_size(logits.row_count, logits.group_count / (kRowThreads / kGroupLanes));
    return {logits.row_count * cluster_size, cluster_size};
  }
};

template <class Params>
__global__ void gather_requests(const Params params, typename Params::Request* requests,
                                Fault* record) {
  let_next_kernel_start();
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  FirstFault faults;
  if (row < params.logits.row_count) {
    Fault fault;
    requests[row] = params.load_request(row, fault);
    faults.record_error(fault, row);
  }
  faults.report_first_fault(record);
}

// The tiles of a row that one warp reads in the first pass.
struct WarpTiles {
  const GroupedLogits& logits;
  uint32_t row;
  uint32_t warp, warp_count;  // The index and the number of the warps that read `row`.

  // Calls `visit_fragment(fragment, group_index)` with the whole warp. `group_index` may be past
  // the end of the row.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(Visit visit_fragment) {
#pragma unroll 1
    for (uint32_t tile = warp; tile * kTileGroups < logits.group_count; tile += warp_count) {
      const uint32_t group_index = tile * kTileGroups + threadIdx.x % 32 / kGroupLanes;
      // Otherwise the compiler hoists every address that depends on `row` out of the loop, and
      // spills registers.
      asm volatile("" : "+r"(row));
      visit_fragment(LogitFragment(logits, row, group_index), group_index);
    }
  }
};

// Each warp of an active row calls `summarize_tiles(arguments, tiles, request)`.
template <class Params, class SummarizeTiles>
__global__ void __launch_bounds__(kPassThreads, kPassBlocksPerProcessor)
    run_first_pass(const __grid_constant__ KernelArguments<Params> arguments,
                   const SummarizeTiles summarize_tiles) {
  __shared__ typename Params::Request request;
  const uint32_t row = arguments.blocks_per_row.compute_quotient(blockIdx.x);
  const uint32_t blocks_per_row = arguments.blocks_per_row.divisor;
  WarpTiles tiles{arguments.logits, row,
                  (blockIdx.x - row * blocks_per_row) * kPassWarps + threadIdx.x / 32,
                  blocks_per_row * kPassWarps};
  if (threadIdx.x == 0) {
    // In this order, the next kernel too may read `gathered_requests` as soon as it starts.
    wait_for_previous_kernel(), let_next_kernel_start();
    request = arguments.load_request(row, /*reports_fault=*/false);
  }
  __syncthreads();
  if (request.filters.is_active) summarize_tiles(arguments, tiles, request);
}

template <class Params, class SummarizeTiles>
void enqueue_first_pass(const KernelArguments<Params>& arguments, SummarizeTiles summarize_tiles,
                        const LaunchContext& context) {
  const int64_t row_count = arguments.logits.row_count;
  // `block_count` cannot overflow for logits that fit in device memory.
  const unsigned block_count = row_count * arguments.blocks_per_row.divisor;
  const auto kernel = run_first_pass<Params, SummarizeTiles>;
  if (!arguments.gathered_requests) {
    return enqueue_kernel(kernel, block_count, kPassThreads, context, arguments, summarize_tiles);
  }
  enqueue_kernel(gather_requests<Params>, ceil_div(row_count, 32), 32, context, arguments.params,
                 arguments.gathered_requests, arguments.record);
  enqueue_kernel<Start::kEarly>(kernel, block_count, kPassThreads, context, arguments,
                                summarize_tiles);
}

}  // namespace serveops::cuda
