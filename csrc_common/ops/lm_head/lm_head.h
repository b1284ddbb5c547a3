// Logits from the int8 copy of an LM head, of which the `k` largest in each row are recomputed.
//
// A kernel selects a threshold that is <= the lower bounds of `k` tokens, and recomputes each token
// whose upper bound is >= the threshold. Every other estimate is then below the k-th largest logit.
#pragma once

#include "csrc_common/ops/lm_head/logit_estimator.h"

namespace serveops {

constexpr int kMaxExactLogits = 1024;

struct LmHeadParams {
  FloatMatrix hidden, weight;
  const int8_t* codes;              // [V, weight.get_padded_column_count()], 16-byte aligned
  const TokenStats* token_stats;    // [V]
  const ColumnStats* column_stats;  // [D]
  int k;
  float* logits;  // [B, V]

  // A recomputed logit is outside its bounds only if `weight` changed after quantize_lm_head.
  SERVEOPS_INLINE static Fault validate_logit(int64_t row, int64_t token, float logit,
                                              float estimate, float error_bound) {
    return logit < estimate - error_bound || logit > estimate + error_bound
               ? Fault::create(Op::lm_head, ErrorCode::kStaleHead, row, token)
               : Fault{};
  }
};
SERVEOPS_DECLARE_KERNELS(LmHeadParams)
SERVEOPS_DECLARE_CUDA_WORKSPACE(LmHeadParams)

// Checks a result of quantize_lm_head, and returns its contiguous data if the Host runs.
template <class Element, class Host>
const Element* view_head_part(Host& host, const char* name, const Tensor<Host>& tensor, DType dtype,
                              int64_t row_count, int64_t column_count) {
  const Argument view = host.view_tensor(name, tensor);
  view.expect_dtype(view.dtype == dtype, get_name(dtype)).expect_rank(2, 2, "[rows, columns]");
  if constexpr (Host::kRuns) {
    if (view.sizes[0] != row_count || view.sizes[1] != column_count) {
      view.reject_shape("shape [", row_count, ", ", column_count,
                        "], as quantize_lm_head(weight) returns");
    }
    return reinterpret_cast<const Element*>(
        view.strides ? host.view_contiguous_tensor(name, tensor).data : view.data);
  }
  return nullptr;
}

template <class Host>
Tensor<Host> lm_head(const Tensor<Host>& hidden, const Tensor<Host>& weight,
                     const Tensor<Host>& codes, const Tensor<Host>& token_stats,
                     const Tensor<Host>& column_stats, Dim<Host> k) {
  Host host(Op::lm_head, hidden);
  const Argument hidden_view = view_float_matrix(host, "hidden", hidden, "[B, D]");
  const Argument weight_view = view_float_matrix(host, "weight", weight, "[V, D]");
  LmHeadParams params{};
  if constexpr (Host::kRuns) {
    params.hidden = FloatMatrix::create(hidden_view),
    params.weight = FloatMatrix::create(weight_view);
    if (params.hidden.column_count != params.weight.column_count) {
      hidden_view.reject_shape(params.weight.column_count, " columns, as weight has");
    }
    expect_between(hidden_view.op, "k", k, 1, min_int64(params.weight.row_count, kMaxExactLogits));
    expect_result_fits(hidden_view.op, params.hidden.row_count, params.weight.row_count);
    params.k = k;
  }
  const int64_t vocab_size = params.weight.row_count;
  params.codes = view_head_part<int8_t>(host, "codes", codes, DType::kInt8, vocab_size,
                                        params.weight.get_padded_column_count());
  params.token_stats =
      view_head_part<TokenStats>(host, "token_stats", token_stats, DType::kFloat32, vocab_size, 2);
  params.column_stats = view_head_part<ColumnStats>(host, "column_stats", column_stats,
                                                    DType::kFloat32, params.weight.column_count, 2);

  auto logits =
      host.allocate_tensor({host.get_shape(hidden)[0], host.get_shape(weight)[0]}, DType::kFloat32);
  if constexpr (Host::kRuns) {
    params.logits = get_data_as<float>(host, logits);
    host.launch_op(params);
  }
  return logits;
}

}  // namespace serveops
