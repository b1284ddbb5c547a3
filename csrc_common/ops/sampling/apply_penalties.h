#pragma once

#include "csrc_common/ops/sampling/penalties.h"

namespace serveops {

template <class Host>
void apply_penalties_(const Tensor<Host>& logits, const Tensor<Host>& token_ids,
                      const Tensor<Host>& prompt_lens, const Tensor<Host>& total_lens,
                      const OptionalTensor<Host>& repetition_tensor,
                      const OptionalTensor<Host>& frequency_tensor,
                      const OptionalTensor<Host>& presence_tensor, double repetition,
                      double frequency, double presence) {
  Host host(Op::apply_penalties_, logits);
  const Argument logits_view = view_logits(host, logits);
  [[maybe_unused]] const PenaltyParams params = make_penalty_params(
      host, logits_view, token_ids, prompt_lens, total_lens, repetition_tensor, frequency_tensor,
      presence_tensor, repetition, frequency, presence, /*rows=*/{});
  if constexpr (Host::kRuns) {
    logits_view.expect_writable_layout();
    host.launch_op(params);
  }
}

}  // namespace serveops
