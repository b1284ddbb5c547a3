// A rank's later messages: the count and weight of its tokens at or above each pivot of a plan.
#pragma once

#include "csrc_common/ops/shards/messages.h"
#include "csrc_common/ops/shards/shard_logits.h"

namespace serveops {

struct ShardTotalsParams {
  ShardLogits logits;
  const Plan* plans;
  Totals* totals;
};
SERVEOPS_DECLARE_KERNELS(ShardTotalsParams)

template <class Host>
Tensor<Host> shard_totals(const Tensor<Host>& logits, const OptionalTensor<Host>& token_bitmask,
                          const Tensor<Host>& plans, Dim<Host> org_start, Dim<Host> org_end,
                          Dim<Host> padding, Dim<Host> added_start, Dim<Host> added_end) {
  Host host(Op::shard_totals, logits);
  const Argument logits_view = view_logits(host, logits),
                 mask_view = view_token_bitmask(host, token_bitmask);
  const Argument plans_view = view_words(host, "plans", plans, 2);
  const Dim<Host> batch_size = host.get_shape(logits)[0];
  auto totals = host.allocate_tensor({batch_size, Dim<Host>(kWordsOf<Totals>)}, DType::kInt64);
  if constexpr (Host::kRuns) {
    const VocabShard shard =
        VocabShard::create(logits_view.op, org_start, org_end, padding, added_start, added_end);
    host.launch_op(ShardTotalsParams{ShardLogits::create(logits_view, mask_view, shard),
                                     view_messages<Plan>(host, plans_view, plans, batch_size),
                                     get_data_as<Totals>(host, totals)});
  }
  return totals;
}

}  // namespace serveops
