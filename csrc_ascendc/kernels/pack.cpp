// remove_padding and the get_padding_offset family.
//
// The packed tokens are divided evenly among the cores, whatever the row lengths. Each core
// computes the prefix sum of the lengths up to the end of its partition, so no core waits for
// another.
#include "csrc_ascendc/arguments/padding.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/memory/row_copier.h"

namespace serveops::ascend {

struct PackedRow {
  int64_t input_length, max_length;  // The caller's length, and the row's capacity.
  bool is_from_draft;
  Range tokens;
  int64_t first_column;
};

__aicore__ inline PackedRow read_row(const PackPlan& plan, int64_t batch_id, int64_t first_token) {
  const bool is_prefill =
      plan.encoder_lens.address != 0 && read_int(plan.encoder_lens, batch_id) > 0;
  const bool is_from_draft = plan.draft_width >= 0 && !is_prefill;
  const int64_t input_length = read_int(plan.lengths, batch_id);
  const int64_t max_length = is_from_draft ? plan.draft_width : plan.max_length;
  int64_t length = clamp(input_length, 0, max_length);
  if (plan.has_one_row_per_prefill != 0 && read_int(plan.encoder_lens, batch_id) != 0)
    length = min_int64(length, 1);
  if (is_prefill && plan.decoder_lens.address != 0) {
    length =
        min_int64(length + clamp(read_int(plan.decoder_lens, batch_id), 0, kMaxInt32), kMaxInt32);
  }
  return {input_length,
          max_length,
          is_from_draft,
          {first_token, first_token + length},
          plan.pad_left ? plan.width - length : 0};
}

class Packer {
 public:
  __aicore__ inline explicit Packer(const PackArgs& args)
      : args_(args),
        partition_(get_core_partition(args.values.grid)),
        copier_(args.values, partition_),
        faults_(args.faults) {}

  __aicore__ inline void pack_plan(const PackPlan& plan, bool copies_values) {
    const int64_t batch_size = plan.lengths.element_count;
    const Range core_rows = get_core_range(batch_size);
    open_results(plan, core_rows.begin);

    int64_t first_token = 0;
    for (int64_t batch_id = 0;
         batch_id < batch_size && (batch_id < core_rows.end || first_token < partition_.rows.end);
         ++batch_id) {
      const PackedRow row = read_row(plan, batch_id, first_token);
      if (core_rows.contains_index(batch_id)) {
        check_row(plan, batch_id, row);
        append_boundary(min_int64(row.tokens.end, plan.capacity));
        row_offsets_.append_value(batch_id * plan.width + row.first_column -
                                  min_int64(first_token, plan.capacity));
      }
      const int64_t core_token_count =
          partition_.rows.intersect_range(first_token, row.tokens.end).get_size();
      if (core_token_count > 0) {
        write_token_metadata(core_token_count, batch_id,
                             batch_id * plan.width + row.first_column - first_token);
        if (copies_values) copy_values(plan, batch_id, row);
      }
      first_token = row.tokens.end;
    }

    const Range padding_tokens = partition_.rows.intersect_range(first_token, partition_.rows.end);
    write_token_metadata(padding_tokens.get_size(), -1, 0);
    if (copies_values) copier_.fill_rows(padding_tokens.begin, padding_tokens.get_size());
    flush_results();
  }

 private:
  __aicore__ inline void open_results(const PackPlan& plan, int64_t first_row) {
    const bool is_first_core = AscendC::GetBlockIdx() == 0;
    cu_seqlens_.open_output(plan.cu_seqlens, is_first_core ? 0 : first_row + 1);
    cu_seqlens_copy_.open_output(plan.cu_seqlens_copy, is_first_core ? 0 : first_row + 1);
    if (is_first_core) append_boundary(0);
    row_offsets_.open_output(plan.row_offsets, first_row);
    batch_ids_.open_output(plan.batch_ids, partition_.rows.begin);
    padding_offsets_.open_output(plan.padding_offsets, partition_.rows.begin);
  }

  __aicore__ inline void flush_results() {
    copier_.flush_rows();
    cu_seqlens_.flush_values();
    cu_seqlens_copy_.flush_values();
    row_offsets_.flush_values();
    batch_ids_.flush_values();
    padding_offsets_.flush_values();
  }

  __aicore__ inline void append_boundary(int64_t boundary) {
    cu_seqlens_.append_value(boundary);
    cu_seqlens_copy_.append_value(boundary);
  }

  // If a token's bytes are split among cores, the first core writes the token's metadata.
  __aicore__ inline void write_token_metadata(int64_t token_count, int64_t batch_id,
                                              int64_t padding_offset) {
    if (partition_.columns.begin != 0) return;
    batch_ids_.append_repeated_value(batch_id, token_count);
    padding_offsets_.append_repeated_value(padding_offset, token_count);
  }

  __aicore__ inline static int64_t get_source_row(const PackPlan& plan, int64_t batch_id) {
    return plan.row_map.address != 0 ? read_int(plan.row_map, batch_id) : batch_id;
  }

  __aicore__ inline void copy_values(const PackPlan& plan, int64_t batch_id, const PackedRow& row) {
    const GmRows& source = row.is_from_draft ? args_.draft : args_.source;
    const int64_t source_row = get_source_row(plan, batch_id);
    if (!is_in_range(source_row, args_.source_row_count))
      return copier_.fill_rows(row.tokens.begin, row.tokens.get_size());
    copier_.copy_rows(row.tokens.begin, row.tokens.get_size(), source,
                      source_row * source.outer_stride + row.first_column * source.stride);
  }

  __aicore__ inline void check_row(const PackPlan& plan, int64_t batch_id, const PackedRow& row) {
    if (row.input_length < 0 || row.input_length > row.max_length)
      return faults_.report_error(ErrorCode::kLength, batch_id, row.input_length);
    const int64_t source_row = get_source_row(plan, batch_id);
    if (row.input_length > 0 && !is_in_range(source_row, args_.source_row_count)) {
      return faults_.report_error(ErrorCode::kSourceRow, batch_id, source_row);
    }
    if (row.tokens.contains_index(plan.capacity))
      return faults_.report_error(ErrorCode::kCapacity, batch_id, row.tokens.end);
    if (plan.cum_offsets.address == 0) return;
    const int64_t cum_offset = read_int(plan.cum_offsets, batch_id);
    const int64_t previous_cum_offset = batch_id > 0 ? read_int(plan.cum_offsets, batch_id - 1) : 0;
    if (wrapping_sub(cum_offset, previous_cum_offset) != plan.width - row.input_length) {
      faults_.report_error(ErrorCode::kRunningSum, batch_id, cum_offset);
    }
  }

  const PackArgs& args_;
  const CorePartition partition_;
  RowCopier copier_;
  FaultLog faults_;
  IntStream<int32_t> cu_seqlens_, cu_seqlens_copy_, row_offsets_, batch_ids_, padding_offsets_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_pack(PackArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  AscendC::TPipe pipe;
  serveops::ascend::Packer packer(args);
  for (int64_t i = 0; i < args.plan_count; ++i) packer.pack_plan(args.plans[i], i == 0);
}
