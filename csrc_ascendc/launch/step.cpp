// Launches the kernels of the decode step.
#include "csrc_ascendc/arguments/step.h"

#include "csrc_ascendc/launch/support.h"
#include "csrc_common/ops/step/append_tokens.h"
#include "csrc_common/ops/step/ngram_draft.h"
#include "csrc_common/ops/step/pack_step.h"

namespace serveops::ascend {
namespace {

GmTable make_slot_table(const SlotTable& table, const StepState& state) {
  return make_table(table.data, table.is_int64 ? 8 : 4, state.slot_count, table.row_stride,
                    table.column_count, table.column_stride);
}

GmStepState make_step_state(const StepState& state) {
  return {state.slot_count, make_slot_table(state.token_ids, state),
          make_slot_table(state.computed_lens, state), make_slot_table(state.total_lens, state)};
}

}  // namespace

int launch_op(const PackStepParams& params, const LaunchContext& context) {
  const StepState& state = params.state;
  const int64_t slot_count = state.slot_count, capacity = params.capacity,
                logit_row_count = slot_count * params.width;
  const PackStepArgs args{make_step_state(state),
                          make_slot_table(params.quotas, state),
                          make_slot_table(params.block_table, state),
                          make_slot_table(params.draft_lens, state),
                          params.quota,
                          params.block_size,
                          capacity,
                          params.width,
                          params.vocab_size,
                          params.last_block,
                          make_array(params.ids.data, capacity, params.ids.is_int64 ? 8 : 4),
                          make_array(params.positions, capacity),
                          make_array(params.slots, capacity),
                          make_array(params.sources, capacity),
                          make_array(params.batch_ids, capacity),
                          make_array(params.cu_seqlens, slot_count + 1),
                          make_array(params.kv_lens, slot_count),
                          make_array(params.logit_indices, logit_row_count),
                          make_array(params.logit_rows, logit_row_count),
                          make_array(params.logit_lens, logit_row_count),
                          make_fault_target(Op::pack_step, context)};
  constexpr int64_t kBytesPerToken = 36;
  const int64_t cost_bytes = capacity * kBytesPerToken + logit_row_count * kBytesPerRow;
  return SERVEOPS_LAUNCH(
      pack_step, choose_core_count(cost_bytes, kBytesPerCore, context.core_count), args, context);
}

int launch_op(const AppendParams& params, const LaunchContext& context) {
  const StepState& state = params.state;
  if (state.slot_count == 0) return ACL_SUCCESS;
  const AppendArgs args{make_step_state(state),
                        make_slot_table(params.sampled, state),
                        make_slot_table(params.kv_lens, state),
                        make_slot_table(params.max_lens, state),
                        make_slot_table(params.stop_ids, state),
                        make_sequences(params.stop_sequences, state.slot_count),
                        make_slot_table(params.prompt_lens, state),
                        make_array(params.tokens, state.slot_count * params.get_samples_per_slot()),
                        make_array(params.finish, state.slot_count),
                        make_fault_target(Op::append_tokens_, context)};
  const int64_t core_count =
      choose_core_count(state.slot_count * 3 * kBytesPerCopy, kBytesPerCore, context.core_count);
  return SERVEOPS_LAUNCH(append_tokens, core_count, args, context);
}

int launch_op(const NgramParams& params, const LaunchContext& context) {
  const StepState& state = params.state;
  if (state.slot_count == 0) return ACL_SUCCESS;
  const NgramArgs args{make_step_state(state),
                       make_slot_table(params.max_lens, state),
                       params.k,
                       params.min_n,
                       params.max_n,
                       make_array(params.draft_lens, state.slot_count),
                       make_fault_target(Op::ngram_draft_, context)};
  return SERVEOPS_LAUNCH(ngram_draft, min_int64(state.slot_count, context.core_count), args,
                         context);
}

}  // namespace serveops::ascend
