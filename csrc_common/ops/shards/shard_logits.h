// One rank's columns of the logits, indexed by their ids in the whole vocabulary.
#pragma once

#include "csrc_common/ops/sampling/logits.h"
#include "csrc_common/ops/vocab/vocab_shard.h"

namespace serveops {

inline void expect_shard_columns(const VocabShard& shard, const Argument& logits) {
  if (logits.sizes[1] < shard.get_row_count()) {
    logits.reject_shape("at least the shard's ", shard.get_row_count(), " columns");
  }
  const int64_t end_id =
      max_int64(shard.org_start + shard.org_size, shard.added_start + shard.added_size);
  expect_between(logits.op, "the end of the shard", end_id, 0, kMaxInt32);
}

struct ShardLogits {
  // The original ids, and the added ones.
  struct Range : Logits {
    uint32_t first_id;
  };

  Range ranges[2];
  TokenBitmask mask;

  static ShardLogits create(const Argument& logits, const Argument& mask, const VocabShard& shard) {
    const Logits all_columns = Logits::create(logits);
    expect_shard_columns(shard, logits);
    const auto make_range = [&](int64_t first_id, int64_t token_count, int64_t first_column) {
      Range range{all_columns, 0};
      range.vocab_size = token_count;
      if (token_count == 0) return range;
      range.data += first_column * all_columns.token_stride * logits.item_bytes;
      range.first_id = first_id;
      return range;
    };
    // The vocabulary size is unknown until the merge, which checks the mask's width.
    return {
        {make_range(shard.org_start, shard.org_size, 0),
         make_range(shard.added_start, shard.added_size, shard.added_offset)},
        TokenBitmask::create(mask, Logits{nullptr, all_columns.dtype, all_columns.row_count, 0})};
  }

  SERVEOPS_INLINE int64_t get_row_count() const { return ranges[0].row_count; }
  SERVEOPS_INLINE uint32_t get_token_count() const {
    return ranges[0].vocab_size + ranges[1].vocab_size;
  }
  SERVEOPS_INLINE uint32_t get_end_id() const {
    return max_int64(ranges[0].first_id + ranges[0].vocab_size,
                     ranges[1].first_id + ranges[1].vocab_size);
  }

  SERVEOPS_INLINE bool is_allowed(int64_t row, uint32_t id) const {
    return !mask || mask.load_word(row, id / 32) >> id % 32 & 1;
  }

  // Returns -inf if `id` is masked or is outside the shard.
  SERVEOPS_INLINE float load_masked_logit(int64_t row, int64_t id) const {
#if defined(__CUDA_ARCH__) && __CUDACC_VER_MAJOR__ == 12
#pragma unroll 1  // nvcc 12.0 crashes on this loop otherwise.
#endif
    for (const Range& range : ranges) {
      const int64_t column = wrapping_sub(id, range.first_id);
      if (is_in_range(column, range.vocab_size) && is_allowed(row, id))
        return range.load_logit(row, column);
    }
    return -INFINITY;
  }
};

}  // namespace serveops
