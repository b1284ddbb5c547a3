// Reading M-RoPE's tokens: their kinds, their prompts, and counts of them.
#pragma once

#include "csrc_cuda/positions/mrope_grids.cuh"

namespace serveops::cuda {

// Up to this many tokens, each block counts all earlier tokens itself, which is faster than a
// second kernel.
constexpr int64_t kSinglePassTokens = 10240;

// Splits `params.token_count + 1` tokens into chunks. The thread of the extra token computes the
// state at the end of the batch.
inline ChunkLayout make_token_chunks(const MRopeParams& params) {
  return ChunkLayout::create(params.token_count + 1, kTileSize, 2048);
}

// Unmasked tokens of each kind.
struct TokenCounts {
  uint32_t text_count, image_count, video_count;

  __device__ static TokenCounts create(int kind) {
    return {kind == kText, kind == kImage, kind == kVideo};
  }

  __device__ TokenCounts operator+(const TokenCounts& other) const {
    return {text_count + other.text_count, image_count + other.image_count,
            video_count + other.video_count};
  }

  // Packs one tile's counts into ten bits each.
  __device__ uint32_t pack_bits() const {
    return text_count | image_count << 10 | video_count << 20;
  }
  __device__ static TokenCounts unpack_bits(uint32_t bits) {
    return {bits & 1023, bits >> 10 & 1023, bits >> 20};
  }
};

// Returns the first token after the last prompt.
__device__ __forceinline__ int64_t get_token_limit(const MRopeParams& params) {
  if (params.prompt_count == 0) return 0;
  return params.cu_seqlens ? clamp(params.cu_seqlens[params.prompt_count], 0, params.token_count)
                           : params.token_count;
}

// Reads the kinds of tokens `first_token + u * kTileSize`. A token >= `end` is kMasked.
template <int kTokenCount>
__device__ __forceinline__ void read_kinds(const MRopeParams& params, int64_t first_token,
                                           int64_t end, int (&kinds)[kTokenCount]) {
  int64_t values[kTokenCount];
  bool is_unmasked[kTokenCount];
#pragma unroll
  for (int u = 0; u < kTokenCount; ++u) {
    is_unmasked[u] = first_token + u * kTileSize < end;
    values[u] = is_unmasked[u] ? params.tokens[first_token + u * kTileSize] : 0;
  }
  if (params.mask) {
    dispatch_mask_type(params, [&](const auto* mask) {
#pragma unroll
      for (int u = 0; u < kTokenCount; ++u)
        is_unmasked[u] = (is_unmasked[u] ? mask[first_token + u * kTileSize] : 0) != 0;
    });
  }
#pragma unroll
  for (int u = 0; u < kTokenCount; ++u) {
    const int kind = values[u] == params.image_value   ? kImage
                     : values[u] == params.video_value ? kVideo
                                                       : kText;
    kinds[u] = is_unmasked[u] ? kind : kMasked;
  }
}

// Returns this thread's partial counts of tokens [begin, end).
__device__ __forceinline__ TokenCounts count_tokens(const MRopeParams& params, int64_t begin,
                                                    int64_t end) {
  constexpr int kTokensPerBatch = 8;
  TokenCounts counts{};
#pragma unroll 1
  for (int64_t first_token = begin + threadIdx.x; first_token < end;
       first_token += kTokensPerBatch * kTileSize) {
    int kinds[kTokensPerBatch];
    read_kinds(params, first_token, end, kinds);
    uint32_t packed_counts = 0;
#pragma unroll
    for (int kind : kinds) packed_counts += 1u << 10 * kind;  // kMasked adds to the top two bits.
    counts = counts + TokenCounts::unpack_bits(packed_counts & 0x3fffffff);
  }
  return counts;
}

struct Prompt {
  int64_t index, start, end;
};

// Returns the prompt that contains `token`, which must be below get_token_limit. Even for invalid
// cu_seqlens, the start is in [0, token].
__device__ __forceinline__ Prompt find_prompt(const MRopeParams& params, int64_t token) {
  if (!params.cu_seqlens) {
    const int64_t index = params.prompt_length.compute_quotient(token),
                  length = params.prompt_length.divisor;
    return {index, index * length, (index + 1) * length};
  }
  int64_t index = 0;
#pragma unroll 1
  for (int64_t step = int64_t{1} << (63 - __clzll(params.prompt_count)); step > 0; step >>= 1) {
    const int64_t candidate_index = min_int64(index + step, params.prompt_count - 1);
    if (params.cu_seqlens[candidate_index] <= token) index = candidate_index;
  }
  return {index, clamp(params.cu_seqlens[index], 0, token), params.cu_seqlens[index + 1]};
}

// Writes mm_token_type_ids for a prompt whose image tokens are delimited by markers.
// `last_markers` has one element per chunk, or is null for a single pass.
void mark_images(const MRopeParams& params, int32_t* token_types, int64_t* last_markers,
                 const LaunchContext& context);

}  // namespace serveops::cuda
