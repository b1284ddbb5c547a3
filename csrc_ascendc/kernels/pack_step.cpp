// pack_step. The packed tokens and the slots are each divided evenly among the cores. Each core
// computes the prefix sum of the chunks up to the end of its ranges, so no core waits for another.
#include "csrc_ascendc/arguments/step.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/step/packed_tokens.h"
#include "csrc_ascendc/device/step/slot_lengths.h"

namespace serveops::ascend {

// The columns that a slot requests. They are empty if the slot has an invalid input value.
struct Chunk {
  Range columns{0, 0};
  int64_t total_len = 0, max_block = 0;
  ErrorRecord error;
};

__aicore__ inline Chunk read_chunk(const PackStepArgs& args, int64_t slot) {
  const SlotLengths lengths(args.state, slot);
  const int64_t computed_len = lengths.computed_len, total_len = lengths.total_len;
  const int64_t quota = args.quotas.memory.address != 0 ? read_int(args.quotas, slot) : args.quota;
  const int64_t draft_count =
      args.draft_lens.memory.address != 0 ? read_int(args.draft_lens, slot) : 0;
  Chunk chunk{{0, 0}, total_len, 0, lengths.check_lengths()};
  chunk.error.check_value(quota >= 0, ErrorCode::kQuota, quota);
  if (chunk.error.has_error()) return chunk;
  chunk.error.check_value(
      is_in_range(draft_count, args.width) &&
          (computed_len == total_len || total_len + draft_count <= lengths.row_length),
      ErrorCode::kDraftLength, draft_count);
  if (chunk.error.has_error() || computed_len == total_len || quota == 0) return chunk;

  const int64_t end_column =
      computed_len + min_int64(total_len + draft_count - computed_len, quota);
  for (int64_t entry_index = computed_len / args.block_size;
       entry_index * args.block_size < end_column; ++entry_index) {
    const int64_t block_id = entry_index < args.block_table.column_count
                                 ? read_int(args.block_table, slot, entry_index)
                                 : -1;
    chunk.error.check_value(block_id >= 0 && block_id <= args.last_block, ErrorCode::kBlock,
                            entry_index);
    if (chunk.error.has_error()) return chunk;
    chunk.max_block = max_int64(chunk.max_block, block_id);
  }
  chunk.columns = {computed_len, end_column};
  return chunk;
}

class SlotResults {
 public:
  __aicore__ inline SlotResults(const PackStepArgs& args, int64_t first_slot) : width_(args.width) {
    const bool is_first_core = AscendC::GetBlockIdx() == 0;
    cu_seqlens_.open_output(args.cu_seqlens, is_first_core ? 0 : first_slot + 1);
    if (is_first_core) cu_seqlens_.append_value(0);
    kv_lens_.open_output(args.kv_lens, first_slot);
    indices_.open_output(args.logit_indices, first_slot * width_);
    rows_.open_output(args.logit_rows, first_slot * width_);
    lens_.open_output(args.logit_lens, first_slot * width_);
  }

  // Appends the results of `slot`, whose tokens are packed from index `first_token` on.
  __aicore__ inline void append_slot(int64_t slot, const Chunk& chunk, int64_t first_token) {
    const Range& columns = chunk.columns;
    cu_seqlens_.append_value(first_token + columns.get_size());
    kv_lens_.append_value(columns.end);
    for (int64_t index = 0; index < width_; ++index) {
      const bool is_packed = columns.get_size() > 0 && chunk.total_len + index <= columns.end;
      indices_.append_value(is_packed ? first_token + chunk.total_len - 1 + index - columns.begin
                                      : -1);
      rows_.append_value(is_packed ? slot : -1);
      lens_.append_value(is_packed ? chunk.total_len + index : 0);
    }
  }

  __aicore__ inline void flush_values() {
    cu_seqlens_.flush_values();
    kv_lens_.flush_values();
    indices_.flush_values();
    rows_.flush_values();
    lens_.flush_values();
  }

 private:
  const int64_t width_;
  IntStream<int32_t> cu_seqlens_, kv_lens_, indices_, rows_, lens_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_pack_step(PackStepArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops;
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  const Range core_slots = get_core_range(args.state.slot_count),
              core_tokens = get_core_range(args.capacity);
  FaultLog faults(args.faults);
  SlotResults results(args, core_slots.begin);
  PackedTokens tokens(args, core_tokens.begin);
  int64_t first_token = 0, requested_total = 0;
  for (int64_t slot = 0;
       slot < args.state.slot_count && (slot < core_slots.end || first_token < core_tokens.end);
       ++slot) {
    Chunk chunk = read_chunk(args, slot);
    const Range requested_tokens{requested_total, requested_total + chunk.columns.get_size()};
    requested_total = requested_tokens.end;
    chunk.error.check_value(!requested_tokens.contains_index(args.capacity), ErrorCode::kCapacity,
                            requested_total);
    if (requested_total > args.capacity) chunk.columns = {0, 0};
    if (core_slots.contains_index(slot)) {
      chunk.error.report_error(faults, slot);
      results.append_slot(slot, chunk, first_token);
    }
    const Range local_tokens =
        core_tokens.intersect_range(first_token, first_token + chunk.columns.get_size());
    const int64_t token_to_column = chunk.columns.begin - first_token;
    tokens.append_chunk(slot,
                        {local_tokens.begin + token_to_column, local_tokens.end + token_to_column},
                        chunk.total_len, chunk.max_block);
    first_token += chunk.columns.get_size();
  }
  results.flush_values();
  tokens.write_padding(core_tokens.end);
}
