#include "csrc_common/ops/step/ngram_draft.h"

#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {
namespace {

// Searches backwards, so that the first match of the greatest length is the latest.
template <class Token>
NgramMatch find_best_match(const NgramParams& params, int64_t slot, int32_t total_len) {
  const Token* history =
      reinterpret_cast<const Token*>(params.state.token_ids.get_low_word(slot, 0));
  const int64_t stride = params.state.token_ids.column_stride;
  const Token last_token = history[(total_len - 1) * stride];
  NgramMatch best_match;
  for (int32_t match_end = total_len - 1; match_end > 0; --match_end) {
    if (history[(match_end - 1) * stride] != last_token) continue;
    const NgramMatch match = params.compare_suffix(slot, total_len, match_end);
    if (match.length > best_match.length) best_match = match;
    if (best_match.length == params.max_n) break;
  }
  return best_match;
}

void write_slot_drafts(const NgramParams& params, int64_t slot) {
  const DraftBudget budget = params.get_draft_budget(slot);
  const auto find_match =
      params.state.token_ids.is_int64 ? find_best_match<int64_t> : find_best_match<int32_t>;
  const NgramMatch best_match =
      budget.max_draft_count > 0 ? find_match(params, slot, budget.total_len) : NgramMatch{};
  params.draft_lens[slot] = params.write_drafts(slot, budget, best_match, 0, 1);
}

}  // namespace

// Every slot is checked first, so that the state is unchanged if any has an invalid length.
Fault launch_op(const NgramParams& params, Threads threads) {
  const int64_t slot_count = params.state.slot_count;
  int64_t history_token_count = 0;
  for (int64_t slot = 0; slot < slot_count; ++slot) {
    const DraftBudget budget = params.get_draft_budget(slot);
    if (budget.fault) return budget.fault;
    if (budget.max_draft_count > 0) history_token_count += budget.total_len;
  }
  const int64_t slot_bytes = (history_token_count / max_int64(slot_count, 1) + 1) * sizeof(int32_t);
  parallel_for(threads, slot_count, kGrainBytes / slot_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) write_slot_drafts(params, slot);
  });
  return {};
}

}  // namespace serveops::cpu
