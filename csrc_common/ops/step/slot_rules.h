// The length checks of a slot, and the rule by which append_tokens_ accepts samples and finishes a
// request. This header has no standard library, so the AscendC kernels include it too.
#pragma once

#include "csrc_common/core/error_code.h"
#include "csrc_common/core/portable.h"
#include "csrc_common/ops/step/sequences.h"

namespace serveops {

// The values of `serveops.Finish`.
enum class Finish : int32_t { kNone, kStop, kLength, kError };

struct SlotError {
  ErrorCode code = ErrorCode::kNone;
  int64_t invalid_value = 0;

  SERVEOPS_INLINE explicit operator bool() const { return code != ErrorCode::kNone; }
};

// Every index into a row of `token_ids` requires 0 <= computed_len <= total_len <= row_length.
SERVEOPS_INLINE SlotError check_slot_lengths(int64_t computed_len, int64_t total_len,
                                             int64_t row_length) {
  if (!is_in_range(total_len, row_length + 1)) return {ErrorCode::kTotalLength, total_len};
  if (!is_in_range(computed_len, total_len + 1)) return {ErrorCode::kComputedLength, computed_len};
  return {};
}

// The result of append_tokens_ for a slot, given that all samples before one were accepted.
struct AppendResult {
  bool is_final = false;  // If true, later samples are dropped.
  int32_t appended_count = 0;
  Finish finish = Finish::kNone;
  bool has_invalid_token = false;  // If true, the sample at `appended_count` is invalid.
};

// A slot's output followed by this step's samples, as a `Row` of sequences.h.
template <class Row>
struct OutputRow {
  Row token_ids, samples;
  int64_t prompt_len, total_len;

  SERVEOPS_INLINE int64_t operator[](int64_t index) const {
    const int64_t column = prompt_len + index;
    return column < total_len ? token_ids[column] : samples[column - total_len];
  }

  // Whether the sample at `sample_index` completes `sequence`, which is padded to `length` ids.
  template <class Sequence>
  SERVEOPS_INLINE bool is_sequence_completed(int64_t sample_index, const Sequence& sequence,
                                             int64_t length) const {
    const int64_t sequence_end = find_last_token(sequence, length) + 1;
    return sequence_end > 0 &&
           has_suffix(*this, total_len - prompt_len + sample_index + 1, sequence, sequence_end);
  }
};

// One slot's lengths before append_tokens_.
struct AppendState {
  int64_t computed_len, total_len, kv_len, max_len, row_length;
  int64_t prompt_len;  // 0 if there are no stop sequences.

  SERVEOPS_INLINE bool is_scheduled() const { return kv_len != 0; }

  // Returns the number of samples to verify, for valid lengths. The result is <= 0 in the middle of
  // a prefill.
  SERVEOPS_INLINE int64_t count_samples() const { return kv_len - total_len + 1; }

  // Validates the lengths, for a call that provides `samples_per_slot` samples for each slot.
  SERVEOPS_INLINE SlotError check_lengths(int64_t samples_per_slot) const {
    if (const SlotError error = check_slot_lengths(computed_len, total_len, row_length))
      return error;
    if (kv_len < computed_len || kv_len > row_length || computed_len == total_len) {
      return {ErrorCode::kKvLength, kv_len};
    }
    if (count_samples() > samples_per_slot) return {ErrorCode::kSampleCount, count_samples()};
    if (!is_in_range(prompt_len, total_len + 1)) return {ErrorCode::kPromptLength, prompt_len};
    return {};
  }

  // `token` is the sample at `index`, which is below `count_samples()`. `token_ids` is the slot's
  // row, as in sequences.h, and `is_int64` describes its dtype.
  template <class Row>
  SERVEOPS_INLINE AppendResult verify_sample(const Row& token_ids, bool is_int64, int32_t index,
                                             int64_t token, bool is_stop) const {
    const int64_t column = total_len + index, max_total_len = min_int64(max_len, row_length);
    if (column >= max_total_len) return {true, index, Finish::kLength};
    if (token == -1) return {true, index, Finish::kError};
    if (token < 0 || (!is_int64 && token > kMaxInt32)) return {true, index, Finish::kNone, true};
    if (is_stop) return {true, index + 1, Finish::kStop};
    if (column + 1 == max_total_len) return {true, index + 1, Finish::kLength};
    return {column == kv_len || token != token_ids[column], index + 1};
  }

  // A finished slot becomes idle. The last token of an unfinished slot is not yet in the KV cache.
  SERVEOPS_INLINE int64_t get_next_computed_len(int64_t next_total_len, Finish finish) const {
    return finish != Finish::kNone ? next_total_len : min_int64(kv_len, next_total_len - 1);
  }
};

}  // namespace serveops
