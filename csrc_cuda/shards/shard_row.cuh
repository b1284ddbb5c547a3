// One row of a shard, read by one block.
#pragma once

#include "csrc_common/ops/shards/shard_logits.h"
#include "csrc_cuda/sampling/logit_fragment.cuh"

namespace serveops::cuda {

// One of a shard's two ranges of ids. The ids in a LogitFragment are relative to `first_id`.
struct ShardRange {
  GroupedLogits logits;
  uint32_t first_id;

  __device__ Key load_key(int64_t row, const LogitFragment& fragment, int index) const {
    const uint32_t column = min_int64(fragment.get_id(index), logits.vocab_size - 1);
    return make_sort_key(logits.load_logit(row, column), first_id + column);
  }

  // Returns a mask of the fragment's tokens whose keys, with global ids, are >= `threshold`.
  __device__ __forceinline__ uint32_t match_threshold(const LogitFragment& fragment,
                                                      Key threshold) const {
    const float threshold_logit = get_key_logit(threshold);
    if (get_key_id(threshold) < first_id)
      return fragment.match_logits_at_least(get_next_float(threshold_logit));
    uint32_t last_column = get_key_id(threshold) - first_id;
    if (threshold_logit == -INFINITY)
      last_column = min_int64(last_column, logits.vocab_size - 1);  // Padding is -inf too.
    return fragment.match_keys_from(make_sort_key(threshold_logit, last_column));
  }
};

struct ShardRows {
  ShardRange ranges[2];
  TokenBitmask mask;

  static ShardRows create(const ShardLogits& logits) {
    const auto make_shard_range = [](const ShardLogits::Range& range) {
      return ShardRange{GroupedLogits::create({range, {nullptr, -1, 0, 0}}), range.first_id};
    };
    return {{make_shard_range(logits.ranges[0]), make_shard_range(logits.ranges[1])}, logits.mask};
  }

  // Calls `visit_fragment(range, fragment)` with whole warps. Masked tokens are -inf.
  template <class Visit>
  __device__ __forceinline__ void for_each_fragment(int64_t row, Visit visit_fragment) const {
    const uint32_t subwarp_index = threadIdx.x % 32 / kGroupLanes;
#pragma unroll 1
    for (const ShardRange& range : ranges) {
#pragma unroll 1
      for (uint32_t group_index = threadIdx.x / kGroupLanes;
           group_index - subwarp_index < range.logits.group_count;
           group_index += kRowThreads / kGroupLanes) {
        LogitFragment fragment(range.logits, row, group_index);
        if (mask) fragment.keep_tokens(load_allowed_bits(row, range, fragment));
        visit_fragment(range, fragment);
      }
    }
  }

 private:
  // A range may start anywhere in a word of the mask.
  __device__ __forceinline__ uint32_t load_allowed_bits(int64_t row, const ShardRange& range,
                                                        const LogitFragment& fragment) const {
    uint32_t token_mask = 0;
#pragma unroll
    for (int index = 0; index < kFragmentSize; index += 4) {
      const uint32_t id = range.first_id + fragment.get_id(index);
      const uint64_t word_pair =
          uint64_t{mask.load_word(row, id / 32 + 1)} << 32 | mask.load_word(row, id / 32);
      token_mask |= static_cast<uint32_t>(word_pair >> id % 32 & 15) << index;
    }
    return token_mask;
  }
};

}  // namespace serveops::cuda
