// One pass over the int8 copy writes every row's estimates. Each row then finds its k-th largest
// lower bound, and recomputes the tokens whose upper bound is at least that value.
#include "csrc_common/ops/lm_head/lm_head.h"

#include <algorithm>
#include <queue>

#include "csrc_cpu/lm_head/serial_group.h"
#include "csrc_cpu/runtime/threads.h"
#include "csrc_cpu/sampling/load_floats.h"

namespace serveops::cpu {
namespace {

// A sum of this many products of a weight code and a hidden code fits in int32.
constexpr int64_t kChunkColumns = 512;
static_assert(kChunkColumns * kMaxCode * kMaxHiddenCode <= kMaxInt32);

// Every row of `hidden` is multiplied by this many tokens while their codes are in the cache.
constexpr int64_t kTileTokens = 64;

// The hardware prefetcher stops at each 4 KiB page boundary.
constexpr int64_t kPrefetchBytes = 4096;

constexpr int64_t kScanTokens = 64;

struct QuantizedRows {
  std::vector<float> values;   // [B, padded width]
  std::vector<int16_t> codes;  // [B, padded width]
  std::vector<LogitEstimator> estimators;
};

// The compiler turns the inner loop into 16-bit multiply-add instructions.
template <int kRowCount>
SERVEOPS_INLINE void estimate_tile(const LmHeadParams& params, const QuantizedRows& quantized_rows,
                                   int64_t first_row, int64_t begin, int64_t end) {
  const int64_t padded_width = params.weight.get_padded_column_count();
  const int16_t* const hidden_codes = quantized_rows.codes.data() + first_row * padded_width;
  for (int64_t token = begin; token < end; ++token) {
    int64_t dot_products[kRowCount] = {};
    for (int64_t first_column = 0; first_column < padded_width; first_column += kChunkColumns) {
      const int8_t* const codes = params.codes + token * padded_width + first_column;
      const int64_t column_count =
          min_int64(kChunkColumns, padded_width - first_column) & -kCodeAlignment;
      for (int64_t j = 0; j < column_count; j += 64) __builtin_prefetch(codes + j + kPrefetchBytes);
      int32_t partial_sums[kRowCount] = {};
      for (int64_t j = 0; j < column_count; ++j) {
        const int16_t code = codes[j];
        for (int i = 0; i < kRowCount; ++i)
          partial_sums[i] += code * hidden_codes[i * padded_width + first_column + j];
      }
      for (int i = 0; i < kRowCount; ++i) dot_products[i] += partial_sums[i];
    }
    for (int i = 0; i < kRowCount; ++i) {
      params.logits[(first_row + i) * params.weight.row_count + token] =
          quantized_rows.estimators[first_row + i].estimate_logit(dot_products[i],
                                                                  params.token_stats[token]);
    }
  }
}

SERVEOPS_VECTORISED_INT16 void estimate_logits(const LmHeadParams& params,
                                               const QuantizedRows& quantized_rows, int64_t begin,
                                               int64_t end) {
  for (int64_t tile_begin = begin; tile_begin < end; tile_begin += kTileTokens) {
    const int64_t tile_end = min_int64(tile_begin + kTileTokens, end);
    int64_t row = 0;
    for (; row + 4 <= params.hidden.row_count; row += 4) {
      estimate_tile<4>(params, quantized_rows, row, tile_begin, tile_end);
    }
    if (params.hidden.row_count & 2)
      estimate_tile<2>(params, quantized_rows, row, tile_begin, tile_end), row += 2;
    if (params.hidden.row_count & 1)
      estimate_tile<1>(params, quantized_rows, row, tile_begin, tile_end);
  }
}

// Whether any `estimate + sign * error` of the `token_count` tokens is >= `threshold`.
SERVEOPS_VECTORISED bool has_bound_above(LogitEstimator estimator, const float* estimates,
                                         const TokenStats* token_stats, int64_t token_count,
                                         float sign, float threshold) {
  int has_match = 0;
  for (int64_t i = 0; i < token_count; ++i) {
    has_match |= estimates[i] + sign * estimator.bound_error(token_stats[i]) >= threshold;
  }
  return has_match;
}

// Calls `visit_bound(token, bound)` for each `estimate + sign * error` that is >= `threshold`,
// which `visit_bound` may raise.
template <class Visit>
void for_each_bound_above(const LmHeadParams& params, const LogitEstimator& estimator,
                          const float* estimates, float sign, const float& threshold,
                          Visit visit_bound) {
  for (int64_t first_token = 0; first_token < params.weight.row_count; first_token += kScanTokens) {
    const int64_t token_count = min_int64(kScanTokens, params.weight.row_count - first_token);
    if (!has_bound_above(estimator, estimates + first_token, params.token_stats + first_token,
                         token_count, sign, threshold)) {
      continue;
    }
    for (int64_t token = first_token; token < first_token + token_count; ++token) {
      const float bound =
          estimates[token] + sign * estimator.bound_error(params.token_stats[token]);
      if (bound >= threshold) visit_bound(token, bound);
    }
  }
}

// `padded_width` is a multiple of kDotLanes.
SERVEOPS_VECTORISED float compute_dot_product(const float* weight_row, const float* hidden_row,
                                              int64_t padded_width) {
  float partial_sums[kDotLanes] = {};
  for (int64_t first_column = 0; first_column < padded_width; first_column += kDotLanes) {
    for (int i = 0; i < kDotLanes; ++i)
      partial_sums[i] += weight_row[first_column + i] * hidden_row[first_column + i];
  }
  for (int lane_count = kDotLanes / 2; lane_count > 0; lane_count /= 2) {
    for (int i = 0; i < lane_count; ++i) partial_sums[i] += partial_sums[lane_count + i];
  }
  return partial_sums[0];
}

Fault recompute_candidates(const LmHeadParams& params, const QuantizedRows& quantized_rows,
                           int64_t row) {
  const LogitEstimator& estimator = quantized_rows.estimators[row];
  if (estimator.is_exact) return {};
  const FloatMatrix& weight = params.weight;
  float* const logits = params.logits + row * weight.row_count;

  std::priority_queue<float, std::vector<float>, std::greater<>> largest_bounds;
  float threshold = -INFINITY;
  for_each_bound_above(params, estimator, logits, -1, threshold, [&](int64_t, float bound) {
    largest_bounds.push(bound);
    if (std::ssize(largest_bounds) > params.k) largest_bounds.pop();
    if (std::ssize(largest_bounds) == params.k) threshold = largest_bounds.top();
  });

  const int64_t padded_width = weight.get_padded_column_count();
  const Logits weight_rows{const_cast<char*>(weight.data),
                           weight.dtype,
                           weight.row_count,
                           weight.column_count,
                           weight.row_stride,
                           weight.column_stride};
  std::vector<float> weight_row(padded_width);
  Fault fault;
  for_each_bound_above(params, estimator, logits, 1, threshold, [&](int64_t token, float) {
    load_floats(weight_rows, token, 0, weight.column_count, weight_row.data());
    const float logit = compute_dot_product(
        weight_row.data(), &quantized_rows.values[row * padded_width], padded_width);
    fault.keep_first_fault(params.validate_logit(row, token, logit, logits[token],
                                                 estimator.bound_error(params.token_stats[token])));
    logits[token] = logit;
  });
  return fault;
}

}  // namespace

Fault launch_op(const LmHeadParams& params, Threads threads) {
  const int64_t row_count = params.hidden.row_count, vocab_size = params.weight.row_count;
  const int64_t padded_width = params.weight.get_padded_column_count();
  QuantizedRows quantized_rows{std::vector<float>(row_count * padded_width),
                               std::vector<int16_t>(row_count * padded_width)};
  for (int64_t row = 0; row < row_count; ++row) {
    quantized_rows.estimators.push_back(
        LogitEstimator::create(params.hidden, row, params.column_stats, vocab_size, SerialGroup{},
                               [&](int64_t column, float value, int code) {
                                 quantized_rows.values[row * padded_width + column] = value;
                                 quantized_rows.codes[row * padded_width + column] = code;
                               }));
  }
  parallel_for(
      threads, vocab_size, kGrainBytes / max_int64(row_count * padded_width, 1),
      [&](int64_t begin, int64_t end) { estimate_logits(params, quantized_rows, begin, end); });
  return parallel_for_with_fault(
      threads, row_count, max_int64(kGrainBytes / (vocab_size * 8), 1),
      [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) {
          if (const Fault fault = recompute_candidates(params, quantized_rows, row)) return fault;
        }
        return Fault{};
      });
}

}  // namespace serveops::cpu
