// Omni positions in three steps. A scan of the tokens finds the sections. One block matches them
// with the queues, and a thread for each prompt moves its cursor through them in order, since
// float32 sums cannot be regrouped. Then each token computes its position.
#include "csrc_cuda/positions/mrope_omni_sections.cuh"
#include "csrc_cuda/runtime/first_fault.cuh"
#include "csrc_cuda/runtime/workspace.h"

namespace serveops::cuda {
namespace {

// Up to this many tokens, one block is faster than four kernel launches.
constexpr int64_t kOneBlockTokens = 2 * kOmniTileSize;

OmniPlan make_plan(const OmniParams& params, WorkspaceAllocator& allocator) {
  const bool is_single_block = params.token_count <= kOneBlockTokens;
  // The thread of one extra token computes the state at the end of the batch.
  OmniPlan plan{ChunkLayout::create(params.token_count + 1, kOmniTileSize,
                                    is_single_block ? 1 : kOmniThreads)};
  const int64_t image_count = params.get_row_count(kImages),
                video_count = params.get_row_count(kVideos),
                audio_count = params.get_row_count(kAudios);
  plan.section_capacity =
      min_int64(params.prompt_count + image_count + video_count + audio_count, params.token_count) +
      1;
  plan.max_queue_length = max_int64(image_count, max_int64(video_count, audio_count));
  plan.chunk_counts = allocator.allocate_array<OmniCounts>(is_single_block ? 0 : plan.chunks.count);
  plan.locations = allocator.allocate_array<TokenLocation>(params.token_count);
  plan.sections = allocator.allocate_array<Section>(plan.section_capacity + 1);
  plan.section_count = allocator.allocate_array<uint32_t>(1);
  plan.used_rows = allocator.allocate_array<int32_t>(kOmniQueueCount * plan.max_queue_length);
  const bool has_frame_chunk_indices = params.rule.audio_in_video && !params.rule.is_fractional;
  plan.frame_chunk_indices =
      allocator.allocate_array<int32_t>(has_frame_chunk_indices ? params.token_count : 0);
  return plan;
}

// Checks the rows, and writes those with tokens to `used_rows`. Returns each queue's count.
__device__ __forceinline__ OmniCounts collect_used_rows(const OmniParams& params,
                                                        const OmniPlan& plan, FirstFault& faults) {
  OmniCounts running_counts{};
#pragma unroll 1
  for (int64_t start = 0; start < plan.max_queue_length; start += kOmniThreads) {
    const int64_t row = start + threadIdx.x;
    OmniCounts thread_counts{};
#pragma unroll
    for (int queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
      Fault fault;
      if (row < params.get_row_count(queue_index) &&
          params.read_item(queue_index, row, fault).count_tokens() > 0) {
        thread_counts = thread_counts + OmniCounts::create(queue_index);
      }
      faults.record_error(fault, kGridOrder + queue_index * kMaxGrids + row);
    }
    const OmniCounts prefix_counts = scan_counts(thread_counts, running_counts);
#pragma unroll
    for (int queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
      if (thread_counts.get_queue_count(queue_index))
        plan.used_rows[queue_index * plan.max_queue_length +
                       prefix_counts.get_queue_count(queue_index)] = row;
    }
  }
  return running_counts;
}

// Sets each section's `item`.
__device__ __forceinline__ void match_sections(const OmniParams& params, const OmniPlan& plan,
                                               uint32_t section_count,
                                               const OmniCounts& used_counts, FirstFault& faults) {
  const auto get_next_row = [&](int queue_index, const OmniCounts& consumed_counts) -> int64_t {
    const uint32_t index = consumed_counts.get_queue_count(queue_index);
    return index < used_counts.get_queue_count(queue_index)
               ? plan.used_rows[queue_index * plan.max_queue_length + index]
               : params.get_row_count(queue_index);
  };
  OmniCounts running_counts{};
#pragma unroll 1
  for (int64_t start = 0; start < section_count; start += kOmniThreads) {
    const int64_t index = start + threadIdx.x;
    int64_t placeholder_counts[kOmniQueueCount] = {};
    OmniCounts thread_counts{};
#pragma unroll
    for (int queue_index = 0; queue_index < kOmniQueueCount; ++queue_index) {
      if (index >= section_count) continue;
      placeholder_counts[queue_index] =
          plan.sections[index + 1].prefix_counts.get_queue_count(queue_index) -
          plan.sections[index].prefix_counts.get_queue_count(queue_index);
      if (placeholder_counts[queue_index] > 0)
        thread_counts = thread_counts + OmniCounts::create(queue_index);
    }
    const OmniCounts consumed_counts = scan_counts(thread_counts, running_counts);
    if (index >= section_count) continue;
    Section& section = plan.sections[index];
    const Prompt prompt = find_prompt(params, section.first_token);
    const int64_t next_rows[kOmniQueueCount] = {get_next_row(kImages, consumed_counts),
                                                get_next_row(kVideos, consumed_counts),
                                                get_next_row(kAudios, consumed_counts)};
    Fault fault;
    section.item = params.match_run(placeholder_counts, next_rows, prompt.index,
                                    section.first_token - prompt.start, fault);
    faults.record_error(fault, kTokenOrder + index);
  }
  if (const int queue_index = threadIdx.x; queue_index < kOmniQueueCount) {
    faults.record_error(
        params.check_unused_rows(queue_index, get_next_row(queue_index, running_counts)),
        kTokenOrder + section_count + queue_index);
  }
}

// Sets the positions of a prompt's sections, if section `section_index` is the prompt's first.
__device__ __forceinline__ void compute_prompt_positions(const OmniParams& params,
                                                         const OmniPlan& plan,
                                                         int64_t section_index,
                                                         uint32_t section_count) {
  const Prompt prompt = find_prompt(params, plan.sections[section_index].first_token);
  if (plan.sections[section_index].first_token != prompt.start) return;
  OmniCursor cursor(params.rule);
  OmniItem item = plan.sections[section_index].item;
#pragma unroll 1
  for (bool has_next = true; has_next; ++section_index) {
    Section& section = plan.sections[section_index];
    const Section& next_section = plan.sections[section_index + 1];
    has_next = section_index + 1 < section_count && next_section.first_token < prompt.end;
    const OmniItem next_item = has_next ? next_section.item : OmniItem{};
    const uint32_t text_token_count =
        next_section.prefix_counts.text_count - section.prefix_counts.text_count;
    int32_t* frame_chunk_indices =
        plan.frame_chunk_indices ? plan.frame_chunk_indices + section.prefix_counts.video_count
                                 : nullptr;
    section.origin = cursor.advance_over_item(item, frame_chunk_indices);
    section.text = cursor.advance_over_text(
        text_token_count, next_section.prefix_counts.count_trailing_padding(), next_item);
    item = next_item;
  }
  params.store_position(params.deltas, prompt.index, cursor.get_delta());
}

// Sets every section's positions. Returns the section count, or 0 if the input is invalid. Every
// thread of one block must call this function.
__device__ __forceinline__ uint32_t compute_section_positions(const OmniParams& params,
                                                              const OmniPlan& plan, Fault* record) {
  FirstFault faults;
#pragma unroll 1
  for (int64_t prompt_index = threadIdx.x; prompt_index < params.prompt_count;
       prompt_index += kOmniThreads) {
    params.store_position(params.deltas, prompt_index, {});  // An empty prompt has no section.
    if (!params.cu_seqlens) continue;
    const Span span = Span::create(params.cu_seqlens, prompt_index, params.token_count);
    if (span.is_invalid)
      faults.record_error(
          Fault::create(params.op, ErrorCode::kBoundary, prompt_index, span.invalid_value),
          prompt_index);
  }
  const OmniCounts used_counts = collect_used_rows(params, plan, faults);
  __syncthreads();
  const uint32_t section_count = *plan.section_count;
  match_sections(params, plan, section_count, used_counts, faults);
  if (faults.report_first_fault(record)) return 0;
#pragma unroll 1
  for (int64_t index = threadIdx.x; index < section_count; index += kOmniThreads) {
    compute_prompt_positions(params, plan, index, section_count);
  }
  return section_count;
}

struct Position3D {
  OmniPosition t, h, w;
};

// Returns the position of token `index` of an item, by a binary search for the number of video
// tokens before it.
__device__ __forceinline__ Position3D get_item_position(const OmniParams& params,
                                                        const OmniPlan& plan,
                                                        const Section& section, uint32_t index) {
  const OmniItem item = section.item;
  const OmniPosition origin = section.origin;
  const uint32_t tokens_per_frame = item.get_tokens_per_frame(),
                 visual_token_count = item.count_visual_tokens();
  const auto get_interleaved_index = [&](uint32_t visual_index) -> int64_t {
    if (item.audio_token_count == 0) return visual_index;
    const uint32_t frame_index = visual_index / tokens_per_frame;
    const int64_t reference_chunk_index =
        params.rule.is_fractional
            ? 0
            : plan.frame_chunk_indices[section.prefix_counts.video_count + frame_index];
    return visual_index +
           item.count_preceding_audio(params.rule, origin, frame_index, reference_chunk_index,
                                      visual_index - frame_index * tokens_per_frame + 1);
  };
  uint32_t low = max_int64(index - item.audio_token_count, 0),
           high = min_int64(index, visual_token_count);
#pragma unroll 1
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    if (get_interleaved_index(middle) < index) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (low == visual_token_count || get_interleaved_index(low) != index) {
    const OmniPosition position = origin.add_steps(index - low);
    return {position, position, position};
  }
  const uint32_t flat_grid_row = low / item.width, frame_index = flat_grid_row / item.height;
  return {origin.add_time(item.get_frame_time(params.rule, frame_index)),
          origin.add_steps(flat_grid_row - frame_index * item.height),
          origin.add_steps(low - flat_grid_row * item.width)};
}

__device__ __forceinline__ Position3D get_token_position(const OmniParams& params,
                                                         const OmniPlan& plan,
                                                         const TokenLocation& location) {
  const Section& section = plan.sections[location.section_index];
  int64_t index = location.unmasked_index - section.prefix_counts.count_unmasked_tokens();
  if (index < section.item.count_tokens()) return get_item_position(params, plan, section, index);
  index -= section.item.count_tokens();
  const OmniLinearSpan* text_span = section.text.spans;
#pragma unroll
  for (int span_index = 1; span_index < OmniText::kSpanCount; ++span_index) {
    if (index >= text_span->token_count) index -= text_span++->token_count;
  }
  const OmniPosition position = text_span->get_position(index);
  return {position, position, position};
}

__device__ __forceinline__ void write_tokens(const OmniParams& params, const OmniPlan& plan,
                                             uint32_t section_count, Fault* record) {
  const int64_t token_limit = params.has_token_types ? get_token_limit(params) : 0;
  FirstFault faults;
#pragma unroll 1
  for (int64_t token = int64_t{blockIdx.x} * kOmniThreads + threadIdx.x; token < params.token_count;
       token += int64_t{gridDim.x} * kOmniThreads) {
    const TokenLocation location = plan.locations[token];
    const Position3D position = location.section_index < section_count
                                    ? get_token_position(params, plan, location)
                                    : Position3D{};
    params.store_position(params.out, token, position.t);
    params.store_position(params.out, token + params.token_count, position.h);
    params.store_position(params.out, token + 2 * params.token_count, position.w);
    if (token < token_limit && params.check_token_type(0, token))
      faults.record_error(params.check_token_type(find_prompt(params, token).index, token), token);
  }
  faults.report_first_fault(record);
}

__global__ void __launch_bounds__(kOmniThreads, 1)
    write_omni_positions_in_one_block(const __grid_constant__ OmniParams params,
                                      const OmniPlan plan, Fault* record) {
  wait_for_previous_kernel();
  OmniCounts running_counts{};
  scan_chunk<true>(params, plan, running_counts);
  const uint32_t section_count = compute_section_positions(params, plan, record);
  __syncthreads();
  write_tokens(params, plan, section_count, record);
}

__global__ void __launch_bounds__(kOmniThreads, 1)
    count_omni_chunks(const __grid_constant__ OmniParams params, const OmniPlan plan) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  OmniCounts running_counts{};
  scan_chunk<false>(params, plan, running_counts);
  if (threadIdx.x == 0) plan.chunk_counts[blockIdx.x] = running_counts;
}

__global__ void __launch_bounds__(kOmniThreads, 1)
    find_sections(const __grid_constant__ OmniParams params, const OmniPlan plan) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  OmniCounts running_counts{};
  scan_counts(threadIdx.x < blockIdx.x ? plan.chunk_counts[threadIdx.x] : OmniCounts{},
              running_counts);
  scan_chunk<true>(params, plan, running_counts);
}

__global__ void __launch_bounds__(kOmniThreads)
    write_section_positions(const __grid_constant__ OmniParams params, const OmniPlan plan,
                            Fault* record) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint32_t section_count = compute_section_positions(params, plan, record);
  if (threadIdx.x == 0) *plan.section_count = section_count;
}

__global__ void __launch_bounds__(kOmniThreads)
    write_omni_positions(const __grid_constant__ OmniParams params, const OmniPlan plan,
                         Fault* record) {
  wait_for_previous_kernel();
  write_tokens(params, plan, *plan.section_count, record);
}

}  // namespace

int64_t get_workspace_bytes(const OmniParams& params) {
  WorkspaceAllocator allocator(nullptr);
  make_plan(params, allocator);
  return allocator.get_used_bytes();
}

void launch_op(const OmniParams& params, const LaunchContext& context) {
  WorkspaceAllocator allocator(context.workspace);
  const OmniPlan plan = make_plan(params, allocator);
  if (!plan.chunk_counts) {
    return enqueue_kernel<Start::kEarly>(write_omni_positions_in_one_block, 1, kOmniThreads,
                                         context, params, plan, context.record);
  }
  enqueue_kernel<Start::kEarly>(count_omni_chunks, plan.chunks.count, kOmniThreads, context, params,
                                plan);
  enqueue_kernel<Start::kEarly>(find_sections, plan.chunks.count, kOmniThreads, context, params,
                                plan);
  enqueue_kernel<Start::kEarly>(write_section_positions, 1, kOmniThreads, context, params, plan,
                                context.record);
  enqueue_kernel<Start::kEarly>(write_omni_positions,
                                get_block_count(params.token_count, kOmniThreads), kOmniThreads,
                                context, params, plan, context.record);
}

}  // namespace serveops::cuda
