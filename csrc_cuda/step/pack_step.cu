// In a single launch, every block computes the offsets of all slots, a tile at a time with one
// thread for each slot, so no block waits for another. The blocks partition the packed tokens, and
// each token finds its slot by binary search.
#include <cub/block/block_scan.cuh>

#include "csrc_common/ops/step/pack_step.h"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/kernel.cuh"

namespace serveops::cuda {
namespace {

// More blocks than a GPU runs at once would only repeat the offset computation.
constexpr int64_t kMaxPlanningBlocks = 128;
constexpr int kEntriesInFlight = 4;
constexpr uint32_t kNoEntry = ~0u;

template <int kSlotCount>
struct SlotTile {
  using Scan = cub::BlockScan<int64_t, kSlotCount, cub::BLOCK_SCAN_WARP_SCANS>;

  typename Scan::TempStorage scan;
  int64_t starts[kSlotCount + 1];  // Prefix sums: first of block entries, then of tokens.
  int32_t first_indices[kSlotCount], total_lens[kSlotCount];
  uint32_t missing_entries[kSlotCount];
  int64_t overflow_start;  // The offset of the first slot that exceeds the capacity.

  // Sets `starts` to the prefix sums of each thread's `item_count`. The whole block must call this.
  __device__ __forceinline__ int64_t scan_counts(int64_t item_count, int64_t carry) {
    int64_t start;
    Scan(scan).ExclusiveSum(item_count, start);
    start += carry;
    starts[threadIdx.x] = start;
    if (threadIdx.x == kSlotCount - 1) starts[kSlotCount] = start + item_count;
    return start;
  }

  // Returns the last slot of the tile that starts at or before `index`.
  __device__ __forceinline__ int find_slot(int64_t index) const {
    int slot = 0;
#pragma unroll
    for (int step = kSlotCount / 2; step > 0; step /= 2) {
      if (starts[slot + step] <= index) slot += step;
    }
    return slot;
  }
};

// Returns the first missing block table entry of this thread's `chunk`, or kNoEntry. Each thread
// checks its chunk's first and last entry, and the block partitions the interior entries.
template <int kSlotCount>
__device__ __forceinline__ uint32_t find_missing_entry(const PackStepParams& params,
                                                       SlotTile<kSlotCount>& tile,
                                                       int64_t first_slot, const SlotChunk& chunk) {
  uint32_t missing_entry = kNoEntry, first_entry = 0, interior_count = 0;
  if (chunk.token_count > 0) {
    first_entry = params.get_block_entry(chunk.first_column);
    const uint32_t last_entry = params.get_block_entry(chunk.first_column + chunk.token_count - 1);
    const bool has_first_entry = params.has_block(first_slot + threadIdx.x, first_entry);
    const bool has_last_entry = params.has_block(first_slot + threadIdx.x, last_entry);
    missing_entry = !has_first_entry ? first_entry : !has_last_entry ? last_entry : kNoEntry;
    // All entries past the table's end are missing, so only the first of them is checked.
    interior_count =
        max_int64(min_int64(last_entry, params.block_table.column_count + 1) - first_entry - 1, 0);
  }
  if (!__syncthreads_or(interior_count > 0)) return missing_entry;

  tile.scan_counts(interior_count, 0);
  tile.first_indices[threadIdx.x] = first_entry + 1;
  tile.missing_entries[threadIdx.x] = missing_entry;
  __syncthreads();
  const int64_t entry_count = tile.starts[kSlotCount];
  for (int64_t first_index = threadIdx.x; first_index < entry_count;
       first_index += kSlotCount * kEntriesInFlight) {
    int tile_slots[kEntriesInFlight];
    uint32_t missing_entries[kEntriesInFlight];
#pragma unroll
    for (int u = 0; u < kEntriesInFlight; ++u) {
      const int64_t index = min_int64(first_index + u * kSlotCount, entry_count - 1);
      const int tile_slot = tile_slots[u] = tile.find_slot(index);
      const uint32_t entry_index = tile.first_indices[tile_slot] + (index - tile.starts[tile_slot]);
      missing_entries[u] =
          params.has_block(first_slot + tile_slot, entry_index) ? kNoEntry : entry_index;
    }
#pragma unroll
    for (int u = 0; u < kEntriesInFlight; ++u) {
      if (missing_entries[u] != kNoEntry)
        atomicMin(&tile.missing_entries[tile_slots[u]], missing_entries[u]);
    }
  }
  __syncthreads();
  return tile.missing_entries[threadIdx.x];
}

// Calls `body` for each index in [begin, end) that equals `thread_index` modulo `thread_count`,
// which must be a power of two.
template <class Body>
__device__ __forceinline__ void visit_thread_indices(int64_t begin, int64_t end,
                                                     uint32_t thread_index, uint32_t thread_count,
                                                     Body body) {
#pragma unroll 1
  for (int64_t index = begin + ((thread_index - begin) & (thread_count - 1)); index < end;
       index += thread_count) {
    body(index);
  }
}

// The last block writes only the per-slot results, which keeps the other blocks' load chain short.
template <int kSlotCount>
__global__ void __launch_bounds__(kSlotCount)
    pack_slots(const __grid_constant__ PackStepParams params, Fault* record) {
  __shared__ SlotTile<kSlotCount> tile;
  const uint32_t thread_index = blockIdx.x * kSlotCount + threadIdx.x,
                 thread_count = (gridDim.x - 1) * kSlotCount;
  const bool is_slot_writer = blockIdx.x == gridDim.x - 1;
  if (threadIdx.x == 0) tile.overflow_start = INT64_MAX;
  wait_for_previous_kernel();

  FirstFault faults;
  int64_t requested_count = 0, packed_count = 0;
#pragma unroll 1
  for (int64_t first_slot = 0; first_slot < params.state.slot_count; first_slot += kSlotCount) {
    const int64_t slot = first_slot + threadIdx.x;
    const int64_t tile_slot_count = min_int64(params.state.slot_count - first_slot, kSlotCount);
    SlotChunk chunk = threadIdx.x < tile_slot_count ? params.get_slot_chunk(slot) : SlotChunk{};
    // The barrier in this call also keeps `tile` unchanged until all threads have read it.
    const uint32_t missing_entry = find_missing_entry(params, tile, first_slot, chunk);
    if (missing_entry != kNoEntry)
      chunk = {0, 0, 0, Fault::create(Op::pack_step, ErrorCode::kBlock, slot, missing_entry)};

    const int64_t start = tile.scan_counts(chunk.token_count, requested_count),
                  end = start + chunk.token_count;
    tile.first_indices[threadIdx.x] = chunk.first_column;
    tile.total_lens[threadIdx.x] = chunk.total_len;
    if (start <= params.capacity && end > params.capacity) {
      tile.overflow_start = start;
      chunk.fault = Fault::create(Op::pack_step, ErrorCode::kCapacity, slot, end);
    }
    __syncthreads();
    const int64_t overflow_start = tile.overflow_start, tile_begin = packed_count;
    requested_count = tile.starts[kSlotCount];
    packed_count = min_int64(requested_count, overflow_start);

    if (is_slot_writer) {
      faults.record_error(chunk.fault, slot);
      if (threadIdx.x < tile_slot_count)
        params.write_lengths(slot, chunk.first_column, min_int64(start, overflow_start),
                             min_int64(end, overflow_start));
      for (uint32_t row = threadIdx.x; row < tile_slot_count * params.width; row += kSlotCount) {
        const uint32_t tile_slot = row / params.width;
        params.write_logit_row(first_slot + tile_slot, row % params.width,
                               tile.first_indices[tile_slot], tile.total_lens[tile_slot],
                               min_int64(tile.starts[tile_slot], overflow_start),
                               min_int64(tile.starts[tile_slot + 1], overflow_start));
      }
    } else {
      visit_thread_indices(
          tile_begin, packed_count, thread_index, thread_count, [&](int64_t index) {
            const int tile_slot = tile.find_slot(index);
            params.write_token(index, first_slot + tile_slot,
                               tile.first_indices[tile_slot] + (index - tile.starts[tile_slot]),
                               tile.total_lens[tile_slot]);
          });
    }
  }
  if (is_slot_writer) {
    if (threadIdx.x == 0) params.cu_seqlens[0] = 0;
    faults.report_first_fault(record);
  } else {
    visit_thread_indices(packed_count, params.capacity, thread_index, thread_count,
                         [&](int64_t index) { params.write_padding(index); });
  }
}

template <int kSlotCount>
void launch_tiles(const PackStepParams& params, const LaunchContext& context) {
  unsigned block_count = 1;
  while (block_count < min_int64(ceil_div(params.capacity, kSlotCount), kMaxPlanningBlocks))
    block_count *= 2;
  enqueue_kernel<Start::kEarly>(pack_slots<kSlotCount>, block_count + 1, kSlotCount, context,
                                params, context.record);
}

}  // namespace

void launch_op(const PackStepParams& params, const LaunchContext& context) {
  const bool is_small_batch =
      params.state.slot_count <= kThreads &&
      params.capacity / params.block_size <= 2 * kEntriesInFlight * kThreads;
  is_small_batch ? launch_tiles<kThreads>(params, context)
                 : launch_tiles<4 * kThreads>(params, context);
}

}  // namespace serveops::cuda
