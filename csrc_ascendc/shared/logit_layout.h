// The tiling of logit rows, and the workspace through which the sampler's launches communicate.
// Plain C++, for both the host and the kernels.
#pragma once

#include "csrc_common/core/portable.h"

namespace serveops::ascend {

// The tile size does not depend on the batch or the core count, so sums round the same in any call.
constexpr int64_t kLogitTileSize = 4096;

// An interleaved run is 32 bytes of 16-bit logits, the smallest block of a copy.
constexpr int32_t kPenaltyTileBits = 13, kInterleavedRunBits = 4;
constexpr int64_t kPenaltyTileSize = 1 << kPenaltyTileBits;

// Returns at least 1, since the settings of an empty row are still checked.
SERVEOPS_INLINE int64_t count_penalty_tiles(int64_t vocab_size) {
  return max_int64(ceil_div(vocab_size, kPenaltyTileSize), 1);
}

// Pivots split a row's values into buckets of about kBucketTokens. The threshold search can buffer
// kBufferTiles tiles.
constexpr int64_t kBucketTokens = 8192, kBufferTiles = 5, kMaxBuckets = 32;

// The maximum number of candidates that are tested against top_p for one row.
constexpr int32_t kMaxCandidates = 16;

SERVEOPS_INLINE int64_t choose_bucket_count(int64_t vocab_size) {
  if (vocab_size <= 2 * kBucketTokens) return 1;
  return min_int64(ceil_div(vocab_size, kBucketTokens), kMaxBuckets);
}

// The 32-bit words of a tile's summary. The buckets' counts follow, and then their weights.
enum SummaryWord : int32_t {
  kMaxLogitWord,  // +inf if the tile has a NaN.
  kArgmaxWord,
  kRankWord,         // For top_logprobs: the count of logits >= that of the row's token.
  kEarlierTiesWord,  // The count of logits that tie with that token and have a lower id.
  kSummaryHeaderWords,
};

// The 32-bit words of a candidate list. The id, logit and score of each candidate follow.
enum CandidateWord : int32_t {
  kEndTileWord,  // The end of the list's tile range, which starts at the list's index.
  kCandidateCountWord,
  kOmittedScoreWord,
  kCandidateHeaderWords,
};

// Each row has four sections, one for each launch that writes to it: the pivots, the tile
// summaries, the candidate lists and the masses above the candidates. Offsets are in words.
struct WorkspaceLayout {
  int64_t tile_count, bucket_count, max_candidates;

  SERVEOPS_INLINE int64_t get_summary_words() const {
    return kSummaryHeaderWords + 2 * bucket_count;
  }

  SERVEOPS_INLINE int64_t get_list_words() const {
    return max_candidates > 0 ? kCandidateHeaderWords + 3 * max_candidates : 0;
  }

  SERVEOPS_INLINE int64_t get_row_offset(int64_t row) const {
    const int64_t mass_words = max_candidates > 1 ? max_candidates + 1 : 0;
    return row *
           (bucket_count + tile_count * (get_summary_words() + get_list_words() + mass_words));
  }

  SERVEOPS_INLINE int64_t get_summary_offset(int64_t row, int64_t tile) const {
    return get_row_offset(row) + bucket_count + tile * get_summary_words();
  }

  SERVEOPS_INLINE int64_t get_list_offset(int64_t row, int64_t tile) const {
    return get_summary_offset(row, tile_count) + tile * get_list_words();
  }

  // Each tile has a mass for each of the row's `candidate_count` candidates, and one for min_p.
  SERVEOPS_INLINE int64_t get_mass_offset(int64_t row, int64_t tile,
                                          int64_t candidate_count) const {
    return get_list_offset(row, tile_count) + tile * (candidate_count + 1);
  }
};

}  // namespace serveops::ascend
