// The kernels between the collectives of serveops.distributed.
#include <functional>

#include "csrc_common/ops/shards/row_merge.h"
#include "csrc_common/ops/shards/shard_summary.h"
#include "csrc_common/ops/shards/shard_totals.h"
#include "csrc_cpu/sampling/group_loops.h"
#include "csrc_cpu/sampling/load_floats.h"

namespace serveops::cpu {
namespace {

// Calls `visit_token(logit, id)` for each token of the shard. A masked token is -inf.
template <class Visit>
void for_each_token(const ShardLogits& logits, int64_t row, Visit visit_token) {
  for (const ShardLogits::Range& range : logits.ranges) {
    for (int64_t first_column = 0; first_column < range.vocab_size; first_column += kGroupSize) {
      float group_logits[kGroupSize];
      const int token_count = min_int64(kGroupSize, range.vocab_size - first_column);
      load_floats(range, row, first_column, token_count, group_logits);
      for (int i = 0; i < token_count; ++i) {
        const uint32_t id = range.first_id + first_column + i;
        visit_token(logits.is_allowed(row, id) ? group_logits[i] : -INFINITY, id);
      }
    }
  }
}

int64_t get_grain_size(const ShardLogits& logits) {
  return kGrainBytes / sizeof(float) / max_int64(logits.get_token_count(), kGroupSize);
}

// Reduces `keys` to the candidates, in descending order. The token with the highest noise has a
// higher score than all lower keys, so each round removes about half of the remaining keys.
void filter_candidates(std::vector<Key>& keys, const SummaryHeader& header) {
  const auto hash_key = [noise = header.get_noise()](Key key) {
    return noise.hash_token(get_key_id(key));
  };
  std::erase_if(keys, [](Key key) { return get_key_logit(key) == -INFINITY; });
  auto unprocessed_end = keys.end();
  // Logits derived from the noise could need a round for each key, so the rounds are limited.
  for (int round_index = 0;
       round_index < kPivotCount && unprocessed_end - keys.begin() > kGroupSize; ++round_index) {
    const Key max_noise_key =
        *std::ranges::min_element(keys.begin(), unprocessed_end, {}, hash_key);
    unprocessed_end = keys.erase(std::remove_if(keys.begin(), unprocessed_end,
                                                [&](Key key) { return key <= max_noise_key; }),
                                 unprocessed_end);
    unprocessed_end = keys.insert(unprocessed_end, max_noise_key);
  }
  std::sort(keys.begin(), keys.end(), std::greater());
  ScoredToken best_token;
  size_t candidate_count = 0;
  for (const Key key : keys) {
    const ScoredToken scored_token = score_key(key, header);
    if (has_higher_score(scored_token, best_token))
      best_token = scored_token, keys[candidate_count++] = key;
  }
  keys.resize(candidate_count);
}

void write_summary(const ShardSummaryParams& params, int64_t row, std::vector<Key>& keys) {
  SummaryHeader header = params.get_header(row);
  const Filters& filters = header.filters;
  keys.clear();
  if (filters.is_active) {
    for (int64_t word_index = 0; word_index < header.mask_word_count; ++word_index) {
      header.mask_checksum +=
          hash_mask_word(params.logits.mask.load_word(row, word_index), word_index);
    }
    for_each_token(params.logits, row, [&](float logit, uint32_t id) {
      header.max_logit = std::max(header.max_logit, logit == logit ? logit : INFINITY);
      keys.push_back(make_sort_key(logit, id));
    });
  }
  if (header.max_logit == INFINITY) keys.clear();
  if (params.layout.has_candidates(filters)) {
    filter_candidates(keys, header);
    if (filters.is_unfiltered() && !keys.empty()) keys = {keys.back()};
    if (std::ssize(keys) > params.layout.width) header.set_fault(params.make_overflow_fault(row));
  } else {
    const auto keys_end =
        keys.begin() + min_int64(params.layout.get_highest_key_count(filters), keys.size());
    std::partial_sort(keys.begin(), keys_end, keys.end(), std::greater());
    keys.erase(keys_end, keys.end());
  }
  keys.resize(params.layout.width);
  keys.resize(kMaxTopLogprobs);
  *params.get_summary(row) = header;
  std::ranges::copy(keys, params.get_keys(row));
}

Totals compute_totals(const ShardLogits& logits, int64_t row, const Plan& plan) {
  Totals totals{};
  const int pivot_count = plan.get_active_pivot_count();
  if (pivot_count == 0) return totals;
  const float scale = plan.header.filters.get_scale();
  for_each_token(logits, row, [&](float logit, uint32_t id) {
    const int pivot_index = count_keys_above(plan.pivots, pivot_count, make_sort_key(logit, id));
    if (pivot_index == pivot_count) return;
    ++totals.counts[pivot_index];
    if (logit < plan.min_weighted_logit) return;
    totals.weights[pivot_index] +=
        quantize_weight<uint32_t>(compute_exp2((logit - plan.header.max_logit) * scale));
  });
  std::partial_sum(totals.counts, totals.counts + pivot_count, totals.counts);
  std::partial_sum(totals.weights, totals.weights + pivot_count, totals.weights);
  return totals;
}

struct SingleThreadGroup {
  static void for_each(int item_count, auto body) {
    for (int index = 0; index < item_count; ++index) body(index);
  }
  static void run_in_one_thread(auto body) { body(); }
  static uint32_t increment_counter(uint32_t& counter) { return counter++; }
};

}  // namespace

Fault launch_op(const ShardSummaryParams& params, Threads threads) {
  parallel_for(threads, params.logits.get_row_count(), get_grain_size(params.logits),
               [&](int64_t row, int64_t end_row) {
                 std::vector<Key> keys;
                 for (; row < end_row; ++row) write_summary(params, row, keys);
               });
  return {};
}

Fault launch_op(const ShardTotalsParams& params, Threads threads) {
  parallel_for(threads, params.logits.get_row_count(), get_grain_size(params.logits),
               [&](int64_t row, int64_t end_row) {
                 for (; row < end_row; ++row)
                   params.totals[row] = compute_totals(params.logits, row, params.plans[row]);
               });
  return {};
}

Fault launch_op(const ShardMergeParams& params, Threads threads) {
  const int64_t grain_size = kGrainBytes / sizeof(Plan);
  return parallel_for_with_fault(
      threads, params.row_count, grain_size, [&](int64_t row, int64_t end_row) {
        MergeScratch scratch;
        Fault fault;
        for (; row < end_row && !fault; ++row) {
          fault = RowMerge<SingleThreadGroup>(params, row, params.get_row_summaries(row), scratch)
                      .merge_row();
        }
        return fault;
      });
}

}  // namespace serveops::cpu
