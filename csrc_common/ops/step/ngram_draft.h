#pragma once

#include "csrc_common/ops/step/overlap.h"
#include "csrc_common/ops/step/sequences.h"
#include "csrc_common/ops/step/state.h"

namespace serveops {

// A search compares up to this many tokens at each position of the history.
constexpr int64_t kMaxNgram = 1024;

struct DraftBudget {
  int32_t total_len = 0;
  int32_t max_draft_count = 0;
  Fault fault;
};

// Columns [end - length, end) of the history equal its last `length` tokens.
struct NgramMatch {
  int32_t length = 0, end = 0;
};

struct NgramParams {
  StepState state;
  SlotTable max_lens;
  int64_t k;
  int32_t min_n, max_n;
  int32_t* draft_lens;

  SERVEOPS_INLINE DraftBudget get_draft_budget(int64_t slot) const {
    const int64_t computed_len = state.computed_lens.get_value(slot),
                  total_len = state.total_lens.get_value(slot);
    const int64_t row_length = state.get_row_length(),
                  max_len = clamp(max_lens.get_value(slot), 0, row_length);
    if (!is_in_range(total_len, row_length + 1) || !is_in_range(computed_len, row_length + 1)) {
      const bool is_total_valid = is_in_range(total_len, row_length + 1);
      const ErrorCode code = is_total_valid ? ErrorCode::kComputedLength : ErrorCode::kTotalLength;
      return {
          0, 0,
          Fault::create(Op::ngram_draft_, code, slot, is_total_valid ? computed_len : total_len)};
    }
    const int64_t draft_count =
        computed_len == total_len - 1 ? clamp(max_len - total_len - 1, 0, k) : 0;
    return {static_cast<int32_t>(total_len), static_cast<int32_t>(draft_count)};
  }

  SERVEOPS_INLINE NgramMatch compare_suffix(int64_t slot, int32_t total_len,
                                            int32_t match_end) const {
    int32_t match_length = 0;
    while (match_length < max_n && match_length < match_end &&
           state.token_ids.get_value(slot, match_end - 1 - match_length) ==
               state.token_ids.get_value(slot, total_len - 1 - match_length)) {
      ++match_length;
    }
    return {match_length, match_end};
  }

  // Writes every `index_stride`-th draft from `first_index` on, and returns the slot's number of
  // drafts.
  SERVEOPS_INLINE int32_t write_drafts(int64_t slot, const DraftBudget& budget,
                                       const NgramMatch& match, int32_t first_index,
                                       int32_t index_stride) const {
    if (match.length < min_n) return 0;
    const NgramDrafts<SlotRow> drafts{{state.token_ids, slot}, match.end, budget.total_len};
    const int32_t draft_count = drafts.count_drafts(budget.max_draft_count);
    for (int64_t index = first_index; index < draft_count; index += index_stride) {
      state.token_ids.set_value(slot, budget.total_len + index, drafts[index]);
    }
    return draft_count;
  }
};
SERVEOPS_DECLARE_KERNELS(NgramParams)

template <class Host>
Tensor<Host> ngram_draft_(const Tensor<Host>& token_ids, const Tensor<Host>& computed_lens,
                          const Tensor<Host>& total_lens, const Tensor<Host>& max_lens, Dim<Host> k,
                          Dim<Host> min_n, Dim<Host> max_n) {
  constexpr Op op = Op::ngram_draft_;
  Host host(op, token_ids);
  const StateArguments state(host, token_ids, computed_lens, total_lens);
  const Argument max_lens_view = view_slot_values(host, "max_lens", max_lens);
  NgramParams params{};
  if constexpr (Host::kRuns) {
    params = {state.create_state(), SlotTable::create(max_lens_view), k,
              static_cast<int32_t>(min_n), static_cast<int32_t>(max_n)};
    max_lens_view.expect_row_count(params.state.slot_count);
    expect_between(op, "k", k, 0, kMaxInt32);
    expect_between(op, "min_n", min_n, 1, kMaxNgram);
    if (max_n < min_n || max_n > kMaxNgram) {
      reject_argument(Error::kValue, op, "max_n must be between min_n (", min_n, ") and ",
                      kMaxNgram, ", got ", max_n);
    }
    expect_exclusive_memory(host, state.token_ids, token_ids,
                            {state.computed_lens, state.total_lens, max_lens_view});
  }

  auto draft_lens = host.allocate_tensor({host.get_shape(token_ids)[0]}, DType::kInt32);
  if constexpr (Host::kRuns) {
    params.draft_lens = get_data_as<int32_t>(host, draft_lens);
    host.launch_op(params);
  }
  return draft_lens;
}

}  // namespace serveops
