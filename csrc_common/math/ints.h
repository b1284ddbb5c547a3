// Contiguous int32 or int64 values, read as int64.
#pragma once

#include "csrc_common/core/portable.h"

namespace serveops {

struct Ints {
  const void* data = nullptr;  // Null for an optional argument that was omitted.
  int item_bytes = 0;

  SERVEOPS_INLINE explicit operator bool() const { return data != nullptr; }

  SERVEOPS_INLINE int64_t operator[](int64_t index) const {
#ifdef __CUDA_ARCH__
    // Two loads and no branch, so that a thread can have several indices in flight.
    const int is_int64 = item_bytes >> 3;
    const int32_t* words = static_cast<const int32_t*>(data) + (index << is_int64);
    const int32_t low_word = __ldg(words);
    const uint32_t high_word = __ldg(words + is_int64) >> (is_int64 ? 0 : 31);
    return static_cast<uint64_t>(high_word) << 32 | static_cast<uint32_t>(low_word);
#else
    return item_bytes == 8 ? static_cast<const int64_t*>(data)[index]
                           : static_cast<const int32_t*>(data)[index];
#endif
  }
};

// The token range of sequence `batch_index` in `cu_seqlens`.
struct Span {
  int64_t start, end;  // Clamped to 0 <= start <= end <= token_count.
  bool is_invalid;
  int64_t invalid_value;

  SERVEOPS_INLINE static Span create(const Ints& cu_seqlens, int64_t batch_index,
                                     int64_t token_count) {
    const int64_t start = cu_seqlens[batch_index], end = cu_seqlens[batch_index + 1];
    const int64_t clamped_start = clamp(start, 0, token_count),
                  clamped_end = clamp(end, clamped_start, token_count);
    const bool is_start_invalid = (start != clamped_start) | ((batch_index == 0) & (start != 0));
    return {clamped_start, clamped_end, is_start_invalid || end != clamped_end,
            is_start_invalid ? start : end};
  }
};

}  // namespace serveops
