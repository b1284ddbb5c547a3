// The tokens that `sample` can return: those to which `top_logprobs` gives a finite value.
#pragma once

#include "csrc_common/ops/sampling/filters.h"

namespace serveops {

// Raises the `threshold` of a Cutoff with an infinite `max_gap` above the logits whose
// log-probability overflows to -inf, such as -FLT_MAX at a temperature below 1.
SERVEOPS_INLINE Key get_mask_threshold(const Filters& filters, float max_logit, Key threshold) {
  uint32_t low = threshold >> 32, high = encode_ordinal(max_logit);
  if ((decode_ordinal(low) - max_logit) / filters.temperature > -INFINITY) return threshold;
  while (high - low > 1) {  // The logit at `low` overflows, and the one at `high` does not.
    const uint32_t middle = low + (high - low) / 2;
    ((decode_ordinal(middle) - max_logit) / filters.temperature > -INFINITY ? high : low) = middle;
  }
  return make_sort_key(decode_ordinal(high), kLastId);
}

// A row for which `sample` gives -1 has a bitmask of 0, a count of 0 and ids of -1.
struct SamplingMaskParams : FilterParams {
  int64_t max_ids;
  uint32_t* bitmask;  // [B, get_word_count()]. The bits past the vocabulary are 0.
  int32_t* counts;    // [B]
  int32_t* ids;       // [B, max_ids]: the first kept ids in ascending order, then -1.

  struct Request {
    Filters filters;
  };

  SERVEOPS_INLINE Request load_request(int64_t row, Fault& fault) const {
    return {load_filters(row, map.get_request(op, row, fault), fault)};
  }

  SERVEOPS_INLINE int64_t get_word_count() const { return ceil_div(logits.vocab_size, 32); }
};
SERVEOPS_DECLARE_KERNELS(SamplingMaskParams)
SERVEOPS_DECLARE_CUDA_WORKSPACE(SamplingMaskParams)

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>, Tensor<Host>> sampling_mask(
    const Tensor<Host>& logits, Dim<Host> max_ids, const OptionalTensor<Host>& temperature_tensor,
    const OptionalTensor<Host>& top_k_tensor, const OptionalTensor<Host>& top_p_tensor,
    const OptionalTensor<Host>& min_p_tensor, const OptionalTensor<Host>& token_bitmask,
    double temperature, Dim<Host> top_k, double top_p, double min_p,
    const OptionalTensor<Host>& rows, int64_t filter_order) {
  Host host(Op::sampling_mask, logits);
  SamplingMaskParams params{check_filters(host, logits, temperature_tensor, top_k_tensor,
                                          top_p_tensor, min_p_tensor, token_bitmask, temperature,
                                          top_k, top_p, min_p, rows, filter_order)};
  if constexpr (Host::kRuns) {
    expect_between(params.op, "max_ids", max_ids, 0, kMaxInt32);
    expect_result_fits(params.op, params.logits.row_count, max_ids);
  }

  const Shape<Host> shape = host.get_shape(logits);
  auto bitmask = host.allocate_tensor({shape[0], (shape[1] + 31) / 32}, DType::kInt32);
  auto counts = host.allocate_tensor({shape[0]}, DType::kInt32);
  auto ids = host.allocate_tensor({shape[0], max_ids}, DType::kInt32);
  if constexpr (Host::kRuns) {
    params.max_ids = max_ids;
    params.bitmask = get_data_as<uint32_t>(host, bitmask);
    params.counts = get_data_as<int32_t>(host, counts);
    params.ids = get_data_as<int32_t>(host, ids);
    host.launch_op(params);
  }
  return {std::move(bitmask), std::move(counts), std::move(ids)};
}

}  // namespace serveops
