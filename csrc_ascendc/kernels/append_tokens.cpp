// append_tokens_. A slot has few samples, and each is verified only if the previous one was
// accepted, so the scalar unit does all the work. The cores partition the slots.
#include "csrc_ascendc/arguments/step.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/element_writer.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/step/id_row.h"
#include "csrc_common/ops/step/slot_rules.h"

namespace serveops::ascend {

__aicore__ inline AppendState read_append_state(const AppendArgs& args, int64_t slot) {
  return {read_int(args.state.computed_lens, slot),
          read_int(args.state.total_lens, slot),
          read_int(args.kv_lens, slot),
          read_int(args.max_lens, slot),
          args.state.token_ids.column_count,
          args.stop_sequences.sequence_count > 0 ? read_int(args.prompt_lens, slot) : 0};
}

__aicore__ inline bool is_stop_id(const AppendArgs& args, int64_t slot, int64_t token) {
  for (int64_t column = 0; column < args.stop_ids.column_count; ++column) {
    if (read_int(args.stop_ids, slot, column) == token) return true;
  }
  return false;
}

__aicore__ inline bool is_stop_sequence_completed(const GmSequences& sequences, int64_t slot,
                                                  const OutputRow<GmIdRow>& output, int64_t index) {
  for (int64_t sequence_index = 0; sequence_index < sequences.sequence_count; ++sequence_index) {
    const GmIdRow ids = get_sequence(sequences, slot, sequence_index);
    if (output.is_sequence_completed(index, ids, sequences.sequence_length)) return true;
  }
  return false;
}

// Verifies the samples of one slot. No token is appended if the call sets `error`.
__aicore__ inline AppendResult verify_samples(const AppendArgs& args, int64_t slot,
                                              const AppendState& append_state, SlotError& error) {
  error = append_state.check_lengths(args.sampled.column_count);
  if (error) return {};
  const GmIdRow token_ids = get_id_row(args.state.token_ids, slot);
  const GmIdRow samples = get_id_row(args.sampled, slot);
  const OutputRow<GmIdRow> output{token_ids, samples, append_state.prompt_len,
                                  append_state.total_len};
  AppendResult result;
  for (int32_t index = 0; index < append_state.count_samples() && !result.is_final; ++index) {
    const int64_t token = samples[index];
    const bool is_stop = is_stop_id(args, slot, token) ||
                         is_stop_sequence_completed(args.stop_sequences, slot, output, index);
    result = append_state.verify_sample(token_ids, token_ids.memory.item_bytes == 8, index, token,
                                        is_stop);
  }
  if (!result.has_invalid_token) return result;
  error = {ErrorCode::kToken, samples[result.appended_count]};
  return {};
}

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_append_tokens(AppendArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops;
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  FaultLog faults(args.faults);
  ElementWriter writer;
  IntStream<int64_t> tokens;
  IntStream<int32_t> finish_reasons;
  const GmStepState& state = args.state;
  const Range core_slots = get_core_range(state.slot_count);
  tokens.open_output(args.tokens, core_slots.begin * args.sampled.column_count);
  finish_reasons.open_output(args.finish, core_slots.begin);
  for (int64_t slot = core_slots.begin; slot < core_slots.end; ++slot) {
    const AppendState append_state = read_append_state(args, slot);
    SlotError error;
    const AppendResult result = append_state.is_scheduled()
                                    ? verify_samples(args, slot, append_state, error)
                                    : AppendResult{};
    ErrorRecord{error.code, error.invalid_value}.report_error(faults, slot);
    finish_reasons.append_value(static_cast<int32_t>(result.finish));
    for (int64_t index = 0; index < args.sampled.column_count; ++index) {
      const int64_t token =
          index < result.appended_count ? read_int(args.sampled, slot, index) : -1;
      tokens.append_value(token);
      if (token >= 0)
        writer.write_element(state.token_ids, slot, append_state.total_len + index, token);
    }
    if (!append_state.is_scheduled() || error) continue;
    const int64_t total_len = append_state.total_len + result.appended_count;
    writer.write_element(state.total_lens, slot, 0, total_len);
    writer.write_element(state.computed_lens, slot, 0,
                         append_state.get_next_computed_len(total_len, result.finish));
  }
  tokens.flush_values();
  finish_reasons.flush_values();
}
