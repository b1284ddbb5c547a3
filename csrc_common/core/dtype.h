// Element types, independent of any framework.
#pragma once

#include <cstdint>

namespace serveops {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3FN,
  kFloat8E4M3FNUZ,
  kFloat8E5M2,
  kFloat8E5M2FNUZ,
  kFloat8E5M3FNU,
  kFloat8E8M0FNU,
  kBComplex32,
  kComplex32,
  kComplex64,
  kComplex128,
  kOpaque,   // Any other dtype. Its elements can be copied, and filled with zero bits.
  kUnknown,  // In shape inference that receives no dtypes. Passes every check.
};

inline const char* get_name(DType dtype) {
  static constexpr const char* kNames[] = {"bool",
                                           "int8",
                                           "int16",
                                           "int32",
                                           "int64",
                                           "uint8",
                                           "uint16",
                                           "uint32",
                                           "uint64",
                                           "float16",
                                           "bfloat16",
                                           "float32",
                                           "float64",
                                           "float8_e4m3fn",
                                           "float8_e4m3fnuz",
                                           "float8_e5m2",
                                           "float8_e5m2fnuz",
                                           "float8_e5m3fnu",
                                           "float8_e8m0fnu",
                                           "bcomplex32",
                                           "complex32",
                                           "complex64",
                                           "complex128",
                                           "a packed or unrecognised dtype",
                                           "unknown"};
  return kNames[static_cast<int>(dtype)];
}

constexpr bool is_bool_or_integer(DType dtype) { return dtype <= DType::kUInt64; }

constexpr bool is_complex(DType dtype) {
  return dtype >= DType::kBComplex32 && dtype <= DType::kComplex128;
}

}  // namespace serveops
