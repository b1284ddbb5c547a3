// A non-owning view of one tensor argument, and its validation.
#pragma once

#include <string>
#include <type_traits>

#include "csrc_common/core/dtype.h"
#include "csrc_common/core/op.h"
#include "csrc_common/core/portable.h"

namespace serveops {

enum class Error { kType, kValue, kRuntime };

// Throws the framework's TypeError, ValueError or RuntimeError. Each binding defines it.
[[noreturn]] void throw_error(Error error, const std::string& message);

template <class Part>
std::string to_text(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return std::to_string(part);
  } else {
    return part;
  }
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject_argument(Error error, Op op, Parts... parts) {
  std::string message = std::string(get_name(op)) + ": ";
  ((message += to_text(parts)), ...);
  throw_error(error, message);
}

inline void expect_between(Op op, const char* name, int64_t value, int64_t min_value,
                           int64_t max_value) {
  if (value < min_value || value > max_value) {
    reject_argument(Error::kValue, op, name, " must be between ", min_value, " and ", max_value,
                    ", got ", value);
  }
}

// Exceeds any device's memory. An element count below it cannot overflow a byte offset.
constexpr int64_t kMaxElements = int64_t{1} << 48;

// Rejects a result of more than kMaxElements, before `row_count * row_size` can overflow.
inline void expect_result_fits(Op op, int64_t row_count, int64_t row_size) {
  int64_t element_count;
  if (__builtin_mul_overflow(row_count, max_int64(row_size, 1), &element_count) ||
      element_count > kMaxElements) {
    reject_argument(Error::kValue, op, "the result must have at most 2^48 elements, got ",
                    row_count, " x ", row_size);
  }
}

struct Argument {
  Op op{};
  const char* name = nullptr;  // Null for an optional argument that was omitted.
  DType dtype = DType::kUnknown;
  int rank = 0;
  bool is_rank_known = true;  // Paddle infers dtypes with no shapes. expect_rank then passes.
  // The fields below are set only when the op runs, not when its shapes are inferred.
  int item_bytes = 0;
  char* data = nullptr;
  const int64_t* sizes = nullptr;
  const int64_t* strides = nullptr;  // In elements; null when the tensor is contiguous.

  explicit operator bool() const { return name != nullptr; }

  int64_t multiply_sizes(int begin_axis, int end_axis) const {
    uint64_t product = 1;  // Unsigned, since the other sizes of an empty tensor may overflow.
    for (int axis = begin_axis; axis < end_axis; ++axis) product *= sizes[axis];
    return product;
  }

  int64_t get_element_count() const { return multiply_sizes(0, rank); }
  int64_t get_stride(int axis) const {
    return strides ? strides[axis] : multiply_sizes(axis + 1, rank);
  }

  std::string format_list(const int64_t* values) const {
    std::string text = "[";
    for (int axis = 0; axis < rank; ++axis) text += (axis ? ", " : "") + to_text(values[axis]);
    return text + "]";
  }

  std::string format_shape() const { return format_list(sizes); }

  // Every check below passes for an argument that was omitted.

  const Argument& expect_dtype(bool is_accepted, const char* expected_dtypes) const {
    if (!is_accepted && dtype != DType::kUnknown) {
      reject_argument(Error::kType, op, name, " must be ", expected_dtypes, ", got ",
                      get_name(dtype));
    }
    return *this;
  }

  const Argument& expect_ints() const {
    return expect_dtype(dtype == DType::kInt32 || dtype == DType::kInt64, "int32 or int64");
  }

  const Argument& expect_rank(int min_rank, int max_rank, const char* expected_shape) const {
    if (name && is_rank_known && (rank < min_rank || rank > max_rank)) {
      reject_argument(Error::kValue, op, name, " must have shape ", expected_shape, ", got ", rank,
                      " dimensions");
    }
    return *this;
  }

  const Argument& expect_per_row_ints() const {
    return expect_ints().expect_rank(1, 2, "[B] or [B, 1]");
  }

  template <class... Parts>
  [[noreturn]] void reject_shape(Parts... expected) const {
    reject_argument(Error::kValue, op, name, " must have ", expected..., ", got shape ",
                    format_shape());
  }

  // Returns B for an argument shaped [B] or [B, 1].
  int64_t get_row_count() const {
    if (rank == 2 && sizes[1] != 1) reject_shape("shape [B] or [B, 1]");
    return sizes[0];
  }

  void expect_row_count(int64_t row_count) const {
    if (name && get_row_count() != row_count) reject_shape(row_count, " rows");
  }

  void expect_min_row_count(int64_t min_row_count) const {
    if (name && get_row_count() < min_row_count) reject_shape("at least ", min_row_count, " rows");
  }

  // Returns B for cumulative lengths shaped [B + 1].
  int64_t get_sequence_count() const {
    expect_min_row_count(1);
    return sizes[0] - 1;
  }

  void expect_shape_of(const Argument& other) const {
    if (!name) return;
    bool is_equal = rank == other.rank;
    for (int axis = 0; is_equal && axis < rank; ++axis) is_equal = sizes[axis] == other.sizes[axis];
    if (!is_equal) reject_shape("the shape of ", other.name, ", ", other.format_shape());
  }

  // Rejects a vector or a matrix in which two elements share memory, since it is written in place.
  void expect_writable_layout() const {
    if (!strides || get_element_count() == 0) return;
    bool has_overlap = sizes[0] > 1 && get_stride(0) == 0;
    if (rank == 2) {
      const int inner_axis = get_stride(0) < get_stride(1) ? 0 : 1;
      has_overlap |= sizes[1] > 1 && get_stride(1) == 0;
      has_overlap |= sizes[1 - inner_axis] > 1 &&
                     get_stride(1 - inner_axis) <= (sizes[inner_axis] - 1) * get_stride(inner_axis);
    }
    if (has_overlap) {
      reject_argument(Error::kValue, op, name,
                      " must not be an expanded or overlapping view, got strides ",
                      format_list(strides));
    }
  }
};

}  // namespace serveops
