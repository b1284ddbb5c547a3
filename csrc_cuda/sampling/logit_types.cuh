// The scalar and vector types with which each dtype of logits is loaded.
#pragma once

#include "csrc_common/ops/sampling/logits.h"

namespace serveops::cuda {

struct Float32 {
  using Scalar = float;
  using Vector4 = float4;
  __device__ static float to_float(Scalar scalar) { return scalar; }
  __device__ static float4 to_float(Vector4 vector) { return vector; }
};

struct BFloat16 {
  using Scalar = uint16_t;
  using Vector4 = uint2;  // 32-bit words convert in one instruction per logit; ushort4 takes more.
  __device__ static float to_float(Scalar scalar) { return from_bfloat16(scalar); }
  __device__ static float4 to_float(Vector4 vector) {
    return {bits_to_float(vector.x << 16), bits_to_float(vector.x & 0xffff0000),
            bits_to_float(vector.y << 16), bits_to_float(vector.y & 0xffff0000)};
  }
};

struct Float16 {
  using Scalar = uint16_t;
  using Vector4 = ushort4;
  __device__ static float to_float(Scalar scalar) { return from_float16(scalar); }
  __device__ static float4 to_float(Vector4 vector) {
    return {to_float(vector.x), to_float(vector.y), to_float(vector.z), to_float(vector.w)};
  }
};

// Calls `body` with a value of the type above that `dtype` names.
#pragma nv_exec_check_disable
template <class Body>
SERVEOPS_INLINE void dispatch_logit_type(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(Float32{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  body(Float16{});
}

inline bool can_load_vectors(const Logits& logits) {
  const uintptr_t vector_bytes = logits.dtype == DType::kFloat32 ? 16 : 8;
  return logits.token_stride == 1 && (logits.vocab_size | logits.row_stride) % 4 == 0 &&
         reinterpret_cast<uintptr_t>(logits.data) % vector_bytes == 0;
}

}  // namespace serveops::cuda
