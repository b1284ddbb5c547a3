// Threads map to packed tokens, and each finds its row by a binary search of the rows' starts.
//
// Up to kTileRows rows, every block computes the prefix sum of the lengths, in a single launch.
// Larger batches are scanned first, in two passes, into the workspace.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "csrc_common/ops/padding/pack.h"
#include "csrc_cuda/gather/move_rows.cuh"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/workspace.h"

namespace serveops::cuda {
namespace {

constexpr int kTileRows = 2048;

// Workspace arrays for both packs, concatenated. They are null if batch_size <= kTileRows.
struct ScanWorkspace {
  ChunkLayout chunks;
  int64_t* chunk_sums;
  int32_t* row_starts;
};

ScanWorkspace plan_scan(const PackParams& params, WorkspaceAllocator& allocator) {
  const int64_t batch_size = params.packs[0].batch_size,
                array_count = batch_size > kTileRows ? params.pack_count : 0;
  const ChunkLayout chunks = ChunkLayout::create(batch_size, kThreads, 1024);
  int64_t* chunk_sums = allocator.allocate_array<int64_t>(array_count * chunks.count);
  return {chunks, chunk_sums, allocator.allocate_array<int32_t>(array_count * (batch_size + 1))};
}

// Calls `visit_row(batch_index, start, end)` for rows [begin_row, end_row). `carry` is the start of
// `begin_row`.
template <class Visit>
__device__ __forceinline__ void scan_rows(const Pack& pack, int64_t begin_row, int64_t end_row,
                                          int64_t carry, Visit visit_row) {
  using BlockScan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename BlockScan::TempStorage storage;
  const int64_t rows_per_thread = ceil_div(end_row - begin_row, kThreads);
  const int64_t thread_begin = begin_row + threadIdx.x * rows_per_thread,
                thread_end = min_int64(thread_begin + rows_per_thread, end_row);
  int64_t thread_sum = 0, start;
#pragma unroll 1
  for (int64_t batch_index = thread_begin; batch_index < thread_end; ++batch_index)
    thread_sum += pack.get_length(batch_index);
  BlockScan(storage).ExclusiveSum(thread_sum, start);
  start += carry;
#pragma unroll 1
  for (int64_t batch_index = thread_begin; batch_index < thread_end; ++batch_index) {
    const int64_t length = rows_per_thread == 1 ? thread_sum : pack.get_length(batch_index);
    visit_row(batch_index, start, start + length);
    start += length;
  }
}

// Also stores each row's end in `row_ends`, if that is not null.
__device__ __forceinline__ void finish_rows(const Pack& pack, int64_t begin_row, int64_t end_row,
                                            int64_t carry, int32_t* row_ends, Fault* record) {
  FirstFault faults;
  if (begin_row == 0 && threadIdx.x == 0) pack.write_boundary(0, 0);
  scan_rows(pack, begin_row, end_row, carry, [&](int64_t batch_index, int64_t start, int64_t end) {
    faults.record_error(pack.finish_row(batch_index, start, end), batch_index);
    if (row_ends) row_ends[batch_index] = min_int64(end, pack.capacity);
  });
  faults.report_first_fault(record);
}

// The values common to all tokens of one row. Row `batch_size` is the unused tail.
struct TokenRow {
  uint32_t index, start, end;
  int32_t batch_id, padding_offset;
  const char* source;
  int64_t stride;

  // Finds the row of `token` in [min_row, max_row].
  __device__ __forceinline__ static TokenRow create(const Pack& pack, const int32_t* row_starts,
                                                    uint32_t token, uint32_t min_row,
                                                    uint32_t max_row) {
    uint32_t batch_index = min_row;
#pragma unroll 1
    for (uint32_t step = __funnelshift_rc(0x80000000u, 0, __clz(max_row - min_row)); step > 0;
         step >>= 1) {
      const uint32_t pivot = min(batch_index + step, max_row);
      if (static_cast<uint32_t>(row_starts[pivot]) <= token) batch_index = pivot;
    }
    if (batch_index == pack.batch_size) return {batch_index, 0, ~0u, -1, 0, nullptr, 0};
    const uint32_t start = row_starts[batch_index], end = row_starts[batch_index + 1];
    return {batch_index,
            start,
            end,
            static_cast<int32_t>(batch_index),
            pack.compute_padding_offset(batch_index, start),
            pack.values ? pack.get_token_address(batch_index, 0) : nullptr,
            pack.get_token_stride(batch_index)};
  }
};

// `row_starts` has batch_size + 1 entries, clamped to the capacity. The tile's rows are [min_row,
// max_row].
template <class Unit, int kUnrollCount>
__device__ __forceinline__ void write_tokens(const Pack& pack, const int32_t* row_starts,
                                             uint32_t tile, uint32_t min_row, uint32_t max_row) {
  const uint32_t first_token = tile * (kThreads * kUnrollCount) + threadIdx.x,
                 capacity = pack.capacity;
  // Fast path for a decode step: each row has one token, so token i is in row i.
  if (kUnrollCount == 1 && first_token < max_row && row_starts[first_token] == first_token &&
      row_starts[first_token + 1] > first_token)
    min_row = max_row = first_token;
  TokenRow row{min_row};
  Unit values[kUnrollCount];
#pragma unroll
  for (int u = 0; u < kUnrollCount; ++u) {
    const uint32_t token = first_token + u * kThreads;
    if (token >= capacity) break;
    if (token >= row.end) row = TokenRow::create(pack, row_starts, token, row.index, max_row);
    values[u] = static_cast<Unit>(pack.fill.low);
    if (row.source)
      values[u] =
          __ldg(reinterpret_cast<const Unit*>(row.source + (token - row.start) * row.stride));
    if (pack.batch_ids) pack.batch_ids[token] = row.batch_id;
    if (pack.padding_offsets) pack.padding_offsets[token] = row.padding_offset;
  }
  if (!pack.values) return;
#pragma unroll
  for (int u = 0; u < kUnrollCount; ++u) {
    const uint32_t token = first_token + u * kThreads;
    if (token < capacity) reinterpret_cast<Unit*>(pack.values)[token] = values[u];
  }
}

// Block 0 only writes the per-row outputs, which would lengthen another block's chain of loads.
template <class Unit, int kUnrollCount>
__global__ void __launch_bounds__(kThreads)
    pack_small_batch(const __grid_constant__ PackParams params, Fault* record) {
  __shared__ int32_t row_starts[kTileRows + 1];
  const Pack& pack = params.packs[blockIdx.y];
  wait_for_previous_kernel();
  if (blockIdx.x == 0) return finish_rows(pack, 0, pack.batch_size, 0, nullptr, record);
  if (pack.get_token_count() == 0) return;
  if (threadIdx.x == 0) row_starts[0] = 0;
  scan_rows(pack, 0, pack.batch_size, 0, [&](int64_t batch_index, int64_t, int64_t end) {
    row_starts[batch_index + 1] = min_int64(end, pack.capacity);
  });
  __syncthreads();
  const uint32_t tile_count = ceil_div(pack.capacity, kThreads * kUnrollCount);
  for (uint32_t tile = blockIdx.x - 1; tile < tile_count; tile += gridDim.x - 1) {
    write_tokens<Unit, kUnrollCount>(pack, row_starts, tile, 0, pack.batch_size);
  }
}

// Returns the sum of `get_term(i)` over [begin, end), which is valid only in thread 0.
template <class GetTerm>
__device__ __forceinline__ int64_t reduce_block_sum(int64_t begin, int64_t end, GetTerm get_term) {
  using BlockReduce = cub::BlockReduce<int64_t, kThreads>;
  __shared__ typename BlockReduce::TempStorage storage;
  int64_t thread_sum = 0;
  for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) thread_sum += get_term(i);
  return BlockReduce(storage).Sum(thread_sum);
}

__global__ void __launch_bounds__(kThreads)
    sum_chunks(const __grid_constant__ PackParams params, const ScanWorkspace scan) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Pack& pack = params.packs[blockIdx.y];
  const int64_t begin_row = blockIdx.x * scan.chunks.size,
                end_row = min_int64(begin_row + scan.chunks.size, pack.batch_size);
  const int64_t chunk_sum = reduce_block_sum(
      begin_row, end_row, [&](int64_t batch_index) { return pack.get_length(batch_index); });
  if (threadIdx.x == 0) scan.chunk_sums[blockIdx.y * gridDim.x + blockIdx.x] = chunk_sum;
}

__global__ void __launch_bounds__(kThreads) scan_chunks(const __grid_constant__ PackParams params,
                                                        const ScanWorkspace scan, Fault* record) {
  __shared__ int64_t carry;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Pack& pack = params.packs[blockIdx.y];
  const int64_t* chunk_sums = scan.chunk_sums + blockIdx.y * gridDim.x;
  int32_t* row_starts = scan.row_starts + blockIdx.y * (pack.batch_size + 1);
  const int64_t prefix_sum =
      reduce_block_sum(0, blockIdx.x, [&](int64_t chunk_index) { return chunk_sums[chunk_index]; });
  if (threadIdx.x == 0) carry = prefix_sum;
  if (threadIdx.x == 0 && blockIdx.x == 0) row_starts[0] = 0;
  __syncthreads();
  const int64_t begin_row = blockIdx.x * scan.chunks.size;
  finish_rows(pack, begin_row, min_int64(begin_row + scan.chunks.size, pack.batch_size), carry,
              row_starts + 1, record);
}

// For each of `token_indices`, finds the last row that starts at or before it. The whole block
// searches, since a binary search would stall on memory at every step.
__device__ __forceinline__ void find_rows(const int32_t* row_starts, uint32_t batch_size,
                                          const uint32_t (&token_indices)[2],
                                          uint32_t (&row_indices)[2]) {
  row_indices[0] = row_indices[1] = 0;
#pragma unroll 1
  for (uint32_t range_size = batch_size + 1; range_size > 1;) {
    range_size = (range_size + kThreads) / (kThreads + 1);
    bool is_at_or_after_pivot[2];
    for (int i : {0, 1}) {
      const uint32_t pivot = row_indices[i] + (threadIdx.x + 1) * range_size;
      is_at_or_after_pivot[i] =
          pivot <= batch_size && static_cast<uint32_t>(row_starts[pivot]) <= token_indices[i];
    }
    for (int i : {0, 1})
      row_indices[i] += __syncthreads_count(is_at_or_after_pivot[i]) * range_size;
  }
}

template <class Unit, int kUnrollCount>
__global__ void __launch_bounds__(kThreads)
    pack_large_batch(const __grid_constant__ PackParams params, const ScanWorkspace scan) {
  constexpr uint32_t kTileTokens = kThreads * kUnrollCount;
  const Pack& pack = params.packs[blockIdx.y];
  const int32_t* row_starts = scan.row_starts + blockIdx.y * (pack.batch_size + 1);
  const uint32_t tile_count = ceil_div(pack.get_token_count(), kTileTokens);
  wait_for_previous_kernel();
  for (uint32_t tile = blockIdx.x; tile < tile_count; tile += gridDim.x) {
    uint32_t row_range[2];
    find_rows(row_starts, pack.batch_size,
              {tile * kTileTokens, tile * kTileTokens + kTileTokens - 1}, row_range);
    write_tokens<Unit, kUnrollCount>(pack, row_starts, tile, row_range[0], row_range[1]);
  }
}

template <class Unit, int kUnrollCount>
void launch_packs(const PackParams& params, const LaunchContext& context) {
  WorkspaceAllocator allocator(context.workspace);
  const ScanWorkspace scan = plan_scan(params, allocator);
  const unsigned block_count = get_block_count(params.packs[0].capacity, kThreads * kUnrollCount);
  if (!scan.row_starts) {
    // The block count is capped, since every block repeats the scan.
    const dim3 grid(1 + min_int64(block_count, 4 * kResidentThreads / kThreads), params.pack_count);
    return enqueue_kernel<Start::kEarly>(pack_small_batch<Unit, kUnrollCount>, grid, kThreads,
                                         context, params, context.record);
  }
  const dim3 chunk_grid(scan.chunks.count, params.pack_count);
  enqueue_kernel<Start::kEarly>(sum_chunks, chunk_grid, kThreads, context, params, scan);
  enqueue_kernel<Start::kEarly>(scan_chunks, chunk_grid, kThreads, context, params, scan,
                                context.record);
  enqueue_kernel<Start::kEarly>(pack_large_batch<Unit, kUnrollCount>,
                                dim3(block_count, params.pack_count), kThreads, context, params,
                                scan);
}

template <class Unit>
void launch_packs(const PackParams& params, const LaunchContext& context) {
  const int64_t token_count = params.packs[0].capacity * params.pack_count;
  if (token_count <= kResidentThreads / 4) return launch_packs<Unit, 1>(params, context);
  if (token_count <= kResidentThreads * 3 / 2) return launch_packs<Unit, 2>(params, context);
  launch_packs<Unit, 4>(params, context);
}

// Params for `move_rows`, for tokens that are not one aligned 4- or 8-byte word. `batch_ids` and
// `padding_offsets` must already be written.
struct PackedTokens {
  RowMove move;
  const int32_t *batch_ids, *padding_offsets;
  Ints row_map;
  int64_t width, source_row_count;

  __device__ __forceinline__ RowLocation locate_row(int64_t token) const {
    const int64_t batch_index = batch_ids[token],
                  column = token + padding_offsets[token] - batch_index * width;
    const int64_t row = row_map && batch_index >= 0 ? row_map[batch_index] : batch_index;
    return {is_in_range(row, source_row_count) ? move.source.get_offset(row, column) : kNoRow,
            false};
  }

  __device__ Fault diagnose_row(int64_t) const { return {}; }
};

}  // namespace

int64_t get_workspace_bytes(const PackParams& params) {
  WorkspaceAllocator allocator(nullptr);
  plan_scan(params, allocator);
  return allocator.get_used_bytes();
}

void launch_op(const PackParams& params, const LaunchContext& context) {
  const Pack& pack = params.packs[0];
  const int64_t token_bytes = pack.source.bytes;
  if (token_bytes == 8 && get_widest_unit(pack.source) == 8)
    return launch_packs<uint64_t>(params, context);
  if (token_bytes == 4 && get_widest_unit(pack.source) == 4)
    return launch_packs<uint32_t>(params, context);

  PackParams index_params = params;
  index_params.packs[0].values = nullptr;
  launch_packs<uint32_t>(index_params, context);
  if (token_bytes == 0) return;
  move_rows(PackedTokens{{pack.source, pack.values, pack.capacity, pack.fill},
                         pack.batch_ids,
                         pack.padding_offsets,
                         pack.row_map,
                         pack.width,
                         pack.source_row_count},
            context);
}

}  // namespace serveops::cuda
