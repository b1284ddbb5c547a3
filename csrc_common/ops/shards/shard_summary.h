// A rank's first message about each row. With `tokens` it serves `top_logprobs`, else `sample`.
#pragma once

#include "csrc_common/ops/sampling/sample.h"
#include "csrc_common/ops/shards/messages.h"
#include "csrc_common/ops/shards/shard_logits.h"

namespace serveops {

struct ShardSummaryParams {
  SampleParams settings;
  IntSetting tokens;
  ShardLogits logits;
  SummaryHeader shared_fields;  // The fields that are equal in all rows.
  KeyListLayout layout;
  int64_t* summaries;

  // Returns the row's header, except for `max_logit` and the sum in `mask_checksum`.
  SERVEOPS_INLINE SummaryHeader get_header(int64_t row) const {
    Fault fault;
    const SampleParams::Request request = settings.load_request(row, fault);
    SummaryHeader header = shared_fields;
    header.set_fault(fault);
    header.filters = request.filters;
    if (!layout.is_sampling()) {
      header.query = tokens[row];
      if (header.filters.is_active)
        header.token_logit = logits.load_masked_logit(row, header.query);
    } else if (header.filters.is_active && !header.filters.is_greedy()) {
      header.query = uint64_t{request.noise.offset} << 32 | request.noise.mask;
    }
    return header;
  }

  SERVEOPS_INLINE Fault make_overflow_fault(int64_t row) const {
    return Fault::create(settings.op, ErrorCode::kCandidateCount, row, layout.width);
  }

  SERVEOPS_INLINE SummaryHeader* get_summary(int64_t row) const {
    return reinterpret_cast<SummaryHeader*>(summaries + row * kSummaryWords);
  }
  SERVEOPS_INLINE Key* get_keys(int64_t row) const {
    return reinterpret_cast<Key*>(get_summary(row) + 1);
  }
};
SERVEOPS_DECLARE_KERNELS(ShardSummaryParams)

template <class Host>
Tensor<Host> shard_summary(
    const Tensor<Host>& logits, const OptionalTensor<Host>& tokens,
    const OptionalTensor<Host>& seeds_tensor, const OptionalTensor<Host>& steps_tensor,
    const OptionalTensor<Host>& temperature_tensor, const OptionalTensor<Host>& top_k_tensor,
    const OptionalTensor<Host>& top_p_tensor, const OptionalTensor<Host>& min_p_tensor,
    const OptionalTensor<Host>& token_bitmask, const OptionalTensor<Host>& rows, Dim<Host> seed,
    Dim<Host> step, double temperature, Dim<Host> top_k, double top_p, double min_p,
    int64_t filter_order, Dim<Host> k, Dim<Host> width, Dim<Host> rounds, Dim<Host> max_top_k,
    Dim<Host> org_start, Dim<Host> org_end, Dim<Host> padding, Dim<Host> added_start,
    Dim<Host> added_end) {
  Host host(tokens ? Op::top_logprobs : Op::sample, logits);
  ShardSummaryParams params{{check_filters(host, logits, temperature_tensor, top_k_tensor,
                                           top_p_tensor, min_p_tensor, OptionalTensor<Host>{},
                                           temperature, top_k, top_p, min_p, rows, filter_order)}};
  const Argument mask_view = view_token_bitmask(host, token_bitmask);
  const Argument tokens_view = view_optional_tensor(host, "tokens", tokens).expect_per_row_ints();
  const Argument seeds_view = view_int_setting(host, "seeds", seeds_tensor);
  const Argument steps_view = view_int_setting(host, "steps", steps_tensor);
  const Dim<Host> batch_size = host.get_shape(logits)[0];
  if constexpr (Host::kRuns) {
    SampleParams& settings = params.settings;
    const Op op = settings.op;
    if (tokens) expect_between(op, "k", k, 0, kMaxTopLogprobs);
    expect_between(op, "width", width, tokens ? max_int64(k, 1) : 1, kMaxTopLogprobs);
    tokens_view.expect_row_count(batch_size);
    settings.logits.vocab_size = kMaxInt32;  // The merge compares top_k with V.
    settings.seeds = IntSetting::create_per_request(seeds_view, seed, settings.map);
    settings.steps = IntSetting::create_per_row(steps_view, step, batch_size);
    if (!tokens && settings.has_constant_noise() && host.is_capturing_scalars()) {
      reject_argument(
          Error::kValue, op,
          "seeds and steps are both Python numbers, so every replay of the graph would use the "
          "same random numbers; pass steps as a device tensor");
    }
    params.tokens = IntSetting::create_per_row(tokens_view, 0, batch_size);
    const Argument logits_view = view_logits(host, logits);
    const VocabShard shard =
        VocabShard::create(op, org_start, org_end, padding, added_start, added_end);
    params.logits = ShardLogits::create(logits_view, mask_view, shard);
    params.layout = {tokens ? static_cast<int>(k) : -1, static_cast<int>(width)};

    SummaryHeader& header = params.shared_fields;
    header.round_count = rounds, header.max_logit = header.token_logit = -INFINITY;
    for (const ShardLogits::Range& range : params.logits.ranges) {
      header.range_checksum += hash_id_range(range.first_id, range.first_id + range.vocab_size);
    }
    header.end_id = params.logits.get_end_id();
    header.mask_word_count = clamp(params.logits.mask.word_count, 0, kMaxInt32);
    header.mask_checksum = static_cast<bool>(mask_view);
    const uint64_t call_key = rounds << 24 | width << 16 | (params.layout.k + 1) << 8 |
                              static_cast<int>(logits_view.dtype);
    header.call_checksum = Philox::generate_block(call_key, batch_size, max_top_k).x | 1;
    header.logit_column_count = logits_view.sizes[1];
    header.shard_column_count = min_int64(shard.added_offset + shard.added_size, kMaxInt32);
  }

  auto summaries = host.allocate_tensor({batch_size, Dim<Host>(kSummaryWords)}, DType::kInt64);
  if constexpr (Host::kRuns) {
    params.summaries = get_data_as<int64_t>(host, summaries);
    host.launch_op(params);
  }
  return summaries;
}

}  // namespace serveops
