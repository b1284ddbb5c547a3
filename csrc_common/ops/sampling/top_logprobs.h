#pragma once

#include "csrc_common/ops/sampling/filters.h"

namespace serveops {

constexpr int kMaxTopLogprobs = 128;

// Converts the logits of one row to log-probabilities.
struct Normaliser {
  float max_logit, temperature;
  float log_total_weight;  // ln of the sum of the kept weights, where the best token's weight is 1.
  Cutoff cutoff;

  // Returns the Normaliser of a padding row, of invalid settings, and of a row with a NaN, a +inf
  // or no finite logit.
  SERVEOPS_INLINE static Normaliser create_invalid() { return {NAN, NAN, NAN, {0}}; }
  SERVEOPS_INLINE explicit operator bool() const { return max_logit == max_logit; }

  SERVEOPS_INLINE float get_logprob(Key key) const {
    if (key < cutoff.threshold) return -INFINITY;
    return (get_key_logit(key) - max_logit) / temperature + cutoff.get_log_fraction(key) -
           log_total_weight;
  }
};

struct TopLogprobsParams : FilterParams {
  IntSetting tokens;
  int k;
  float* token_logprobs;
  int64_t* ranks;
  int64_t* top_ids;
  float* top_logprobs;

  struct Request {
    Filters filters;
    int32_t token;  // -1 for padding and for an invalid id.
  };

  SERVEOPS_INLINE Request load_request(int64_t row, Fault& fault) const {
    const int64_t token = tokens[row], request_index = map.get_request(op, row, fault);
    const Filters filters = load_filters(row, request_index, fault);
    if (filters.is_active) fault = validate_token(op, row, token, logits.vocab_size);
    return {filters, is_in_range(token, logits.vocab_size) ? static_cast<int32_t>(token) : -1};
  }

  SERVEOPS_INLINE void write_token(int64_t row, int32_t token, const Normaliser& normaliser,
                                   int64_t rank) const {
    const bool is_valid = token >= 0 && normaliser;
    token_logprobs[row] =
        is_valid
            ? normaliser.get_logprob(make_sort_key(logits.load_masked_logit(row, token), token))
        : token < 0 ? -INFINITY
                    : NAN;
    ranks[row] = is_valid ? rank : 0;
  }

  SERVEOPS_INLINE void write_top_entry(int64_t row, int index, const Normaliser& normaliser,
                                       Key key) const {
    top_ids[row * k + index] = normaliser ? int64_t{get_key_id(key)} : -1;
    top_logprobs[row * k + index] = normaliser.get_logprob(key);
  }
};
SERVEOPS_DECLARE_KERNELS(TopLogprobsParams)
SERVEOPS_DECLARE_CUDA_WORKSPACE(TopLogprobsParams)

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>, Tensor<Host>> top_logprobs(
    const Tensor<Host>& logits, const Tensor<Host>& tokens, Dim<Host> k,
    const OptionalTensor<Host>& temperature_tensor, const OptionalTensor<Host>& top_k_tensor,
    const OptionalTensor<Host>& top_p_tensor, const OptionalTensor<Host>& min_p_tensor,
    const OptionalTensor<Host>& token_bitmask, double temperature, Dim<Host> top_k, double top_p,
    double min_p, const OptionalTensor<Host>& rows, int64_t filter_order, bool truncate_top_p) {
  Host host(Op::top_logprobs, logits);
  TopLogprobsParams params{check_filters(host, logits, temperature_tensor, top_k_tensor,
                                         top_p_tensor, min_p_tensor, token_bitmask, temperature,
                                         top_k, top_p, min_p, rows, filter_order, truncate_top_p)};
  const Argument tokens_view = host.view_tensor("tokens", tokens).expect_per_row_ints();
  if constexpr (Host::kRuns) {
    tokens_view.expect_row_count(params.logits.row_count);
    expect_between(params.op, "k", k, 0, min_int64(params.logits.vocab_size, kMaxTopLogprobs));
  }

  const Dim<Host> batch_size = host.get_shape(logits)[0];
  auto token_logprobs = host.allocate_tensor({batch_size}, DType::kFloat32);
  auto ranks = host.allocate_tensor({batch_size}, DType::kInt64);
  auto top_ids = host.allocate_tensor({batch_size, k}, DType::kInt64);
  auto top_values = host.allocate_tensor({batch_size, k}, DType::kFloat32);
  if constexpr (Host::kRuns) {
    params.tokens = IntSetting::create_per_row(tokens_view, 0, batch_size);
    params.k = k;
    params.token_logprobs = get_data_as<float>(host, token_logprobs);
    params.ranks = get_data_as<int64_t>(host, ranks);
    params.top_ids = get_data_as<int64_t>(host, top_ids);
    params.top_logprobs = get_data_as<float>(host, top_values);
    host.launch_op(params);
  }
  return {std::move(token_logprobs), std::move(ranks), std::move(top_ids), std::move(top_values)};
}

}  // namespace serveops
