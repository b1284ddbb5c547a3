#include "csrc_common/ops/step/pack_step.h"

namespace serveops::cpu {

Fault launch_op(const PackStepParams& shared_params, Threads) {
  // The compiler knows that no store aliases a local copy, and so does not reload its fields.
  const PackStepParams params = shared_params;
  int64_t start = params.cu_seqlens[0] = 0;
  for (int64_t slot = 0; slot < params.state.slot_count; ++slot) {
    const auto [first_column, token_count, total_len, fault] = params.get_slot_chunk(slot);
    if (fault) return fault;
    const int64_t end = start + token_count;
    const int64_t last_entry_index =
        token_count > 0 ? int64_t{params.get_block_entry(first_column + token_count - 1)} : -1;
    for (int64_t entry_index = params.get_block_entry(first_column);
         entry_index <= last_entry_index; ++entry_index) {
      if (!params.has_block(slot, entry_index))
        return Fault::create(Op::pack_step, ErrorCode::kBlock, slot, entry_index);
    }
    if (end > params.capacity) return Fault::create(Op::pack_step, ErrorCode::kCapacity, slot, end);

    for (int32_t token = 0; token < token_count; ++token)
      params.write_token(start + token, slot, first_column + token, total_len);
    params.write_lengths(slot, first_column, start, end);
    for (int64_t offset = 0; offset < params.width; ++offset) {
      params.write_logit_row(slot, offset, first_column, total_len, start, end);
    }
    start = end;
  }
  for (; start < params.capacity; ++start) params.write_padding(start);
  return {};
}

}  // namespace serveops::cpu
