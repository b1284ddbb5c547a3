// The messages of serveops.distributed, and the state that each rank keeps between collectives.
// docs/distributed.md describes the protocol. Each struct is a row of an int64 tensor.
#pragma once

#include "csrc_common/ops/sampling/gumbel_max.h"
#include "csrc_common/ops/sampling/top_logprobs.h"

namespace serveops {

// A summary is this header, then `width` keys in descending order, then zeros. Its size depends on
// no argument, so a rank whose arguments are invalid can still send one: all zeros.
struct SummaryHeader {
  int64_t round_count;    // The number of all-reduces that follow. Python reads word 0.
  uint64_t fault_header;  // The rank's Fault, so that all ranks report it and none blocks.
  int64_t fault_value;
  uint64_t query;  // The noise of `sample`, or the token of `top_logprobs`.
  Filters filters;
  float max_logit;          // +inf if the shard has an allowed NaN.
  float token_logit;        // -inf if another shard has the token.
  uint32_t range_checksum;  // The sum of `hash_id_range` over the shard's ranges of ids.
  uint32_t end_id;          // One past the shard's last id.
  uint32_t mask_word_count;
  uint32_t mask_checksum;  // The sum of `hash_mask_word` over the row; 0 with no token_bitmask.
  uint32_t call_checksum;  // A nonzero hash of the host arguments that ranks share.
  uint32_t logit_column_count;  // logits.shape[1].
  uint32_t shard_column_count;  // The columns that `shard` describes: its ids and its padding.

  SERVEOPS_INLINE Fault get_fault() const { return {fault_header, fault_value}; }
  SERVEOPS_INLINE void set_fault(const Fault& fault) {
    fault_header = fault.header, fault_value = fault.value;
  }

  SERVEOPS_INLINE GumbelNoise get_noise() const {
    return {{static_cast<uint32_t>(query >> 32), static_cast<uint32_t>(query)}};
  }

  SERVEOPS_INLINE bool has_same_request(const SummaryHeader& other) const {
    const Filters& other_filters = other.filters;
    return query == other.query && filters.temperature == other_filters.temperature &&
           filters.top_k == other_filters.top_k && filters.top_p == other_filters.top_p &&
           filters.min_p == other_filters.min_p && filters.order == other_filters.order;
  }
};

// Returns a checksum of the ids from `begin` to `end`. The terms of adjacent ranges cancel, so
// ranges that hold each id once sum to the checksum of the whole vocabulary.
SERVEOPS_INLINE uint32_t hash_id_range(uint32_t begin, uint32_t end) {
  return Philox::generate_block(0, end, 0).x - Philox::generate_block(0, begin, 0).x;
}

// The hash is a bijection of `word`, so a change of one word always changes the sum.
SERVEOPS_INLINE uint32_t hash_mask_word(uint32_t word, uint32_t index) {
  uint32_t hash = (word + index * 0x9E3779B9u) * 0x85EBCA6Bu;
  hash = (hash ^ hash >> 15) * 0xC2B2AE35u;
  return hash ^ hash >> 16;
}

// Which keys follow the header. `k` is that of `top_logprobs`, or -1 for `sample`.
struct KeyListLayout {
  int k, width;

  SERVEOPS_INLINE bool is_sampling() const { return k < 0; }

  // Whether the row's top-k fits in `width`, so that each rank sends its local top-k.
  SERVEOPS_INLINE bool has_top_k_keys(const Filters& filters) const {
    return filters.top_k && filters.top_k <= static_cast<uint32_t>(width);
  }

  // Whether the keys are candidates, rather than the shard's highest keys. A candidate has a higher
  // Gumbel score than every token with a higher key, so the argmax under any threshold is a
  // candidate. An unfiltered row sends only its last candidate.
  SERVEOPS_INLINE bool has_candidates(const Filters& filters) const {
    return is_sampling() && !has_top_k_keys(filters);
  }

  SERVEOPS_INLINE int get_highest_key_count(const Filters& filters) const {
    return max_int64(k, has_top_k_keys(filters) ? filters.top_k : 1);
  }
};

SERVEOPS_INLINE ScoredToken score_key(Key key, const SummaryHeader& header) {
  return header.get_noise().score_token(get_key_logit(key), get_key_id(key),
                                        header.filters.temperature);
}

SERVEOPS_INLINE bool has_higher_score(const ScoredToken& token, ScoredToken other_token) {
  const uint32_t other_id = other_token.id;
  other_token.keep_higher_score(token);
  return other_token.id != other_id;
}

// Returns how many of the first `key_count` descending `keys` are above `key`.
SERVEOPS_INLINE int count_keys_above(const Key* keys, int key_count, Key key) {
  int low = 0;
  while (low < key_count) {
    const int middle = (low + key_count) / 2;
    keys[middle] > key ? low = middle + 1 : key_count = middle;
  }
  return low;
}

constexpr int kPivotBits = 6, kPivotCount = 1 << kPivotBits;

// The tokens at or above each pivot. The all-reduce adds these as int64, and no count overflows.
struct Totals {
  WeightSum weights[kPivotCount];  // Of the logits >= Plan::min_weighted_logit.
  uint32_t counts[kPivotCount];    // Of the logits above -inf.
};

// The state of a row between collectives. It is the same on every rank.
struct Plan {
  // The quantity that the pivots measure. A row skips the stages that it does not need.
  enum Stage : int32_t { kInvalid, kTopK, kTopP, kFinal, kDone };
  static constexpr WeightSum kUnknown = ~WeightSum{0};

  SummaryHeader header;  // The merged header of all ranks.
  Stage stage;
  int32_t key_count, pivot_count;
  float min_weighted_logit;  // Lower logits have no weight in the next Totals.
  Key min_p_threshold;
  // With FilterOrder::kJoint, the count of top-k `keys` whose filtering needs the row's total
  // weight.
  int64_t deferred_top_k;
  WeightSum total_weight;      // The weight of the tokens that the filters so far keep.
  uint32_t kept_count;         // An upper bound on the number of kept tokens.
  int32_t known_digit_count;   // How many digits of the threshold's ordinal are known.
  uint32_t ordinal;            // The known digits, followed by zeros.
  uint32_t count_above_range;  // The tokens above all ordinals with those digits.
  WeightSum weight_above_range, search_target;
  int64_t result;           // The token of `sample`, or the rank of `top_logprobs`.
  uint64_t token_key_rank;  // How many keys are above the token's.
  Key pivots[kPivotCount];
  Key keys[kMaxTopLogprobs];

  SERVEOPS_INLINE int get_active_pivot_count() const {
    return stage == kInvalid || stage == kDone ? 0 : clamp(pivot_count, 0, kPivotCount);
  }
};

template <class Message>
constexpr int64_t kWordsOf = sizeof(Message) / sizeof(int64_t);

constexpr int64_t kSummaryWords = kWordsOf<SummaryHeader> + kMaxTopLogprobs;

template <class Host>
Argument view_words(Host& host, const char* name, const Tensor<Host>& tensor, int rank) {
  const Argument view = host.view_tensor(name, tensor);
  return view.expect_dtype(view.dtype == DType::kInt64, "int64")
      .expect_rank(rank, rank, rank == 2 ? "[B, words]" : "[ranks, B, words]");
}

template <class Message, class Host>
const Message* view_messages(Host& host, const Argument& view, const Tensor<Host>& tensor,
                             int64_t row_count) {
  if (view.sizes[0] != row_count || view.sizes[1] != kWordsOf<Message>) {
    view.reject_shape("shape [", row_count, ", ", kWordsOf<Message>, "]");
  }
  return static_cast<const Message*>(view_ints(host, view, tensor).data);
}

}  // namespace serveops
