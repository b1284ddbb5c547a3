// Records the first invalid input value that a core finds in a launch.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_common/core/error_code.h"

namespace serveops::ascend {

class FaultLog {
 public:
  __aicore__ inline explicit FaultLog(const FaultTarget& target)
      : target_(target), record_(allocate_tensor<uint64_t>(2)) {}

  __aicore__ inline bool has_error() const { return has_error_; }

  // Writes a Fault with the copy engine, so no cache needs flushing.
  __aicore__ inline void report_error(ErrorCode error_code, int64_t row, int64_t value) {
    if (has_error_) return;
    has_error_ = true;
    record_.SetValue(0, pack_fault_header(static_cast<Op>(target_.op), error_code, row));
    record_.SetValue(1, static_cast<uint64_t>(value));
    sync_pipes<HardEvent::S_MTE3>();
    const GmArray cache_lines{target_.records, AscendC::GetBlockNum(), kCacheLineBytes};
    copy_to_global(slice_global_array(cache_lines, AscendC::GetBlockIdx()), record_, {16});
  }

 private:
  FaultTarget target_;
  LocalTensor<uint64_t> record_;
  bool has_error_ = false;
};

// The first failed check of a row.
struct ErrorRecord {
  ErrorCode error_code = ErrorCode::kNone;
  int64_t value = 0;

  __aicore__ inline bool has_error() const { return error_code != ErrorCode::kNone; }

  __aicore__ inline void check_value(bool is_valid, ErrorCode failure_code, int64_t invalid_value) {
    if (!is_valid && !has_error()) error_code = failure_code, value = invalid_value;
  }

  __aicore__ inline void check_float(bool is_valid, ErrorCode failure_code, float invalid_value) {
    check_value(is_valid, failure_code, __builtin_bit_cast(uint32_t, invalid_value));
  }

  __aicore__ inline void report_error(FaultLog& faults, int64_t row) const {
    if (has_error()) faults.report_error(error_code, row, value);
  }
};

// One sequence of cumulative lengths.
struct SequenceRange {
  Range tokens;  // Clamped to begin <= end <= the token count.
  bool is_invalid;
  int64_t invalid_value;
};

__aicore__ inline SequenceRange read_sequence(const GmArray& cu_seqlens, int64_t sequence_index,
                                              int64_t token_count) {
  const int64_t start = read_int(cu_seqlens, sequence_index),
                end = read_int(cu_seqlens, sequence_index + 1);
  const Range tokens = Range{0, token_count}.intersect_range(min_int64(start, token_count), end);
  const bool is_start_invalid = start != tokens.begin || (sequence_index == 0 && start != 0);
  return {tokens, is_start_invalid || end != tokens.end, is_start_invalid ? start : end};
}

}  // namespace serveops::ascend
