// Matching of token sequences. It has no standard library, so the AscendC kernels include it too.
//
// A `Row` is any type whose `operator[]` returns the token id at an index. An id of -1 is padding.
#pragma once

#include "csrc_common/core/portable.h"

namespace serveops {

// Returns the last index below `end` whose id is not -1, or -1 if there is none.
template <class Row>
SERVEOPS_INLINE int64_t find_last_token(const Row& row, int64_t end) {
  int64_t index = end - 1;
  while (index >= 0 && row[index] == -1) --index;
  return index;
}

// Whether `text[:text_end]` ends with `suffix[:suffix_end]`. Padding is skipped in both.
template <class Text, class Suffix>
SERVEOPS_INLINE bool has_suffix(const Text& text, int64_t text_end, const Suffix& suffix,
                                int64_t suffix_end) {
  while ((suffix_end = find_last_token(suffix, suffix_end)) >= 0) {
    text_end = find_last_token(text, text_end);
    if (text_end < 0 || text[text_end] != suffix[suffix_end]) return false;
  }
  return true;
}

// The tokens that followed a match at `row[match_end:total_len]`, repeated cyclically.
template <class Row>
struct NgramDrafts {
  Row row;
  int32_t match_end, total_len;

  SERVEOPS_INLINE int64_t operator[](int32_t index) const {
    return row[match_end + index % (total_len - match_end)];
  }

  // Returns `max_count`, or the index of the first negative id, which no sample can equal.
  SERVEOPS_INLINE int32_t count_drafts(int32_t max_count) const {
    for (int32_t index = 0; index < min_int64(max_count, total_len - match_end); ++index) {
      if (row[match_end + index] < 0) return index;
    }
    return max_count;
  }
};

}  // namespace serveops
