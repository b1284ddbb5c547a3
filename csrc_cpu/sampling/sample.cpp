// The ops that read whole rows of logits: sample, top_logprobs and sampling_mask.
#include "csrc_common/ops/sampling/sample.h"

#include <algorithm>
#include <bit>
#include <functional>

#include "csrc_common/ops/sampling/sampling_mask.h"
#include "csrc_common/ops/sampling/top_logprobs.h"
#include "csrc_cpu/runtime/threads.h"
#include "csrc_cpu/sampling/ranked_row.h"

namespace serveops::cpu {
namespace {

// Calls `body(row, request, ranked_row)` for each row, up to the first that has a fault.
template <class Params, class Body>
Fault for_each_row(const Params& params, Threads threads, Body body) {
  const MaskedLogits& logits = params.logits;
  const int64_t grain_size = kGrainBytes / sizeof(float) / max_int64(logits.vocab_size, kGroupSize);
  return parallel_for_with_fault(threads, logits.row_count, grain_size,
                                 [&](int64_t begin, int64_t end) {
                                   RankedRow ranked_row(logits);
                                   Fault fault;
                                   for (int64_t row = begin; row < end && !fault; ++row) {
                                     body(row, params.load_request(row, fault), ranked_row);
                                   }
                                   return fault;
                                 });
}

int64_t sample_row(const SampleParams& params, int64_t row, const SampleParams::Request& request,
                   RankedRow& ranked_row) {
  if (!request.filters.is_active) return -1;
  if (request.filters.is_greedy()) return find_argmax(params.logits, row);
  if (!ranked_row.load_row(row)) return -1;
  return ranked_row.sample_token(request.filters, request.noise);
}

void write_logprobs(const TopLogprobsParams& params, int64_t row,
                    const TopLogprobsParams::Request& request, RankedRow& ranked_row) {
  const auto& [filters, token] = request;
  if (!filters.is_active || !ranked_row.load_row(row)) {
    params.write_token(row, token, Normaliser::create_invalid(), 0);
    for (int index = 0; index < params.k; ++index) {
      params.write_top_entry(row, index, Normaliser::create_invalid(), 0);
    }
    return;
  }
  const Cutoff cutoff = ranked_row.find_cutoff(filters, INFINITY);
  const WeightSum total_weight =
      ranked_row.sum_weights(cutoff.threshold, filters.get_scale()) - cutoff.removed_weight;
  const Normaliser normaliser{ranked_row.get_max_logit(), filters.temperature,
                              compute_log_weight(total_weight), cutoff};
  const uint32_t last_id = params.logits.vocab_size - 1;
  const int64_t rank = token < 0 ? 0
                                 : ranked_row.count_tokens(make_sort_key(
                                       params.logits.load_masked_logit(row, token), last_id));
  params.write_token(row, token, normaliser, rank);
  if (params.k == 0) return;
  std::vector<Key>& keys = ranked_row.select_top_keys(params.k, make_sort_key(-INFINITY, last_id));
  std::sort(keys.begin(), keys.end(), std::greater());
  for (int index = 0; index < params.k; ++index) {
    params.write_top_entry(row, index, normaliser, keys[index]);
  }
}

void write_mask(const SamplingMaskParams& params, int64_t row, const Filters& filters,
                RankedRow& ranked_row) {
  const int64_t word_count = params.get_word_count();
  uint32_t* const words = params.bitmask + row * word_count;
  int32_t* const ids = params.ids + row * params.max_ids;
  std::fill_n(words, word_count, 0);
  std::fill_n(ids, params.max_ids, -1);
  if (filters.is_active && ranked_row.load_row(row)) {
    const Key threshold = ranked_row.find_cutoff(filters, INFINITY).threshold;
    ranked_row.write_bitmask(get_mask_threshold(filters, ranked_row.get_max_logit(), threshold),
                             words);
  }
  int64_t kept_count = 0;
  for (int64_t word_index = 0; word_index < word_count; ++word_index) {
    uint32_t word = words[word_index];
    for (; word && kept_count < params.max_ids; word &= word - 1) {
      ids[kept_count++] = word_index * 32 + std::countr_zero(word);
    }
    if (word) kept_count += std::popcount(word);
  }
  params.counts[row] = kept_count;
}

}  // namespace

Fault launch_op(const SampleParams& params, Threads threads) {
  return for_each_row(params, threads,
                      [&](int64_t row, const auto& request, RankedRow& ranked_row) {
                        params.tokens[row] = sample_row(params, row, request, ranked_row);
                      });
}

Fault launch_op(const TopLogprobsParams& params, Threads threads) {
  return for_each_row(params, threads, std::bind_front(write_logprobs, std::cref(params)));
}

Fault launch_op(const SamplingMaskParams& params, Threads threads) {
  return for_each_row(params, threads,
                      [&](int64_t row, const auto& request, RankedRow& ranked_row) {
                        write_mask(params, row, request.filters, ranked_row);
                      });
}

}  // namespace serveops::cpu
