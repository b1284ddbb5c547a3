// One rank's shard of a vocabulary.
#pragma once

#include "csrc_common/core/argument.h"

namespace serveops {

struct VocabShard {
  int64_t org_start, org_size;
  int64_t added_start, added_size;
  int64_t added_offset;  // The local index of the first added id.

  static VocabShard create(Op op, int64_t org_start, int64_t org_end, int64_t padding,
                           int64_t added_start, int64_t added_end) {
    expect_between(op, "org_vocab_start_index", org_start, 0, INT64_MAX);
    expect_between(op, "org_vocab_end_index", org_end, org_start, INT64_MAX);
    expect_between(op, "added_vocab_start_index", added_start, 0, INT64_MAX);
    expect_between(op, "added_vocab_end_index", added_end, added_start, INT64_MAX);
    if (max_int64(org_start, added_start) < min_int64(org_end, added_end)) {
      reject_argument(Error::kValue, op, "the vocabulary ranges must not overlap, got [", org_start,
                      ", ", org_end, ") and [", added_start, ", ", added_end, ")");
    }
    const int64_t org_size = org_end - org_start, added_size = added_end - added_start;
    expect_between(op, "num_org_vocab_padding", padding, 0, INT64_MAX - org_size - added_size);
    return {org_start, org_size, added_start, added_size, org_size + padding};
  }

  // Returns the minimum row count of the embedding table. Trailing padding is optional.
  int64_t get_row_count() const { return added_size > 0 ? added_offset + added_size : org_size; }

  // Whether a table of `row_count` rows must be that of the whole vocabulary. Padding after the
  // added ids, which the bounds do not describe, is valid: up to 32 rows, or half of the shard's
  // width.
  bool is_unsharded_size(int64_t row_count) const {
    const int64_t min_vocab_size = max_int64(org_start + org_size, added_start);
    const int64_t extra_row_count = row_count - (added_offset + added_size);
    return min_vocab_size > org_size && row_count >= min_vocab_size &&
           extra_row_count > max_int64(added_offset / 2, 32);
  }

  // Returns the row of `id` in this shard's table, or -1.
  SERVEOPS_INLINE int64_t get_local_index(int64_t id) const {
    const int64_t org_index = wrapping_sub(id, org_start),
                  added_index = wrapping_sub(id, added_start);
    const int64_t added_row =
        is_in_range(added_index, added_size) ? wrapping_sub(added_index, -added_offset) : -1;
    return is_in_range(org_index, org_size) ? org_index : added_row;
  }
};

}  // namespace serveops
