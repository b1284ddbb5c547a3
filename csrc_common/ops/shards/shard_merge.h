// Computes each row's next Plan from a collective's result: first from all ranks' summaries, then
// from the sum of their Totals and the previous plans. The other results are final after the last
// collective of a row's last stage. row_merge.h implements the merge for every device.
#pragma once

#include "csrc_common/ops/shards/messages.h"

namespace serveops {

// Each rank's summary of one row.
struct RowSummaries {
  const int64_t* data;
  int64_t stride;

  SERVEOPS_INLINE const int64_t* get_words(int64_t rank) const { return data + rank * stride; }
  SERVEOPS_INLINE const SummaryHeader& get_header(int64_t rank) const {
    return *reinterpret_cast<const SummaryHeader*>(get_words(rank));
  }
  SERVEOPS_INLINE const Key* get_keys(int64_t rank) const {
    return reinterpret_cast<const Key*>(&get_header(rank) + 1);
  }
};

struct ShardMergeParams {
  Op op;
  int64_t row_count, rank_count;
  KeyListLayout layout;
  int64_t max_top_k;
  int digit_count;  // The kPivotBits-bit digits that distinguish any two logits.
  const int64_t* summaries;
  const Totals* totals;
  const Plan* previous_plans;  // Null in the first merge.
  Plan* plans;
  int64_t* results;
  float* token_logprobs;
  int64_t* top_ids;
  float* top_logprobs;

  // Returns the word count of a summary without its trailing zeros.
  SERVEOPS_INLINE int get_used_summary_words() const {
    return kWordsOf<SummaryHeader> + layout.width;
  }

  SERVEOPS_INLINE RowSummaries get_row_summaries(int64_t row) const {
    return {previous_plans ? nullptr : summaries + row * kSummaryWords, row_count * kSummaryWords};
  }
};
SERVEOPS_DECLARE_KERNELS(ShardMergeParams)

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>> shard_merge(
    const Tensor<Host>& received, const OptionalTensor<Host>& previous_plans, bool is_sampling,
    Dim<Host> k, Dim<Host> width, Dim<Host> max_top_k, Dim<Host> digits) {
  const Op op = is_sampling ? Op::sample : Op::top_logprobs;
  Host host(op, received);
  const Argument received_view = view_words(host, "received", received, previous_plans ? 2 : 3);
  const Argument plans_view =
      previous_plans ? view_words(host, "previous_plans", *previous_plans, 2) : Argument{};
  const Dim<Host> batch_size = host.get_shape(received)[previous_plans ? 0 : 1];
  ShardMergeParams params{op};
  if constexpr (Host::kRuns) {
    expect_between(op, "k", k, 0, is_sampling ? 0 : kMaxTopLogprobs);
    expect_between(op, "digits", digits, 1, ceil_div(32, kPivotBits));
    params.row_count = batch_size, params.max_top_k = max_top_k, params.digit_count = digits;
    params.layout.k = is_sampling ? -1 : k;
    if (previous_plans) {
      params.totals = view_messages<Totals>(host, received_view, received, batch_size);
      params.previous_plans = view_messages<Plan>(host, plans_view, *previous_plans, batch_size);
    } else {
      if (received_view.sizes[2] != kSummaryWords)
        received_view.reject_shape(kSummaryWords, " words in a row");
      expect_between(op, "the number of ranks", received_view.sizes[0], 1, 1 << 16);
      expect_between(op, "width", width, max_int64(k, 1), kMaxTopLogprobs);
      params.rank_count = received_view.sizes[0], params.layout.width = width;
      params.summaries = static_cast<const int64_t*>(view_ints(host, received_view, received).data);
    }
  }

  auto plans = host.allocate_tensor({batch_size, Dim<Host>(kWordsOf<Plan>)}, DType::kInt64);
  auto results = host.allocate_tensor({batch_size}, DType::kInt64);
  auto token_logprobs =
      host.allocate_tensor({is_sampling ? Dim<Host>(0) : batch_size}, DType::kFloat32);
  auto top_ids = host.allocate_tensor({batch_size, k}, DType::kInt64);
  auto top_values = host.allocate_tensor({batch_size, k}, DType::kFloat32);
  if constexpr (Host::kRuns) {
    params.plans = get_data_as<Plan>(host, plans);
    params.results = get_data_as<int64_t>(host, results);
    params.token_logprobs = get_data_as<float>(host, token_logprobs);
    params.top_ids = get_data_as<int64_t>(host, top_ids);
    params.top_logprobs = get_data_as<float>(host, top_values);
    host.launch_op(params);
  }
  return {std::move(plans), std::move(results), std::move(token_logprobs), std::move(top_ids),
          std::move(top_values)};
}

}  // namespace serveops
