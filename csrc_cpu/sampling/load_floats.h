// Loads a span of logits as float32.
#pragma once

#include "csrc_common/ops/sampling/logits.h"
#include "csrc_cpu/runtime/threads.h"

namespace serveops::cpu {

SERVEOPS_VECTORISED static void convert_to_floats(const uint16_t* bits, DType dtype,
                                                  int64_t element_count, float* out) {
  if (dtype == DType::kFloat16) {
    for (int64_t i = 0; i < element_count; ++i) out[i] = from_float16(bits[i]);
  } else {
    for (int64_t i = 0; i < element_count; ++i) out[i] = from_bfloat16(bits[i]);
  }
}

static void load_floats(const Logits& logits, int64_t row, int64_t first_token, int64_t token_count,
                        float* out) {
  const int64_t start_offset = logits.get_offset(row, first_token);
  if (logits.token_stride != 1) {
    for (int64_t i = 0; i < token_count; ++i) out[i] = logits.load_logit(row, first_token + i);
  } else if (logits.dtype == DType::kFloat32) {
    memmove(out, logits.data + start_offset * sizeof(float), token_count * sizeof(float));
  } else {
    convert_to_floats(reinterpret_cast<const uint16_t*>(logits.data) + start_offset, logits.dtype,
                      token_count, out);
  }
}

}  // namespace serveops::cpu
