// restore_padding: each sequence is one run of copied rows, with fill on one side.
#include "csrc_ascendc/arguments/padding.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/row_copier.h"

extern "C" __global__ __aicore__ void serveops_restore_padding(RestorePaddingArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops;
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  const CorePartition partition = get_core_partition(args.result.grid);
  RowCopier copier(args.result, partition);
  FaultLog faults(args.faults);
  for (int64_t batch_id = partition.rows.begin / args.rows_per_sequence;
       batch_id * args.rows_per_sequence < partition.rows.end; ++batch_id) {
    const SequenceRange sequence = read_sequence(args.cu_seqlens, batch_id, args.token_count);
    const int64_t input_length = sequence.tokens.get_size(),
                  length = min_int64(input_length, args.max_len);
    if (sequence.is_invalid)
      faults.report_error(ErrorCode::kBoundary, batch_id, sequence.invalid_value);
    if (input_length > length) faults.report_error(ErrorCode::kLength, batch_id, input_length);

    const int64_t first_row = batch_id * args.rows_per_sequence,
                  padding_count = args.max_len - length;
    copier.fill_rows(args.pad_left ? first_row : first_row + length, padding_count);
    copier.copy_rows(args.pad_left ? first_row + padding_count : first_row, length, args.source,
                     sequence.tokens.begin * args.source.stride);
  }
  copier.flush_rows();
}
