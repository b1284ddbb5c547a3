#pragma once

#include "csrc_common/ops/sampling/penalties.h"

namespace serveops {

template <class Host>
Tensor<Host> adjust_logits(const Tensor<Host>& logits, const Tensor<Host>& token_ids,
                           const Tensor<Host>& prompt_lens, const Tensor<Host>& total_lens,
                           const OptionalTensor<Host>& repetition_tensor,
                           const OptionalTensor<Host>& frequency_tensor,
                           const OptionalTensor<Host>& presence_tensor, double repetition,
                           double frequency, double presence,
                           const OptionalTensor<Host>& bias_sequences,
                           const OptionalTensor<Host>& bias_values,
                           const OptionalTensor<Host>& bias_until, const OptionalTensor<Host>& rows,
                           bool sharded, Dim<Host> org_start, Dim<Host> org_end, Dim<Host> padding,
                           Dim<Host> added_start, Dim<Host> added_end) {
  Host host(Op::adjust_logits, logits);
  PenaltyParams params = make_penalty_params(
      host, view_logits(host, logits), token_ids, prompt_lens, total_lens, repetition_tensor,
      frequency_tensor, presence_tensor, repetition, frequency, presence, rows);
  const Argument sequences_view = view_optional_tensor(host, "bias_sequences", bias_sequences)
                                      .expect_ints()
                                      .expect_rank(3, 3, "[R, S, G]");
  const Argument values_view =
      expect_numeric_dtype(view_optional_tensor(host, "bias_values", bias_values))
          .expect_rank(2, 2, "[R, S]");
  const Argument until_view = view_optional_tensor(host, "bias_until", bias_until)
                                  .expect_ints()
                                  .expect_rank(2, 2, "[R, S]");
  if ((sequences_view || values_view || until_view) && !(sequences_view && values_view)) {
    reject_argument(Error::kValue, params.op,
                    "bias rules need both bias_sequences and bias_values, got None for ",
                    sequences_view ? "bias_values" : "bias_sequences");
  }
  if constexpr (Host::kRuns) {
    if ((params.is_sharded = sharded)) {
      params.shard =
          VocabShard::create(params.op, org_start, org_end, padding, added_start, added_end);
      const Argument logits_view = view_logits(host, logits);
      expect_shard_columns(params.shard, logits_view);
      if (params.shard.is_unsharded_size(logits_view.sizes[1])) {
        logits_view.reject_shape("only the shard's ", params.shard.get_row_count(),
                                 " columns and its padding, not the whole vocabulary");
      }
    }
    if (sequences_view) {
      params.map.add_table(sequences_view);
      if (values_view.sizes[0] != sequences_view.sizes[0] ||
          values_view.sizes[1] != sequences_view.sizes[1]) {
        values_view.reject_shape("the leading sizes of bias_sequences, ",
                                 sequences_view.format_shape());
      }
      until_view.expect_shape_of(values_view);
      params.rules = {SequenceTable::create(sequences_view),
                      {values_view.data, values_view.item_bytes, 0, values_view.item_bytes,
                       values_view.dtype, true},
                      {until_view.data, until_view.item_bytes},
                      RuleStrides::create(values_view),
                      RuleStrides::create(until_view)};
    }
  }

  auto out = host.allocate_tensor(host.get_shape(logits), DType::kFloat32);
  if constexpr (Host::kRuns) {
    params.out = get_data_as<float>(host, out);
    host.launch_op(params);
  }
  return out;
}

}  // namespace serveops
