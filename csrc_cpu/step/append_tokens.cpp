#include "csrc_common/ops/step/append_tokens.h"

#include <algorithm>

namespace serveops::cpu {
namespace {

bool is_stop_id(const SlotTable& stop_ids, int64_t slot, int64_t token) {
  for (int64_t column = 0; column < stop_ids.column_count; ++column) {
    if (stop_ids.get_value(slot, column) == token) return true;
  }
  return false;
}

// Writes the slot's `tokens` and `finish`, but not its state.
Fault verify_samples(const AppendParams& params, int64_t slot) {
  const AppendState append_state = params.read_state(slot);
  if (const Fault fault = params.check_state(slot, append_state)) return fault;
  const int64_t sample_count = append_state.is_scheduled() ? append_state.count_samples() : 0;
  int64_t* tokens = params.tokens + slot * params.get_samples_per_slot();
  AppendResult result;
  for (int32_t index = 0; index < sample_count && !result.is_final; ++index) {
    const int64_t token = tokens[index] = params.sampled.get_value(slot, index);
    const bool is_stop = is_stop_id(params.stop_ids, slot, token) ||
                         params.is_stop_sequence_completed(slot, append_state, index, 0, 1);
    result = params.verify_sample(slot, append_state, index, token, is_stop);
  }
  if (result.has_invalid_token) return params.make_token_fault(slot, result.appended_count);
  std::fill(tokens + result.appended_count, tokens + params.get_samples_per_slot(), -1);
  params.finish[slot] = static_cast<int32_t>(result.finish);
  return {};
}

void update_state(const AppendParams& params, int64_t slot) {
  const AppendState append_state = params.read_state(slot);
  if (!append_state.is_scheduled()) return;
  const int64_t* tokens = params.tokens + slot * params.get_samples_per_slot();
  int64_t appended_count = 0;
  for (; appended_count < params.get_samples_per_slot() && tokens[appended_count] >= 0;
       ++appended_count) {
    params.state.token_ids.set_value(slot, append_state.total_len + appended_count,
                                     tokens[appended_count]);
  }
  params.write_lengths(slot, append_state, appended_count,
                       static_cast<Finish>(params.finish[slot]));
}

}  // namespace

// Verifies all slots before it updates any, so that an invalid value leaves the state unchanged.
Fault launch_op(const AppendParams& params, Threads) {
  for (int64_t slot = 0; slot < params.state.slot_count; ++slot) {
    if (const Fault fault = verify_samples(params, slot)) return fault;
  }
  for (int64_t slot = 0; slot < params.state.slot_count; ++slot) update_state(params, slot);
  return {};
}

}  // namespace serveops::cpu
