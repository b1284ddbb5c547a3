// Launches the kernels for sampling and penalties.
#include "csrc_ascendc/arguments/sampling.h"

#include "csrc_ascendc/launch/support.h"
#include "csrc_ascendc/shared/logit_layout.h"
#include "csrc_common/ops/sampling/penalties.h"
#include "csrc_common/ops/sampling/sample.h"
#include "csrc_common/ops/sampling/sampling_mask.h"
#include "csrc_common/ops/sampling/top_logprobs.h"

namespace serveops::ascend {
namespace {

int64_t get_fraction_bits(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return 7;
    case DType::kFloat16:
      return 10;
    case DType::kFloat32:
      return 23;
    case DType::kFloat64:
      return 52;
    default:
      return 0;
  }
}

GmNumbers make_numbers(const Logits& logits) {
  const int64_t item_bytes = logits.dtype == DType::kFloat32 ? 4 : 2;
  return {make_table(logits.data, item_bytes, logits.row_count, logits.row_stride,
                     logits.vocab_size, logits.token_stride),
          0, get_fraction_bits(logits.dtype)};
}

template <class Value>
GmNumbers make_numbers(const Setting<Value>& setting, int64_t row_count) {
  if (setting.is_scalar()) {
    return {
        {}, std::is_integral_v<Value> ? int64_t(setting.scalar) : float_to_bits(setting.scalar), 0};
  }
  return {make_table(setting.data, setting.item_bytes, setting.per_row ? row_count : 1,
                     setting.stride / setting.item_bytes),
          0, get_fraction_bits(setting.dtype)};
}

GmRowMap make_row_map(const RowMap& map) {
  return {make_array(map.rows, map.batch_size), map.batch_size, map.request_count};
}

// Scalar settings can rule out buckets or candidates for all rows, and so omit a launch.
WorkspaceLayout plan_workspace(const FilterParams& params) {
  const int64_t vocab_size = params.logits.vocab_size,
                tile_count = ceil_div(vocab_size, kLogitTileSize);
  const auto is_scalar_equal = [](const auto& setting, int value) {
    return setting.is_scalar() && setting.scalar == value;
  };
  const bool is_sample = params.op == Op::sample;
  if (is_sample && (is_scalar_equal(params.temperature, 0) || is_scalar_equal(params.top_p, 0) ||
                    is_scalar_equal(params.top_k, 1))) {
    return {tile_count, 0, 0};
  }
  const bool has_top_p = !is_scalar_equal(params.top_p, 1);
  const bool is_top_k_scalar = params.top_k.is_scalar();
  const bool has_top_k = !is_top_k_scalar || params.top_k.scalar == 1 ||
                         (params.top_k.scalar > 0 && params.top_k.scalar < vocab_size);
  const int64_t bucket_count =
      !is_sample || has_top_k ? choose_bucket_count(vocab_size) : has_top_p;
  const bool has_candidates = is_sample && !(is_top_k_scalar && has_top_k);
  return {tile_count, bucket_count, !has_candidates ? 0 : has_top_p ? kMaxCandidates : 1};
}

int64_t count_workspace_words(const FilterParams& params) {
  return plan_workspace(params).get_row_offset(params.logits.row_count);
}

SamplingArgs make_sampling_args(const FilterParams& params, const LaunchContext& context) {
  const TokenBitmask& mask = params.logits.mask;
  const int64_t request_count = params.map.request_count;
  SamplingArgs args{};
  args.logits = make_numbers(params.logits);
  args.mask = make_table(mask.data, 4, params.logits.row_count, mask.row_stride, mask.word_count,
                         mask.word_stride);
  args.map = make_row_map(params.map);
  args.float_settings[0] = make_numbers(params.temperature, request_count);
  args.float_settings[1] = make_numbers(params.top_p, request_count);
  args.float_settings[2] = make_numbers(params.min_p, request_count);
  args.top_k = make_numbers(params.top_k, request_count);
  args.tokens.scalar = -1;
  args.filter_order = static_cast<int64_t>(params.order);
  args.truncate_top_p = params.truncate_top_p;
  const WorkspaceLayout layout = plan_workspace(params);
  args.bucket_count = layout.bucket_count;
  args.max_candidates = layout.max_candidates;
  args.workspace = make_array(context.workspace, count_workspace_words(params), 4);
  args.faults = make_fault_target(params.op, context);
  return args;
}

// No core can wait for another, so each stage is a launch. `row_kernel` finishes each row.
int launch_stages(std::string_view row_kernel, const SamplingArgs& args,
                  const LaunchContext& context) {
  const int64_t row_count = args.map.batch_size;
  const int64_t tile_count = row_count * ceil_div(args.logits.table.column_count, kLogitTileSize);
  const std::pair<std::string_view, int64_t> stages[] = {
      {"serveops_logit_pivots", args.bucket_count > 1 ? row_count : 0},
      {"serveops_logit_scan", tile_count},
      {"serveops_sample_candidates", args.max_candidates > 0 ? tile_count : 0},
      {"serveops_sample_masses", args.max_candidates > 1 ? tile_count : 0},
      {row_kernel, row_count}};
  for (const auto& [kernel, work_item_count] : stages) {
    if (work_item_count == 0) continue;
    const int64_t core_count = min_int64(work_item_count, context.core_count);
    if (const int error =
            context.kernels->launch_kernel(kernel, core_count, args, context.stream)) {
      return error;
    }
  }
  return ACL_SUCCESS;
}

}  // namespace

int64_t get_workspace_bytes(const SampleParams& params) {
  return 4 * count_workspace_words(params);
}
int64_t get_workspace_bytes(const TopLogprobsParams& params) {
  return 4 * count_workspace_words(params);
}

int64_t get_workspace_bytes(const SamplingMaskParams& params) {
  return 4 * count_workspace_words(params);
}

int launch_op(const SampleParams& params, const LaunchContext& context) {
  SamplingArgs args = make_sampling_args(params, context);
  args.seeds = make_numbers(params.seeds, params.map.request_count);
  args.steps = make_numbers(params.steps, params.logits.row_count);
  args.seed_per_request = params.seeds.per_row;
  args.row_results = make_array(params.tokens, params.logits.row_count);
  return launch_stages("serveops_sample", args, context);
}

int launch_op(const TopLogprobsParams& params, const LaunchContext& context) {
  const int64_t row_count = params.logits.row_count;
  SamplingArgs args = make_sampling_args(params, context);
  args.tokens = make_numbers(params.tokens, row_count);

  args.list_size = params.k;
  args.row_results = make_array(params.ranks, row_count);
  args.token_logprobs = make_array(params.token_logprobs, row_count);
  args.list_ids = make_array(params.top_ids, row_count * params.k);
  args.top_logprobs = make_array(params.top_logprobs, row_count * params.k);
  return launch_stages("serveops_top_logprobs", args, context);
}

int launch_op(const SamplingMaskParams& params, const LaunchContext& context) {
  const int64_t row_count = params.logits.row_count;
  SamplingArgs args = make_sampling_args(params, context);
  args.row_results = make_array(params.counts, row_count);
  args.list_size = params.max_ids;
  args.list_ids = make_array(params.ids, row_count * params.max_ids);
  args.bitmask = make_array(params.bitmask, row_count * params.get_word_count());
  return launch_stages("serveops_sampling_mask", args, context);
}

int launch_op(const PenaltyParams& params, const LaunchContext& context) {
  const int64_t row_count = params.logits.row_count, request_count = params.map.request_count;
  if (row_count == 0) return ACL_SUCCESS;
  const BiasRules& rules = params.rules;
  const auto make_rule_table = [&](const void* data, int item_bytes, const RuleStrides& strides) {
    return make_table(data, item_bytes, request_count, strides.request_stride,
                      rules.sequences.sequence_count, strides.rule_stride);
  };
  PenaltyArgs args{
      make_numbers(params.logits),
      make_array(params.out, row_count * params.logits.vocab_size),
      make_row_map(params.map),
      make_table(params.token_ids.data, params.token_ids.item_bytes, request_count,
                 params.row_stride, params.max_len, params.position_stride),
      make_numbers(params.prompt_lens, request_count).table,
      make_numbers(params.total_lens, row_count).table,
      {make_numbers(params.repetition, request_count),
       make_numbers(params.frequency, request_count), make_numbers(params.presence, request_count)},
      make_sequences(rules.sequences, request_count),
      {make_rule_table(rules.values.data, rules.values.item_bytes, rules.value_strides), 0,
       get_fraction_bits(rules.values.dtype)},
      make_rule_table(rules.until_lens.data, rules.until_lens.item_bytes, rules.until_strides),
      params.get_id_limit(),
      {{0, params.logits.vocab_size, 0}},
      make_fault_target(params.op, context)};
  if (params.is_sharded) set_id_ranges(args.ranges, params.shard);
  // Frequent tokens have low ids. With few rows, contiguous tiles would leave most of a long
  // history to the cores of the first tiles. With many rows, contiguous tiles are faster, since
  // their copies are longer.
  const int64_t tile_count = count_penalty_tiles(params.logits.vocab_size);
  args.is_interleaved = row_count < context.core_count && tile_count > 1 && params.max_len >= 256 &&
                        params.logits.token_stride == 1;
  const int64_t core_count = min_int64(row_count * tile_count, context.core_count);
  return SERVEOPS_LAUNCH(penalties, core_count, args, context);
}

}  // namespace serveops::ascend
