// The lengths of one request slot.
#pragma once

#include "csrc_ascendc/arguments/step.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_common/ops/step/slot_rules.h"

namespace serveops::ascend {

struct SlotLengths {
  const int64_t computed_len, total_len, row_length;

  __aicore__ inline SlotLengths(const GmStepState& state, int64_t slot)
      : computed_len(read_int(state.computed_lens, slot)),
        total_len(read_int(state.total_lens, slot)),
        row_length(state.token_ids.column_count) {}

  __aicore__ inline ErrorRecord check_lengths() const {
    const SlotError error = check_slot_lengths(computed_len, total_len, row_length);
    return {error.code, error.invalid_value};
  }
};

}  // namespace serveops::ascend
