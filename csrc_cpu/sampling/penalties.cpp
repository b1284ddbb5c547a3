#include "csrc_common/ops/sampling/penalties.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "csrc_cpu/runtime/threads.h"
#include "csrc_cpu/sampling/load_floats.h"

namespace serveops::cpu {
namespace {

Fault check_rows(const PenaltyParams& params, int64_t begin, int64_t end) {
  Fault fault;
  for (int64_t row = begin; row < end && !fault; ++row) {
    const RowPenalties penalties = params.read_row_penalties(row, fault);
    if (!penalties.is_valid) continue;
    for (int64_t rule_index = 0; rule_index < params.rules.sequences.sequence_count && !fault;
         ++rule_index) {
      params.evaluate_rule(row, penalties, rule_index, fault);
    }
  }
  return fault;
}

void adjust_rows(const PenaltyParams& params, int64_t begin, int64_t end) {
  const Logits& logits = params.logits;
  std::vector<OccurrenceCount> occurrences(logits.vocab_size);  // Reset to zero after each row.
  std::vector<uint32_t> distinct_tokens;
  Fault ignored_fault;  // check_rows has already validated every row.
  for (int64_t row = begin; row < end; ++row) {
    const RowPenalties penalties = params.read_row_penalties(row, ignored_fault);
    float* const out = params.out ? params.out + row * logits.vocab_size : nullptr;
    if (!penalties.is_valid) {  // After check_rows, this is a padding row of adjust_logits.
      std::fill_n(out, logits.vocab_size, 0);
      continue;
    }
    if (out) load_floats(logits, row, 0, logits.vocab_size, out);
    for (int64_t rule_index = 0; rule_index < params.rules.sequences.sequence_count; ++rule_index) {
      const Bias bias = params.evaluate_rule(row, penalties, rule_index, ignored_fault);
      if (bias.column >= 0) out[bias.column] = add_bias(out[bias.column], bias.value);
    }
    if (penalties.is_identity()) continue;

    distinct_tokens.clear();
    const IdRow history = params.get_history(penalties.request_index);
    for (int64_t position = 0; position < penalties.total_len; ++position) {
      const int64_t token = params.get_column(history[position]);
      if (!is_in_range(token, logits.vocab_size)) continue;
      OccurrenceCount& occurrence_count = occurrences[token];
      if (occurrence_count == 0) distinct_tokens.push_back(token);
      occurrence_count = position < penalties.prompt_len ? kInPrompt : occurrence_count + kInOutput;
    }
    for (const uint32_t token : distinct_tokens) {
      const OccurrenceCount occurrence_count = std::exchange(occurrences[token], 0);
      if (out) {
        out[token] = penalties.penalize_logit(out[token], occurrence_count);
      } else {
        params.write_logit_in_place(
            row, token, penalties.penalize_logit(logits.load_logit(row, token), occurrence_count));
      }
    }
  }
}

}  // namespace

Fault launch_op(const PenaltyParams& params, Threads threads) {
  const int64_t row_count = params.logits.row_count;
  const int64_t row_bytes = params.max_len * 8 + (params.out ? params.logits.vocab_size * 4 : 0);
  const int64_t grain_size = kGrainBytes / max_int64(row_bytes, 8);
  const Fault fault = parallel_for_with_fault(
      threads, row_count, grain_size,
      [&](int64_t begin, int64_t end) { return check_rows(params, begin, end); });
  if (fault) return fault;
  parallel_for(threads, row_count, grain_size,
               [&](int64_t begin, int64_t end) { adjust_rows(params, begin, end); });
  return {};
}

}  // namespace serveops::cpu
