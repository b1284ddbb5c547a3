// The ops that copy one source row, or zeros, to each result row. The scalar unit locates the row
// and the copy engines move it.
#include "csrc_ascendc/arguments/gather.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/row_copier.h"

namespace serveops::ascend {

// Each locate_ function returns the byte offset of a result row's source, or kNoSourceRow.
constexpr int64_t kNoSourceRow = -1;

__aicore__ inline int64_t locate_token(const GatherRowsArgs& args, int64_t row) {
  const int64_t id = read_int(args.indices, row);
  for (const IdRange& range : args.ranges) {
    const int64_t index = wrapping_sub(id, range.start);
    if (is_in_range(index, range.size)) return (range.offset + index) * args.source.stride;
  }
  return kNoSourceRow;
}

__aicore__ inline int64_t locate_index(const GatherRowsArgs& args, int64_t row, FaultLog& faults) {
  const int64_t index = read_int(args.indices, row), batch_index = row / args.indices_per_batch;
  if (is_in_range(index, args.source_row_count)) {
    return batch_index * args.source.outer_stride + index * args.source.stride;
  }
  if (index != -1) faults.report_error(ErrorCode::kIndex, batch_index, index);
  return kNoSourceRow;
}

__aicore__ inline int64_t locate_last_token(const GatherRowsArgs& args, int64_t row,
                                            FaultLog& faults) {
  const SequenceRange sequence = read_sequence(args.indices, row, args.source_row_count);
  if (sequence.is_invalid) faults.report_error(ErrorCode::kBoundary, row, sequence.invalid_value);
  if (sequence.is_invalid || sequence.tokens.get_size() == 0) return kNoSourceRow;
  return (sequence.tokens.end - 1) * args.source.stride;
}

__aicore__ inline int64_t locate_slot(const GatherRowsArgs& args, int64_t row, FaultLog& faults) {
  const bool is_speculative = args.output_slots.address != 0;
  const int64_t slot = is_speculative ? read_int(args.output_slots, row) : row;
  if (!is_in_range(slot, args.indices.element_count - 1)) {
    if (slot >= 0) faults.report_error(ErrorCode::kSourceRow, row, slot);
    return kNoSourceRow;
  }
  const int64_t encoder_len = read_int(args.encoder_lens, slot);
  const bool has_tokens = encoder_len != 0 || read_int(args.decoder_lens, slot) != 0;
  if (!has_tokens || read_int(args.this_time_lens, slot) <= 0) return kNoSourceRow;
  const int64_t first_row = is_speculative ? read_int(args.output_bounds, slot) : row;
  const int64_t index =
      wrapping_sub(read_int(args.indices, slot),
                   encoder_len > 0 ? 1 - encoder_len : wrapping_sub(first_row, row));
  if (is_in_range(index, args.source_row_count)) return index * args.source.stride;
  faults.report_error(ErrorCode::kTokenRow, row, index);
  return kNoSourceRow;
}

__aicore__ inline int64_t locate_source_row(const GatherRowsArgs& args, int64_t row,
                                            FaultLog& faults) {
  switch (static_cast<Op>(args.faults.op)) {
    case Op::vocab_parallel_embedding:
      return locate_token(args, row);
    case Op::batch_gather:
      return locate_index(args, row, faults);
    case Op::gather_last_token:
      return locate_last_token(args, row, faults);
    case Op::rebuild_padding:
      return locate_slot(args, row, faults);
    default:  // An op without a case must report an error.
      faults.report_error(ErrorCode::kSourceRow, row, row);
      return kNoSourceRow;
  }
}

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_gather_rows(GatherRowsArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  const CorePartition partition = get_core_partition(args.result.grid);
  RowCopier copier(args.result, partition);
  FaultLog faults(args.faults);
  for (int64_t row = partition.rows.begin; row < partition.rows.end; ++row) {
    const int64_t offset = locate_source_row(args, row, faults);
    if (offset == kNoSourceRow) {
      copier.fill_rows(row, 1);
    } else {
      copier.copy_rows(row, 1, args.source, offset);
    }
  }
  copier.flush_rows();
}
