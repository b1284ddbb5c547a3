// Splits an Omni batch into sections: a run of placeholders and the text after it. Each prompt
// starts a section too, whose run may be empty.
#pragma once

#include "csrc_common/ops/positions/omni.h"
#include "csrc_cuda/positions/mrope_tokens.cuh"

namespace serveops::cuda {

constexpr int kOmniThreads = 512, kTokensPerThread = 4;
constexpr int kOmniTileSize = kOmniThreads * kTokensPerThread;

// Counts of tokens, or of rows or runs, by their kind.
struct OmniCounts {
  uint32_t image_count, video_count, audio_count, text_count, section_count;
  // The low 31 bits count the ids of -1 with which the unmasked tokens end. kHasOtherToken is set
  // if any other unmasked token precedes them.
  uint32_t trailing_padding;

  static constexpr uint32_t kHasOtherToken = 1u << 31;

  __device__ static OmniCounts create(int kind, bool starts_section = false,
                                      bool is_padding = false) {
    return {kind == kImages, kind == kVideos,
            kind == kAudios, kind == kOmniText,
            starts_section,  is_padding ? 1u : kind == kOmniMasked ? 0u : kHasOtherToken};
  }

  // Associative, but not commutative: `other` must follow these tokens.
  __device__ OmniCounts operator+(const OmniCounts& other) const {
    const bool is_all_padding = other.trailing_padding < kHasOtherToken;
    return {image_count + other.image_count,
            video_count + other.video_count,
            audio_count + other.audio_count,
            text_count + other.text_count,
            section_count + other.section_count,
            other.trailing_padding + (is_all_padding ? trailing_padding : 0)};
  }

  __device__ uint32_t get_queue_count(int queue_index) const {
    return queue_index == kImages   ? image_count
           : queue_index == kVideos ? video_count
                                    : audio_count;
  }

  __device__ uint32_t count_trailing_padding() const { return trailing_padding & ~kHasOtherToken; }

  __device__ uint32_t count_unmasked_tokens() const {
    return image_count + video_count + audio_count + text_count;
  }
};

// Returns `running_counts` plus the counts of all earlier threads, and adds the block's sum to
// `running_counts`.
__device__ __forceinline__ OmniCounts scan_counts(const OmniCounts& thread_counts,
                                                  OmniCounts& running_counts) {
  using BlockScan = cub::BlockScan<OmniCounts, kOmniThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename BlockScan::TempStorage storage;
  OmniCounts prefix_counts, block_sum;
  BlockScan(storage).ExclusiveScan(
      thread_counts, prefix_counts, OmniCounts{},
      [](const OmniCounts& a, const OmniCounts& b) { return a + b; }, block_sum);
  __syncthreads();
  prefix_counts = running_counts + prefix_counts;
  running_counts = running_counts + block_sum;
  return prefix_counts;
}

struct Section {
  uint32_t first_token;
  OmniCounts prefix_counts;
  OmniItem item;
  OmniPosition origin;
  OmniText text;
};

// A token's section, and how many unmasked tokens of the batch come before it.
struct alignas(8) TokenLocation {
  uint32_t section_index, unmasked_index;
};

constexpr uint32_t kNoSection = ~uint32_t{0};

struct OmniPlan {
  ChunkLayout chunks;
  OmniCounts* chunk_counts;  // Null if one block processes all tokens.
  TokenLocation* locations;
  // Valid input has fewer than `section_capacity` sections. An extra entry marks the end of the
  // last section.
  int64_t section_capacity;
  Section* sections;
  uint32_t* section_count;  // Reset to 0 if the input is invalid.
  int32_t* used_rows;       // Each queue's non-padding rows, `max_queue_length` apart.
  int64_t max_queue_length;
  int32_t* frame_chunk_indices;  // Indexed by a video's first placeholder plus its frame.
};

// Whether the placeholder `token` follows text or `prompt_start`, skipping masked tokens.
__device__ __forceinline__ bool is_run_start(const OmniParams& params, int64_t token,
                                             int64_t prompt_start) {
  int kind = kOmniMasked;
#pragma unroll 1
  while (kind == kOmniMasked && token > prompt_start) kind = params.get_token_kind(--token);
  return kind >= kOmniText;
}

// Adds this block's chunk to `running_counts`. If `kWritesSections`, `running_counts` must hold the
// counts of all earlier chunks, and the chunk's sections and token locations are written.
template <bool kWritesSections>
__device__ __forceinline__ void scan_chunk(const OmniParams& params, const OmniPlan& plan,
                                           OmniCounts& running_counts) {
  const int64_t chunk_begin = blockIdx.x * plan.chunks.size, token_limit = get_token_limit(params);
#pragma unroll 1
  for (int64_t tile_start = chunk_begin;
       tile_start < chunk_begin + plan.chunks.size && tile_start <= params.token_count;
       tile_start += kOmniTileSize) {
    const int64_t first_token = tile_start + threadIdx.x * kTokensPerThread;
    int kinds[kTokensPerThread];
    bool is_section_start[kTokensPerThread], is_padding[kTokensPerThread];
#pragma unroll
    for (int u = 0; u < kTokensPerThread; ++u) {
      kinds[u] =
          first_token + u < token_limit ? params.get_token_kind(first_token + u) : kOmniMasked;
      is_padding[u] = kinds[u] == kOmniText && params.is_padding(first_token + u);
    }
    OmniCounts thread_counts{};
    Prompt prompt{0, 0, 0};
#pragma unroll
    for (int u = 0; u < kTokensPerThread; ++u) {
      const int64_t token = first_token + u;
      is_section_start[u] = false;
      if (token < token_limit) {
        if (token >= prompt.end) prompt = find_prompt(params, token);
        const bool may_start_run =
            kinds[u] < kOmniText && (u == 0 || kinds[u ? u - 1 : 0] >= kOmniText);
        is_section_start[u] =
            token == prompt.start || (may_start_run && is_run_start(params, token, prompt.start));
      }
      thread_counts =
          thread_counts + OmniCounts::create(kinds[u], is_section_start[u], is_padding[u]);
    }
    OmniCounts prefix_counts = scan_counts(thread_counts, running_counts);
#pragma unroll
    for (int u = 0; u < kTokensPerThread; ++u) {
      if (!kWritesSections) break;
      const int64_t token = first_token + u;
      if ((is_section_start[u] || token == params.token_count) &&
          prefix_counts.section_count <= plan.section_capacity) {
        plan.sections[prefix_counts.section_count].first_token = token;
        plan.sections[prefix_counts.section_count].prefix_counts = prefix_counts;
      }
      if (token == params.token_count)
        *plan.section_count = min_int64(prefix_counts.section_count, plan.section_capacity);
      if (token < params.token_count) {
        const uint32_t section_index = prefix_counts.section_count + is_section_start[u] - 1;
        plan.locations[token] = {kinds[u] == kOmniMasked ? kNoSection : section_index,
                                 prefix_counts.count_unmasked_tokens()};
      }
      prefix_counts =
          prefix_counts + OmniCounts::create(kinds[u], is_section_start[u], is_padding[u]);
    }
  }
}

}  // namespace serveops::cuda
