// Converts dtypes and errors between Paddle and csrc_common.
#pragma once

#include <string>
#include <utility>

#include "csrc_common/core/argument.h"
#include "csrc_paddle/argument_error.h"
#include "paddle/common/ddim.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/common/data_type.h"

namespace serveops {
namespace paddle_binding {

inline constexpr std::pair<phi::DataType, DType> kDTypes[] = {
    {phi::DataType::INT32, DType::kInt32},
    {phi::DataType::INT64, DType::kInt64},
    {phi::DataType::FLOAT32, DType::kFloat32},
    {phi::DataType::BFLOAT16, DType::kBFloat16},
    {phi::DataType::FLOAT16, DType::kFloat16},
    {phi::DataType::BOOL, DType::kBool},
    {phi::DataType::INT8, DType::kInt8},
    {phi::DataType::INT16, DType::kInt16},
    {phi::DataType::UINT8, DType::kUInt8},
    {phi::DataType::UINT16, DType::kUInt16},
    {phi::DataType::UINT32, DType::kUInt32},
    {phi::DataType::UINT64, DType::kUInt64},
    {phi::DataType::FLOAT64, DType::kFloat64},
    {phi::DataType::FLOAT8_E4M3FN, DType::kFloat8E4M3FN},
    {phi::DataType::FLOAT8_E5M2, DType::kFloat8E5M2},
    {phi::DataType::COMPLEX64, DType::kComplex64},
    {phi::DataType::COMPLEX128, DType::kComplex128},
    {phi::DataType::UNDEFINED, DType::kUnknown},
};

inline DType from_paddle_dtype(phi::DataType type) {
  for (const auto& [paddle_dtype, common_dtype] : kDTypes) {
    if (paddle_dtype == type) return common_dtype;
  }
  return DType::kOpaque;
}

inline phi::DataType to_paddle_dtype(DType dtype) {
  for (const auto& [paddle_dtype, common_dtype] : kDTypes) {
    if (common_dtype == dtype) return paddle_dtype;
  }
  return phi::DataType::UNDEFINED;
}

inline void expect_rank_fits(Op op, size_t rank) {
  if (rank > common::DDim::kMaxRank) {
    reject_argument(Error::kValue, op, "a Paddle result must have at most ", common::DDim::kMaxRank,
                    " dimensions, got ", rank);
  }
}

}  // namespace paddle_binding

// This definition is not inline, since only ops.cpp includes this header.
void throw_error(Error error, const std::string& message) {
  throw paddle_binding::ArgumentError{error, message};
}

}  // namespace serveops
