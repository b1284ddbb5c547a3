// The work of shard_merge on one row, for a ThreadGroup that shares a MergeScratch:
//
//   for_each(count, body)      calls `body(index)` for each index, in any order, then a barrier
//   run_in_one_thread(body)    calls `body()` in one thread, then a barrier
//   increment_counter(counter) adds 1 atomically, and returns the previous value
#pragma once

#include "csrc_common/ops/shards/header_merge.h"

namespace serveops {

struct MergeScratch {
  Plan plan;
  Totals totals;
  Key key_lower_bound, candidates[kPivotCount];
  uint32_t candidate_count;
  uint32_t weights[kMaxTopLogprobs];
  alignas(ScoredToken) char scored_tokens[kMaxTopLogprobs * sizeof(ScoredToken)];
};

template <class ThreadGroup>
class RowMerge {
 public:
  SERVEOPS_INLINE RowMerge(const ShardMergeParams& params, int64_t row, RowSummaries summaries,
                           MergeScratch& scratch)
      : params_(params),
        layout_(params.layout),
        row_(row),
        summaries_(summaries),
        scratch_(scratch),
        plan_(scratch.plan) {}

  // Only the thread that executes `run_in_one_thread` returns the row's fault.
  SERVEOPS_INLINE Fault merge_row() {
    params_.previous_plans ? merge_totals() : merge_summaries();
    ThreadGroup::for_each(kPivotCount, [&](int i) { plan_.pivots[i] = get_pivot(i); });
    ThreadGroup::for_each(kWordsOf<Plan>,
                          [&](int i) { copy_word(params_.plans + row_, &plan_, i); });
    ThreadGroup::for_each(max_int64(layout_.k, 0) + 1, [&](int i) { write_result(i); });
    return fault_;
  }

 private:
  SERVEOPS_INLINE static void copy_word(void* destination, const void* source, int word_index) {
    typedef int64_t __attribute__((may_alias)) Word;
    static_cast<Word*>(destination)[word_index] = static_cast<const Word*>(source)[word_index];
  }

  SERVEOPS_INLINE void merge_summaries() {
    const int64_t zero = 0;
    ThreadGroup::for_each(kWordsOf<Plan>, [&](int i) {
      copy_word(reinterpret_cast<int64_t*>(&plan_) + i, &zero, 0);
    });
    ThreadGroup::run_in_one_thread([&] { start_plan(); });
    if (!is_valid()) return;
    // Each rank selected its keys with the requested `top_k`, before the merge compared it with V.
    const Filters& requested_filters = summaries_.get_header(0).filters;
    if (layout_.is_sampling() && requested_filters.is_greedy())
      return ThreadGroup::run_in_one_thread([&] { finish_row(get_key_id(find_highest_key())); });
    if (layout_.has_candidates(requested_filters))
      return merge_candidates(requested_filters.is_unfiltered() ? 1 : layout_.width);
    merge_highest_keys(layout_.get_highest_key_count(requested_filters));
    if (!layout_.has_top_k_keys(requested_filters))
      return ThreadGroup::run_in_one_thread([&] { begin_search(); });
    if (requested_filters.is_top_k_before_top_p()) {
      ThreadGroup::for_each(requested_filters.top_k, [&](int i) { compute_weight_and_score(i); });
    }
    ThreadGroup::run_in_one_thread([&] {
      if (requested_filters.is_top_k_before_top_p()) {
        filter_top_k_keys(requested_filters.top_k, Plan::kUnknown);
        if (layout_.is_sampling()) return;
      } else {
        plan_.deferred_top_k = requested_filters.top_k;
      }
      enter_stage(Plan::kFinal);
    });
  }

  SERVEOPS_INLINE bool is_valid() const { return fabsf(plan_.header.max_logit) < INFINITY; }

  SERVEOPS_INLINE void start_plan() {
    const SummaryHeader merged_header =
        HeaderMerge(params_, row_, summaries_, fault_).merge_headers();
    const Filters& filters = merged_header.filters;
    plan_.header = merged_header;
    const float max_gap = layout_.is_sampling() ? kMaxLogitGap : INFINITY;
    plan_.min_p_threshold = get_min_p_threshold(filters, merged_header.max_logit, max_gap);
    plan_.min_weighted_logit =
        get_key_logit(get_top_p_floor(filters, merged_header.max_logit, max_gap));
    plan_.total_weight = Plan::kUnknown, plan_.kept_count = filters.top_k ? filters.top_k : kLastId;
    scratch_.candidate_count = 0;
  }

  SERVEOPS_INLINE Key find_highest_key() const {
    Key highest_key = 0;
    for (int64_t rank = 0; rank < params_.rank_count; ++rank) {
      if (const Key key = summaries_.get_keys(rank)[0]; key > highest_key) highest_key = key;
    }
    return highest_key;
  }

  // Calls `visit_key(key)` for the first `key_count` keys of every rank. The ranks are interleaved,
  // so that the high keys, which cost the most, are in few warps.
  template <class Visit>
  SERVEOPS_INLINE void for_each_key(int key_count, Visit visit_key) const {
    const int rank_count = params_.rank_count;
    ThreadGroup::for_each(rank_count * key_count, [&](int i) {
      const Key key = summaries_.get_keys(i % rank_count)[i / rank_count];
      if (key) visit_key(key);
    });
  }

  SERVEOPS_INLINE void merge_highest_keys(int key_count) {
    // If every rank has ceil(key_count / rank_count) keys >= `key_lower_bound`, no lower key is in
    // the top `key_count`.
    ThreadGroup::run_in_one_thread([&] {
      const int last_index = (key_count - 1) / static_cast<int>(params_.rank_count);
      Key key_lower_bound = ~Key{0};
      for (int64_t rank = 0; rank < params_.rank_count; ++rank) {
        const Key key = summaries_.get_keys(rank)[last_index];
        if (key < key_lower_bound) key_lower_bound = key;
      }
      scratch_.key_lower_bound = key_lower_bound;
    });
    for_each_key(key_count, [&](Key key) {
      if (key < scratch_.key_lower_bound) return;
      int key_rank = 0;
      for (int64_t rank = 0; rank < params_.rank_count && key_rank < key_count; ++rank) {
        key_rank += count_keys_above(summaries_.get_keys(rank), key_count, key);
      }
      if (key_rank < key_count) plan_.keys[key_rank] = key;
    });
  }

  SERVEOPS_INLINE ScoredToken* get_scored_tokens() const {
    return reinterpret_cast<ScoredToken*>(scratch_.scored_tokens);
  }

  SERVEOPS_INLINE void compute_weight_and_score(int key_rank) {
    const Key key = plan_.keys[key_rank];
    const bool has_weight = key && get_key_logit(key) >= plan_.min_weighted_logit;
    const float exponent =
        (get_key_logit(key) - plan_.header.max_logit) * plan_.header.filters.get_scale();
    scratch_.weights[key_rank] = has_weight ? quantize_weight<uint32_t>(exp2f(exponent)) : 0;
    if (layout_.is_sampling()) {
      get_scored_tokens()[key_rank] = has_weight ? score_key(key, plan_.header) : ScoredToken{};
    }
  }

  // Applies top-p and min-p to the row's `top_k` highest keys, which are in `plan_.keys`. top_p is
  // a fraction of `total_weight`, or of the weight of those keys if `total_weight` is
  // Plan::kUnknown.
  SERVEOPS_INLINE void filter_top_k_keys(uint32_t top_k, WeightSum total_weight) {
    const Filters& filters = plan_.header.filters;
    if (total_weight == Plan::kUnknown) {
      total_weight = 0;
      for (uint32_t i = 0; i < top_k; ++i) total_weight += scratch_.weights[i];
    }
    const WeightSum top_p_position =
        filters.top_p == 1 ? total_weight : get_top_p_position(filters, total_weight);
    const Key min_p_threshold = plan_.min_p_threshold;
    WeightSum kept_weight = 0;
    uint32_t kept_count = 0;
    // These loops have no early exit, so a GPU thread can load ahead.
    for (uint32_t i = 0; i < top_k; ++i) {
      const bool is_kept = (kept_weight <= top_p_position) & (plan_.keys[i] >= min_p_threshold);
      kept_weight += scratch_.weights[i] & -uint32_t{is_kept}, kept_count += is_kept;
    }
    plan_.kept_count = kept_count, plan_.total_weight = kept_weight;
    if (!layout_.is_sampling()) return;
    ScoredToken best_token;
    for (uint32_t i = 0; i < kept_count; ++i) {
      best_token.keep_higher_score(ScoredToken{get_scored_tokens()[i]});
    }
    finish_row(best_token.id);
  }

  // Scores increase along each rank's list, so a candidate is compared only with each rank's last
  // key above it.
  SERVEOPS_INLINE void merge_candidates(int keys_per_rank) {
    for_each_key(keys_per_rank, [&](Key key) {
      if (key < plan_.min_p_threshold) return;
      const ScoredToken scored_token = score_key(key, plan_.header);
      for (int64_t rank = 0; rank < params_.rank_count; ++rank) {
        const Key* const rank_keys = summaries_.get_keys(rank);
        const int higher_key_count = count_keys_above(rank_keys, keys_per_rank, key);
        if (higher_key_count &&
            has_higher_score(score_key(rank_keys[higher_key_count - 1], plan_.header),
                             scored_token))
          return;
      }
      const uint32_t list_index = ThreadGroup::increment_counter(scratch_.candidate_count);
      if (list_index < kPivotCount) scratch_.candidates[list_index] = key;
    });
    const int candidate_count = min_int64(scratch_.candidate_count, kPivotCount);
    ThreadGroup::for_each(candidate_count, [&](int i) {
      int key_rank = 0;
      for (int j = 0; j < candidate_count; ++j)
        key_rank += scratch_.candidates[j] > scratch_.candidates[i];
      plan_.keys[key_rank] = scratch_.candidates[i];
    });
    ThreadGroup::run_in_one_thread([&] {
      // The last pivot is reserved for the whole row's weight.
      if (candidate_count == kPivotCount) {
        fault_ = Fault::create(params_.op, ErrorCode::kCandidateCount, row_, kPivotCount - 1);
        return;
      }
      plan_.key_count = candidate_count;
      const Filters& filters = plan_.header.filters;
      if (filters.top_k || filters.top_p < 1) return begin_search();
      finish_row(get_key_id(plan_.keys[max_int64(candidate_count, 1) - 1]));
    });
  }

  // `sample` needs no threshold, only the total weight of which top_p is a fraction.
  SERVEOPS_INLINE void begin_search() {
    const Filters& filters = plan_.header.filters;
    const bool needs_top_k_weight = filters.top_p < 1 && filters.is_top_k_before_top_p();
    if (filters.top_k && (!layout_.is_sampling() || needs_top_k_weight)) {
      return enter_stage(Plan::kTopK);
    }
    finish_top_k_stage();
  }

  SERVEOPS_INLINE void finish_top_k_stage() {
    enter_stage(!layout_.is_sampling() && plan_.header.filters.top_p < 1 ? Plan::kTopP
                                                                         : Plan::kFinal);
  }

  SERVEOPS_INLINE void enter_stage(Plan::Stage stage) {
    plan_.stage = stage;
    // After top-p, `top_logprobs` needs the weight that min-p keeps, which may be smaller.
    if (stage == Plan::kFinal && !layout_.is_sampling() && !plan_.deferred_top_k) {
      plan_.min_weighted_logit = get_key_logit(plan_.min_p_threshold);
    }
    plan_.pivot_count = stage != Plan::kFinal   ? kPivotCount
                        : layout_.is_sampling() ? get_candidate_count() + 1
                                                : 3;
    plan_.known_digit_count = plan_.ordinal = plan_.count_above_range = plan_.weight_above_range =
        0;
  }

  SERVEOPS_INLINE void finish_row(int64_t result) {
    plan_.stage = Plan::kDone, plan_.result = result;
  }

  SERVEOPS_INLINE int get_candidate_count() const {
    return clamp(plan_.key_count, 0, kPivotCount - 1);
  }

  // Returns the lowest ordinal in the range of the search pivot at `pivot_index`.
  SERVEOPS_INLINE uint32_t get_pivot_ordinal(int pivot_index) const {
    const int shift = max_int64(32 - kPivotBits * (clamp(plan_.known_digit_count, 0, 32) + 1), 0);
    return plan_.ordinal + (static_cast<uint32_t>(kPivotCount - 1 - pivot_index) << shift);
  }

  SERVEOPS_INLINE Key get_pivot(int pivot_index) const {
    Key key = 0;
    if (plan_.stage != Plan::kFinal) {
      key = Key{get_pivot_ordinal(pivot_index)} << 32;
    } else if (layout_.is_sampling()) {
      if (pivot_index < get_candidate_count()) key = plan_.keys[pivot_index] + 1;
    } else if (pivot_index < 2) {
      const float logit = plan_.header.token_logit;
      key = pivot_index == 0 ? make_sort_key(logit, plan_.header.query) + 1
                             : make_sort_key(logit, kLastId);
    }
    // Kernels compare floats, so no pivot may encode a NaN or -inf.
    const Key min_key = make_sort_key(-FLT_MAX, kLastId),
              max_key = make_sort_key(INFINITY, kLastId);
    return key < min_key ? min_key : key > max_key ? max_key : key;
  }

  SERVEOPS_INLINE void merge_totals() {
    ThreadGroup::for_each(kWordsOf<Plan> + kWordsOf<Totals>, [&](int i) {
      if (i < kWordsOf<Plan>) return copy_word(&plan_, params_.previous_plans + row_, i);
      copy_word(&scratch_.totals, params_.totals + row_, i - kWordsOf<Plan>);
    });
    if (plan_.deferred_top_k) return filter_deferred_top_k();
    ThreadGroup::run_in_one_thread([&] {
      if (plan_.stage == Plan::kTopK || plan_.stage == Plan::kTopP) return search_next_digit();
      if (plan_.stage == Plan::kFinal)
        layout_.is_sampling() ? select_candidate() : rank_queried_token();
    });
  }

  // The last pivot of Plan::kFinal has measured the whole row's weight.
  SERVEOPS_INLINE void filter_deferred_top_k() {
    const int top_k = clamp(plan_.deferred_top_k, 0, kMaxTopLogprobs);
    ThreadGroup::for_each(top_k, [&](int i) { compute_weight_and_score(i); });
    ThreadGroup::run_in_one_thread([&] {
      plan_.deferred_top_k = 0;
      filter_top_k_keys(top_k, scratch_.totals.weights[layout_.is_sampling() ? 0 : 2]);
      if (!layout_.is_sampling()) rank_queried_token();
    });
  }

  // Finds the next digit of the threshold logit. Only the count of kept tokens at that logit is
  // needed, so the search does not compare ids.
  SERVEOPS_INLINE void search_next_digit() {
    const auto& [weights, counts] = scratch_.totals;
    const bool is_top_p = plan_.stage == Plan::kTopP;
    if (plan_.known_digit_count == 0) {
      if (plan_.total_weight == Plan::kUnknown) plan_.total_weight = weights[kPivotCount - 1];
      if (!is_top_p && counts[kPivotCount - 1] <= plan_.kept_count) return finish_top_k_stage();
      const Filters& filters = plan_.header.filters;
      const WeightSum total_weight =
          filters.is_top_k_before_top_p() ? plan_.total_weight : weights[kPivotCount - 1];
      plan_.search_target =
          is_top_p ? get_top_p_position(filters, total_weight) : plan_.kept_count - 1;
    }
    int pivot_index = 0;
    while (pivot_index < kPivotCount - 1 &&
           (is_top_p ? weights[pivot_index] : counts[pivot_index]) <= plan_.search_target) {
      ++pivot_index;
    }
    if (pivot_index)
      plan_.count_above_range = counts[pivot_index - 1],
      plan_.weight_above_range = weights[pivot_index - 1];
    plan_.ordinal = get_pivot_ordinal(pivot_index);
    if (++plan_.known_digit_count < params_.digit_count) return;

    const WeightSum tie_weight = (weights[pivot_index] - plan_.weight_above_range) /
                                 max_int64(counts[pivot_index] - plan_.count_above_range, 1);
    const uint64_t kept_tie_count =
        1 + (is_top_p ? (plan_.search_target - plan_.weight_above_range) / max_int64(tie_weight, 1)
                      : plan_.search_target - plan_.count_above_range);
    // Both filters keep a prefix of the same order, so the shorter prefix is their intersection.
    if (plan_.count_above_range + kept_tie_count <= plan_.kept_count) {
      plan_.kept_count = plan_.count_above_range + kept_tie_count;
      plan_.total_weight = plan_.weight_above_range + kept_tie_count * tie_weight;
    }
    is_top_p ? enter_stage(Plan::kFinal) : finish_top_k_stage();
  }

  // Selects the last candidate that the filters keep as the sampled token.
  SERVEOPS_INLINE void select_candidate() {
    const auto& [weights, counts] = scratch_.totals;
    const Filters& filters = plan_.header.filters;
    const WeightSum total_weight =
        plan_.total_weight == Plan::kUnknown ? weights[get_candidate_count()] : plan_.total_weight;
    const WeightSum top_p_position =
        filters.top_p == 1 ? Plan::kUnknown : get_top_p_position(filters, total_weight);
    int candidate_index = 1;
    while (candidate_index < get_candidate_count() && counts[candidate_index] < plan_.kept_count &&
           weights[candidate_index] <= top_p_position)
      ++candidate_index;
    finish_row(get_key_id(plan_.keys[candidate_index - 1]));
  }

  SERVEOPS_INLINE void rank_queried_token() {
    const auto& [weights, counts] = scratch_.totals;
    if (weights[2] < plan_.total_weight) plan_.total_weight = weights[2];
    plan_.token_key_rank = counts[0];
    finish_row(plan_.header.token_logit == -INFINITY ? plan_.header.end_id : counts[1]);
  }

  // An `index` below `k` is that of a top token. The last index is the row's queried token.
  SERVEOPS_INLINE void write_result(int index) const {
    const bool is_done = plan_.stage == Plan::kDone;
    if (layout_.is_sampling()) {
      params_.results[row_] = is_done ? plan_.result : -1;
      return;
    }
    const auto get_logprob = [&](float logit, uint64_t key_rank) {
      if (!is_done) return NAN;
      if (key_rank >= plan_.kept_count || logit < get_key_logit(plan_.min_p_threshold)) {
        return -INFINITY;
      }
      return (logit - plan_.header.max_logit) / plan_.header.filters.temperature -
             compute_log_weight(plan_.total_weight);
    };
    if (index < layout_.k) {
      const Key key = plan_.keys[index];
      params_.top_ids[row_ * layout_.k + index] = is_done ? int64_t{get_key_id(key)} : -1;
      params_.top_logprobs[row_ * layout_.k + index] = get_logprob(get_key_logit(key), index);
    } else {
      const bool is_valid_token = is_in_range(plan_.header.query, plan_.header.end_id);
      params_.results[row_] = is_valid_token && is_done ? plan_.result : 0;
      params_.token_logprobs[row_] =
          is_valid_token ? get_logprob(plan_.header.token_logit, plan_.token_key_rank) : -INFINITY;
    }
  }

  const ShardMergeParams& params_;
  const KeyListLayout layout_;
  const int64_t row_;
  const RowSummaries summaries_;
  MergeScratch& scratch_;
  Plan& plan_;
  Fault fault_;
};

}  // namespace serveops
