// Rows of logits, and the bitmask of allowed tokens.
#pragma once

#include "csrc_common/core/host.h"
#include "csrc_common/math/floats.h"

namespace serveops {

struct Logits {
  char* data;
  DType dtype;
  int64_t row_count, vocab_size;
  int64_t row_stride, token_stride;

  static Logits create(const Argument& logits) {
    if (max_int64(logits.sizes[0], logits.sizes[1]) > kMaxInt32) {
      logits.reject_shape("fewer than 2^31 rows and columns");
    }
    expect_result_fits(logits.op, logits.sizes[0], logits.sizes[1]);
    return {logits.data,     logits.dtype,         logits.sizes[0],
            logits.sizes[1], logits.get_stride(0), logits.get_stride(1)};
  }

  SERVEOPS_INLINE int64_t get_offset(int64_t row, int64_t token) const {
    return row * row_stride + token * token_stride;
  }

  SERVEOPS_INLINE float load_logit(int64_t row, int64_t token) const {
    return read_float(data, get_offset(row, token), dtype);
  }
};

template <class Host>
Argument view_logits(Host& host, const Tensor<Host>& tensor) {
  const Argument logits = host.view_tensor("logits", tensor);
  const bool is_float = logits.dtype >= DType::kFloat16 && logits.dtype <= DType::kFloat32;
  return logits.expect_dtype(is_float, "float32, float16 or bfloat16").expect_rank(2, 2, "[B, V]");
}

// `token` must be in [0, vocab_size), or -1 for padding.
SERVEOPS_INLINE Fault validate_token(Op op, int64_t row, int64_t token, int64_t vocab_size) {
  return token == -1 || is_in_range(token, vocab_size)
             ? Fault{}
             : Fault::create(op, ErrorCode::kToken, row, token);
}

struct TokenBitmask {
  static constexpr const char* kPackingHint =
      "; pad a mask of tokens to a multiple of 32 columns, and pack it with "
      "np.packbits(mask, axis=1, bitorder=\"little\").view(np.int32)";

  const uint32_t* data;
  int64_t word_count;  // Per row; negative if there is no mask.
  int64_t row_stride, word_stride;

  // A mask for a padded vocabulary has extra words, but far fewer than one word per token.
  SERVEOPS_INLINE static bool is_too_wide(int64_t word_count, int64_t vocab_size) {
    return vocab_size > 1 &&
           (word_count >= vocab_size || word_count > max_int64(vocab_size / 2, 32));
  }

  static TokenBitmask create(const Argument& mask, const Logits& logits) {
    if (!mask) return {nullptr, -1, 0, 0};
    if (mask.sizes[0] != logits.row_count) mask.reject_shape(logits.row_count, " rows");
    const int64_t word_count = mask.sizes[1], vocab_size = logits.vocab_size;
    if (is_too_wide(word_count, vocab_size)) {
      reject_argument(Error::kValue, mask.op, mask.name,
                      " must hold 32 tokens in each word, but has shape ", mask.format_shape(),
                      " for ", vocab_size, " tokens", kPackingHint,
                      ". If it is packed, pass mask[:, :", ceil_div(vocab_size, 32), "]");
    }
    return {reinterpret_cast<const uint32_t*>(mask.data), word_count, mask.get_stride(0),
            mask.get_stride(1)};
  }

  SERVEOPS_INLINE explicit operator bool() const { return word_count >= 0; }

  SERVEOPS_INLINE uint32_t load_word(int64_t row, int64_t word_index) const {
    return word_index < word_count ? data[row * row_stride + word_index * word_stride] : 0;
  }
};

template <class Host>
Argument view_token_bitmask(Host& host, const OptionalTensor<Host>& tensor) {
  const Argument mask = view_optional_tensor(host, "token_bitmask", tensor);
  if (mask.dtype != DType::kInt32 && mask.dtype != DType::kUnknown) {
    reject_argument(Error::kType, mask.op, mask.name, " must be int32, got ", get_name(mask.dtype),
                    TokenBitmask::kPackingHint);
  }
  return mask.expect_rank(2, 2, "[B, ceil(V / 32)]");
}

// Logits in which a masked token is -inf.
struct MaskedLogits : Logits {
  TokenBitmask mask;

  SERVEOPS_INLINE float load_masked_logit(int64_t row, uint32_t token) const {
    const float logit = load_logit(row, token);
    return !mask || mask.load_word(row, token / 32) >> token % 32 & 1 ? logit : -INFINITY;
  }
};

}  // namespace serveops
