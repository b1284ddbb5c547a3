// Bias rules and penalties, shared by adjust_logits and apply_penalties_.
#pragma once

#include <cfloat>

#include "csrc_common/ops/sampling/logits.h"
#include "csrc_common/ops/sampling/settings.h"
#include "csrc_common/ops/shards/shard_logits.h"
#include "csrc_common/ops/step/sequence_table.h"

namespace serveops {

// The top bit is set if the prompt has the token, and the other bits count it in the output. The
// count is in the low bits because a GPU aggregates a warp's atomic additions only if each adds 1.
using OccurrenceCount = uint32_t;
constexpr OccurrenceCount kInPrompt = 1u << 31, kInOutput = 1;

SERVEOPS_INLINE bool is_finite(float value) { return fabsf(value) < INFINITY; }

// The history lengths and the settings of one row.
struct RowPenalties {
  int64_t request_index;  // -1 for padding.
  int64_t prompt_len, total_len;
  float repetition, frequency, presence;
  bool is_valid;  // If false, the row's logits are unchanged.

  SERVEOPS_INLINE static Fault validate_settings(Op op, int64_t row, float repetition,
                                                 float frequency, float presence) {
    if (!(repetition > 0 && is_finite(repetition))) {
      return Fault::create_with_float(op, ErrorCode::kRepetition, row, repetition);
    }
    if (!is_finite(frequency))
      return Fault::create_with_float(op, ErrorCode::kFrequency, row, frequency);
    if (!is_finite(presence))
      return Fault::create_with_float(op, ErrorCode::kPresence, row, presence);
    return {};
  }

  SERVEOPS_INLINE bool is_identity() const {
    return repetition == 1 && (float_to_bits(frequency) | float_to_bits(presence)) == 0;
  }

  // Returns a non-finite `logit` unchanged. A finite one never becomes +inf or NaN.
  SERVEOPS_INLINE float penalize_logit(float logit, OccurrenceCount occurrences) const {
    if (!is_finite(logit)) return logit;
    const float output_count = occurrences & ~kInPrompt;
    const float scaled_logit =
        logit > 0 ? fminf(logit / repetition, FLT_MAX) : multiply_unfused(logit, repetition);
    if (output_count == 0) return scaled_logit;
    return fminf(
        scaled_logit - fmaxf(multiply_unfused(frequency, output_count) + presence, -FLT_MAX),
        FLT_MAX);
  }
};

// A `bias` of -inf replaces any `logit`. Other values leave a non-finite `logit` unchanged, and
// never produce +inf.
SERVEOPS_INLINE float add_bias(float logit, float bias) {
  if (bias == -INFINITY) return bias;
  return is_finite(logit) ? fminf(logit + bias, FLT_MAX) : logit;
}

// The element strides of a table that has one entry for each request and rule.
struct RuleStrides {
  int64_t request_stride, rule_stride;

  static RuleStrides create(const Argument& table) {
    return table ? RuleStrides{table.get_stride(0), table.get_stride(1)} : RuleStrides{};
  }

  SERVEOPS_INLINE int64_t get_index(int64_t request_index, int64_t rule_index) const {
    return request_index * request_stride + rule_index * rule_stride;
  }
};

struct BiasRules {
  SequenceTable sequences;
  RealSetting values;
  Ints until_lens;
  RuleStrides value_strides, until_strides;
};

struct Bias {
  int64_t column;  // The column of the logits, or -1 if the rule does not apply.
  float value;
};

struct PenaltyParams {
  Op op;
  Logits logits;
  float* out;  // Contiguous; null to write `logits` in place.
  RowMap map;
  Ints token_ids;
  int64_t max_len, row_stride, position_stride;  // Of `token_ids`.
  IntSetting prompt_lens, total_lens;
  RealSetting repetition, frequency, presence;
  BiasRules rules;
  bool is_sharded;
  VocabShard shard;

  // Returns the exclusive bound of valid ids. A shard does not know the size of the whole
  // vocabulary.
  SERVEOPS_INLINE int64_t get_id_limit() const {
    return is_sharded ? kMaxInt32 : logits.vocab_size;
  }

  // Returns the column of `id` in `logits`, or -1 if it belongs to another shard.
  SERVEOPS_INLINE int64_t get_column(int64_t id) const {
    return is_sharded ? shard.get_local_index(id) : id;
  }

  SERVEOPS_INLINE RowPenalties read_row_penalties(int64_t row, Fault& fault) const {
    const int64_t request_index = map.get_request(op, row, fault);
    if (request_index < 0) return {request_index};
    const RawSetting raw_values[] = {
        prompt_lens.load_raw_value(request_index), total_lens.load_raw_value(row),
        repetition.load_raw_value(request_index), frequency.load_raw_value(request_index),
        presence.load_raw_value(request_index)};
    RowPenalties penalties{request_index,
                           prompt_lens.decode_raw_value(raw_values[0]),
                           total_lens.decode_raw_value(raw_values[1]),
                           repetition.decode_raw_value(raw_values[2]),
                           frequency.decode_raw_value(raw_values[3]),
                           presence.decode_raw_value(raw_values[4])};
    if (!is_in_range(penalties.total_len, max_len + 1)) {
      fault = Fault::create(op, ErrorCode::kTotalLength, row, penalties.total_len);
    } else if (!is_in_range(penalties.prompt_len, penalties.total_len + 1)) {
      fault = Fault::create(op, ErrorCode::kPromptLength, row, penalties.prompt_len);
    } else {
      fault = RowPenalties::validate_settings(op, row, penalties.repetition, penalties.frequency,
                                              penalties.presence);
    }
    penalties.is_valid = !fault;
    return penalties;
  }

  SERVEOPS_INLINE IdRow get_history(int64_t request_index) const {
    return {token_ids, request_index * row_stride, position_stride};
  }

  SERVEOPS_INLINE Bias evaluate_rule(int64_t row, const RowPenalties& penalties, int64_t rule_index,
                                     Fault& fault) const {
    const float bias_value =
        rules.values[rules.value_strides.get_index(penalties.request_index, rule_index)];
    const bool is_expired =
        rules.until_lens &&
        penalties.total_len >=
            rules.until_lens[rules.until_strides.get_index(penalties.request_index, rule_index)];
    const IdRow sequence = rules.sequences.get_sequence(penalties.request_index, rule_index);
    const int64_t last_index = find_last_token(sequence, rules.sequences.length);
    if (last_index < 0) return {-1};
    const int64_t last_id = sequence[last_index];
    fault = validate_token(op, row, last_id, get_id_limit());
    if (!fault && !(bias_value < INFINITY))
      fault = Fault::create_with_float(op, ErrorCode::kBias, row, bias_value);
    const bool is_applicable =
        !fault && !is_expired &&
        has_suffix(get_history(penalties.request_index), penalties.total_len, sequence, last_index);
    return {is_applicable ? get_column(last_id) : -1, bias_value};
  }

  // Stores `logit` in the dtype of `logits`, which may have 16 bits in a graph saved by 0.1.0.
  SERVEOPS_INLINE void write_logit_in_place(int64_t row, int64_t token, float value) const {
    const float max_finite = logits.dtype == DType::kFloat32   ? FLT_MAX
                             : logits.dtype == DType::kFloat16 ? 65504.0f
                                                               : 0x1.fep127f;
    write_float(logits.data, logits.get_offset(row, token), logits.dtype,
                is_finite(value) ? fminf(value, max_finite) : value);
  }
};
SERVEOPS_DECLARE_KERNELS(PenaltyParams)

// Validates the arguments that both ops take. A scalar setting is used if its tensor is omitted.
template <class Host>
PenaltyParams make_penalty_params(Host& host, const Argument& logits_view,
                                  const Tensor<Host>& token_ids, const Tensor<Host>& prompt_lens,
                                  const Tensor<Host>& total_lens,
                                  const OptionalTensor<Host>& repetition_tensor,
                                  const OptionalTensor<Host>& frequency_tensor,
                                  const OptionalTensor<Host>& presence_tensor, float repetition,
                                  float frequency, float presence,
                                  const OptionalTensor<Host>& rows) {
  const Argument token_ids_view =
      host.view_tensor("token_ids", token_ids).expect_ints().expect_rank(2, 2, "[B, L]");
  const Argument prompt_lens_view =
      host.view_tensor("prompt_lens", prompt_lens).expect_per_row_ints();
  const Argument total_lens_view = host.view_tensor("total_lens", total_lens).expect_per_row_ints();
  const Argument repetition_view = view_real_setting(host, "repetition", repetition_tensor);
  const Argument frequency_view = view_real_setting(host, "frequency", frequency_tensor);
  const Argument presence_view = view_real_setting(host, "presence", presence_tensor);
  const Argument rows_view = view_optional_tensor(host, "rows", rows).expect_per_row_ints();
  PenaltyParams params{logits_view.op};
  reject_invalid_scalar(
      params.op, RowPenalties::validate_settings(params.op, 0, repetition_view ? 1 : repetition,
                                                 frequency_view ? 0 : frequency,
                                                 presence_view ? 0 : presence));
  if constexpr (Host::kRuns) {
    params.logits = Logits::create(logits_view);
    params.map = RowMap::create(host, rows_view, rows, params.logits.row_count);
    params.map.add_table(token_ids_view);
    if (token_ids_view.sizes[1] > kMaxInt32) token_ids_view.reject_shape("fewer than 2^31 columns");
    params.token_ids = {token_ids_view.data, token_ids_view.item_bytes};
    params.max_len = token_ids_view.sizes[1];
    params.row_stride = token_ids_view.get_stride(0);
    params.position_stride = token_ids_view.get_stride(1);
    // Unlike a setting, a tensor of one length is not broadcast.
    params.map.add_table(prompt_lens_view);
    total_lens_view.expect_row_count(params.logits.row_count);
    params.prompt_lens = IntSetting::create_per_request(prompt_lens_view, 0, params.map);
    params.total_lens = IntSetting::create_per_row(total_lens_view, 0, params.logits.row_count);
    params.repetition = RealSetting::create_per_request(repetition_view, repetition, params.map);
    params.frequency = RealSetting::create_per_request(frequency_view, frequency, params.map);
    params.presence = RealSetting::create_per_request(presence_view, presence, params.map);
  }
  return params;
}

}  // namespace serveops
