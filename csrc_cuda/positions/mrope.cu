// One thread per token, with no sequential pass over the prompt.
//
// The counts of text, image and video tokens before a token determine its position: the grid table
// maps the last two to offsets in blocks and to the cursor's advance over finished blocks. Counts
// run across the whole batch, and a position is the cursor minus the cursor at its prompt's start.
#include <cub/warp/warp_reduce.cuh>

#include "csrc_cuda/positions/mrope_tokens.cuh"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/workspace.h"

namespace serveops::cuda {
namespace {

struct MRopePlan {
  ChunkLayout chunks;
  TokenCounts* chunk_counts;  // Null for a single pass.
  GridEntry* grid_table;      // Null if each block builds a table in shared memory.
  int* is_table_invalid;
  int32_t* token_types;
  int64_t* last_markers;
};

MRopePlan make_plan(const MRopeParams& params, WorkspaceAllocator& allocator) {
  MRopePlan plan{make_token_chunks(params)};
  const int64_t summary_count = params.token_count > kSinglePassTokens ? plan.chunks.count : 0;
  const bool has_shared_table = get_grid_table_size(params) > kTileSize;
  plan.chunk_counts = allocator.allocate_array<TokenCounts>(summary_count);
  plan.grid_table =
      allocator.allocate_array<GridEntry>(has_shared_table ? get_grid_table_size(params) : 0);
  plan.is_table_invalid = allocator.allocate_array<int>(has_shared_table);
  plan.token_types =
      allocator.allocate_array<int32_t>(params.uses_markers ? params.token_count : 0);
  plan.last_markers = allocator.allocate_array<int64_t>(params.uses_markers ? summary_count : 0);
  return plan;
}

// Adds `thread_counts` to `block_counts`, which is in shared memory and is complete after the next
// barrier.
__device__ __forceinline__ void accumulate_counts(TokenCounts& block_counts,
                                                  const TokenCounts& thread_counts) {
  using WarpReduce = cub::WarpReduce<uint32_t>;
  __shared__ typename WarpReduce::TempStorage storage[kTileSize / 32];
  const auto add_warp_sum = [&](uint32_t& block_sum, uint32_t addend) {
    addend = WarpReduce(storage[threadIdx.x / 32]).Sum(addend);
    if (threadIdx.x % 32 == 0 && addend != 0) atomicAdd(&block_sum, addend);
  };
  add_warp_sum(block_counts.text_count, thread_counts.text_count),
      add_warp_sum(block_counts.image_count, thread_counts.image_count),
      add_warp_sum(block_counts.video_count, thread_counts.video_count);
}

__global__ void __launch_bounds__(kTileSize)
    count_chunks(const MRopeParams params, const MRopePlan plan) {
  __shared__ TokenCounts block_counts;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (threadIdx.x == 0) block_counts = {};
  const int64_t begin = blockIdx.x * plan.chunks.size;
  const TokenCounts thread_counts =
      count_tokens(params, begin, min_int64(begin + plan.chunks.size, get_token_limit(params)));
  __syncthreads();
  accumulate_counts(block_counts, thread_counts);
  __syncthreads();
  if (threadIdx.x == 0) plan.chunk_counts[blockIdx.x] = block_counts;
}

__global__ void __launch_bounds__(kTileSize)
    build_shared_table(const MRopeParams params, const MRopePlan plan, Fault* record) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  FirstFault faults;
  build_grid_table(params, plan.grid_table, faults);
  const bool is_invalid = faults.report_first_fault(record);
  if (threadIdx.x == 0) *plan.is_table_invalid = is_invalid;
}

// Checks cu_seqlens, and writes the delta of each prompt that has no last token.
__device__ __forceinline__ void finish_prompts(const MRopeParams& params, int64_t token_limit,
                                               FirstFault& faults) {
  if (!params.deltas || (!params.cu_seqlens && params.token_count > 0)) return;
#pragma unroll 1
  for (int64_t prompt_index = blockIdx.x * kTileSize + threadIdx.x;
       prompt_index < params.prompt_count; prompt_index += gridDim.x * kTileSize) {
    int64_t end = 0;
    if (params.cu_seqlens) {
      const Span span = Span::create(params.cu_seqlens, prompt_index, params.token_count);
      if (span.is_invalid)
        faults.record_error(
            Fault::create(params.op, ErrorCode::kBoundary, prompt_index, span.invalid_value),
            prompt_index);
      end = params.cu_seqlens[prompt_index + 1];
    }
    if (end <= 0 || end > token_limit || find_prompt(params, end - 1).index != prompt_index)
      params.deltas[prompt_index] = 0;
  }
}

// The cursor and the number of unmasked tokens, counted from the start of the batch.
struct CursorState {
  int64_t cursor, unmasked_count;
};

struct TokenState {
  QueuePosition queue_positions[2];
  CursorState cursor_state;

  __device__ __forceinline__ TokenState(const MRopeParams& params, const GridEntry* grid_table,
                                        const TokenCounts& counts)
      : queue_positions{find_queue_position(params, grid_table, 0, counts.image_count),
                        find_queue_position(params, grid_table, 1, counts.video_count)},
        cursor_state{counts.text_count + queue_positions[0].position_increment +
                         queue_positions[1].position_increment,
                     counts.text_count + counts.image_count + counts.video_count} {}

  // Returns a fault if a token of `kind` interrupts a block of another kind.
  __device__ __forceinline__ Fault check_interruption(const MRopeParams& params,
                                                      int64_t prompt_index, int kind) const {
    if (kind != kImage && queue_positions[0].offset)
      return params.make_queue_fault(ErrorCode::kImageTruncated, 0, prompt_index,
                                     queue_positions[0].row);
    if (kind != kVideo && queue_positions[1].offset)
      return params.make_queue_fault(ErrorCode::kImageTruncated, 1, prompt_index,
                                     queue_positions[1].row);
    return {};
  }

  __device__ __forceinline__ Fault check_unused_rows(const MRopeParams& params) const {
    const int queue_index = queue_positions[0].remaining_token_count <= 0;
    const QueuePosition queue_position = queue_index ? queue_positions[1] : queue_positions[0];
    if (params.uses_markers || queue_position.remaining_token_count <= 0 ||
        queue_positions[0].offset || queue_positions[1].offset)
      return {};
    return params.make_queue_fault(ErrorCode::kImageUnused, queue_index, queue_position.row,
                                   queue_position.remaining_token_count);
  }
};

__device__ __forceinline__ void store_position(const MRopeParams& params, int64_t token, int64_t t,
                                               int64_t h, int64_t w) {
  const auto store_axes = [&](auto* out) {
    out += token * params.token_stride;
    out[0] = t, out[params.axis_stride] = h, out[2 * params.axis_stride] = w;
  };
  params.out_bytes == 8 ? store_axes(reinterpret_cast<int64_t*>(params.out))
                        : store_axes(reinterpret_cast<int32_t*>(params.out));
}

// Writes an unmasked token at the position `cursor` of its prompt.
__device__ __forceinline__ Fault write_token(const MRopeParams& params, const GridEntry* grid_table,
                                             const TokenState& state, const Prompt& prompt,
                                             int64_t token, int kind, int64_t cursor) {
  Fault fault = state.check_interruption(params, prompt.index, kind);
  const QueuePosition queue_position =
      kind == kVideo ? state.queue_positions[1] : state.queue_positions[0];
  int64_t frame_offset = 0;
  uint32_t grid_row = 0, column = 0;
  if (kind == kText) {
    const int64_t token_type = params.has_token_types ? params.tokens[token] : 0;
    if (token_type != kText)
      fault.keep_first_fault(
          Fault::create(params.op, ErrorCode::kTokenType, prompt.index, token_type));
  } else if (queue_position.remaining_token_count > 0) {
    const Grid& grid = grid_table[queue_position.entry_index].grid;
    const uint32_t flat_grid_row = queue_position.offset / grid.width,
                   frame_index = flat_grid_row / grid.height;
    frame_offset = params.get_frame_offset(frame_index, grid.frame_interval);
    grid_row = flat_grid_row - frame_index * grid.height;
    column = queue_position.offset - flat_grid_row * grid.width;
  } else if (queue_position.remaining_token_count == 0) {
    fault.keep_first_fault(
        params.make_missing_grid_fault(kind - kImage, prompt.index, token - prompt.start));
  }
  store_position(params, token, cursor + frame_offset, cursor + grid_row, cursor + column);
  return fault;
}

// Sets `counts` to this thread's partial counts before tokens `prompt_start` and `chunk_begin`,
// where `chunk_begin` starts this block's chunk.
__device__ __forceinline__ void count_earlier_tokens(const MRopeParams& params,
                                                     const MRopePlan& plan, int64_t prompt_start,
                                                     int64_t chunk_begin, int64_t token_limit,
                                                     TokenCounts (&counts)[2]) {
  if (!plan.chunk_counts) {
    counts[0] = count_tokens(params, 0, min_int64(prompt_start, token_limit));
    counts[1] = counts[0] + count_tokens(params, prompt_start, min_int64(chunk_begin, token_limit));
    return;
  }
  const uint32_t full_chunk_count =
      static_cast<uint32_t>(prompt_start) / static_cast<uint32_t>(plan.chunks.size);
  counts[0] = counts[1] = {};
  for (uint32_t chunk_index = threadIdx.x; chunk_index < blockIdx.x; chunk_index += kTileSize) {
    const TokenCounts chunk_counts = plan.chunk_counts[chunk_index];
    counts[1] = counts[1] + chunk_counts;
    if (chunk_index < full_chunk_count) counts[0] = counts[0] + chunk_counts;
  }
  counts[0] = counts[0] + count_tokens(params, full_chunk_count * plan.chunks.size,
                                       min_int64(prompt_start, token_limit));
}

template <bool kHasBlockTable>
__global__ void __launch_bounds__(kTileSize, 4)
    write_positions(const __grid_constant__ MRopeParams params, const MRopePlan plan,
                    Fault* record) {
  using BlockScan = cub::BlockScan<uint32_t, kTileSize, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename BlockScan::TempStorage storage;
  __shared__ cub::Uninitialized<GridEntry[kHasBlockTable ? kTileSize : 1]> block_table;
  __shared__ TokenCounts
      prefix_counts[2];  // Before the chunk's first prompt, and before the chunk.
  __shared__ CursorState cursor_states[kTileSize];
  __shared__ CursorState
      carried_prompt_state;  // At the start of the prompt that continues into this tile.

  wait_for_previous_kernel();
  const int64_t chunk_begin = blockIdx.x * plan.chunks.size, token_limit = get_token_limit(params);
  int kinds[1];
  read_kinds(params, chunk_begin + threadIdx.x, token_limit, kinds);
  if (threadIdx.x < 2) prefix_counts[threadIdx.x] = {};
  TokenCounts thread_counts[2];
  count_earlier_tokens(
      params, plan,
      chunk_begin < token_limit ? find_prompt(params, chunk_begin).start : chunk_begin, chunk_begin,
      token_limit, thread_counts);

  FirstFault faults;
  GridEntry* const grid_table = kHasBlockTable ? block_table.Alias() : plan.grid_table;
  if (kHasBlockTable) build_grid_table(params, grid_table, faults);
  // An invalid grid leaves its placeholders unmatched, so their faults are suppressed.
  const bool is_table_invalid =
      __syncthreads_or(kHasBlockTable ? faults.has_error() : *plan.is_table_invalid);
  accumulate_counts(prefix_counts[0], thread_counts[0]);
  accumulate_counts(prefix_counts[1], thread_counts[1]);

  TokenCounts carry{};
#pragma unroll 1
  for (int64_t tile_start = chunk_begin;;) {
    const int64_t token = tile_start + threadIdx.x;
    const int kind = kinds[0];
    uint32_t tile_prefix, tile_total;
    BlockScan(storage).ExclusiveSum(TokenCounts::create(kind).pack_bits(), tile_prefix, tile_total);
    __syncthreads();
    const TokenCounts counts = prefix_counts[1] + carry + TokenCounts::unpack_bits(tile_prefix);
    const TokenState state(params, grid_table, counts);
    cursor_states[threadIdx.x] = state.cursor_state;
    if (tile_start == chunk_begin && threadIdx.x == 0) {
      const TokenCounts& counts = prefix_counts[0];
      carried_prompt_state = counts.image_count | counts.video_count
                                 ? TokenState(params, grid_table, counts).cursor_state
                                 : CursorState{counts.text_count, counts.text_count};
    }
    __syncthreads();

    Fault fault;
    CursorState prompt_state{};
    if (token < token_limit) {
      const Prompt prompt = find_prompt(params, token);
      prompt_state = prompt.start >= tile_start ? cursor_states[prompt.start - tile_start]
                                                : carried_prompt_state;
      if (kind != kMasked) {
        fault = write_token(params, grid_table, state, prompt, token, kind,
                            state.cursor_state.cursor - prompt_state.cursor);
      }
      if (token + 1 == prompt.end) {
        const TokenState next_state(params, grid_table, counts + TokenCounts::create(kind));
        fault.keep_first_fault(next_state.check_interruption(params, prompt.index, kText));
        if (params.deltas) {
          params.deltas[prompt.index] =
              next_state.cursor_state.cursor - prompt_state.cursor -
              (next_state.cursor_state.unmasked_count - prompt_state.unmasked_count);
        }
      }
    }
    if (kind == kMasked && token < params.token_count) store_position(params, token, 0, 0, 0);
    if (token == params.token_count) fault = state.check_unused_rows(params);
    if (!is_table_invalid) faults.record_error(fault, kTokenOrder + token);

    tile_start += kTileSize;
    if (tile_start == chunk_begin + plan.chunks.size) break;
    read_kinds(params, tile_start + threadIdx.x, token_limit, kinds);
    carry = carry + TokenCounts::unpack_bits(tile_total);
    __syncthreads();
    if (threadIdx.x == kTileSize - 1) carried_prompt_state = prompt_state;
  }
  finish_prompts(params, token_limit, faults);
  faults.report_first_fault(record);
}

}  // namespace

int64_t get_workspace_bytes(const MRopeParams& params) {
  WorkspaceAllocator allocator(nullptr);
  make_plan(params, allocator);
  return allocator.get_used_bytes();
}

void launch_op(const MRopeParams& original_params, const LaunchContext& context) {
  MRopeParams params = original_params;
  WorkspaceAllocator allocator(context.workspace);
  const MRopePlan plan = make_plan(params, allocator);
  if (plan.token_types) {
    mark_images(params, plan.token_types, plan.last_markers, context);
    params.tokens = {plan.token_types, 4};
    params.image_value = kImage;
    params.video_value = kVideo;
  }
  if (plan.grid_table)
    enqueue_kernel<Start::kEarly>(build_shared_table, 1, kTileSize, context, params, plan,
                                  context.record);
  if (plan.chunk_counts)
    enqueue_kernel<Start::kEarly>(count_chunks, plan.chunks.count, kTileSize, context, params,
                                  plan);
  enqueue_kernel<Start::kEarly>(plan.grid_table ? write_positions<false> : write_positions<true>,
                                plan.chunks.count, kTileSize, context, params, plan,
                                context.record);
}

}  // namespace serveops::cuda
