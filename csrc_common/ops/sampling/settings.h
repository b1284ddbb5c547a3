// Per-request settings, and the map from rows of logits to requests.
#pragma once

#include "csrc_common/core/fault_text.h"
#include "csrc_common/core/host.h"
#include "csrc_common/math/floats.h"

namespace serveops {

// Without a `rows` argument, row b is request b.
struct RowMap {
  Ints rows;
  int64_t batch_size;
  int64_t request_count;  // The length of the shortest table.
  bool has_rows;

  template <class Host>
  static RowMap create(Host& host, const Argument& rows_view, const OptionalTensor<Host>& tensor,
                       int64_t batch_size) {
    rows_view.expect_row_count(batch_size);
    return {view_ints(host, rows_view, tensor), batch_size, INT64_MAX,
            static_cast<bool>(rows_view)};
  }

  // Registers an argument whose first axis is indexed by request.
  void add_table(const Argument& table) {
    if (!has_rows && table.sizes[0] != batch_size) table.reject_shape(batch_size, " rows");
    request_count = min_int64(request_count, table.sizes[0]);
  }

  // Returns -1 for a padding row, and for a request beyond the shortest table.
  SERVEOPS_INLINE int64_t get_request(Op op, int64_t row, Fault& fault) const {
    const int64_t request_index = has_rows ? rows[row] : row;
    if (is_in_range(request_index, request_count)) return request_index;
    if (request_index != -1) fault = Fault::create(op, ErrorCode::kRequest, row, request_index);
    return -1;
  }
};

// An element that has been loaded but not yet converted. A GPU thread that loads all of its
// settings first waits for memory once, which matters most when the tables are on the host.
struct RawSetting {
  uint64_t bits64 = 0;
  uint32_t bits32 = 0;
  uint16_t bits16 = 0;
};

// One value for the batch, as a scalar or a one-element tensor, or a tensor with one per row.
template <class Value>
struct Setting {
  const char* data;
  int64_t stride;  // In bytes.
  Value scalar;
  int item_bytes;  // 0 for a scalar.
  DType dtype;
  bool per_row;

  static Setting create_per_request(const Argument& tensor, Value scalar, RowMap& map) {
    if (!tensor) return {nullptr, 0, scalar, 0, DType::kUnknown, false};
    const bool per_row = tensor.get_element_count() != 1;
    if (per_row) tensor.get_row_count(), map.add_table(tensor);
    const int64_t stride = per_row ? tensor.get_stride(0) * tensor.item_bytes : 0;
    return {tensor.data, stride, scalar, tensor.item_bytes, tensor.dtype, per_row};
  }

  static Setting create_per_row(const Argument& tensor, Value scalar, int64_t batch_size) {
    RowMap identity_map{{}, batch_size, batch_size, false};
    return create_per_request(tensor, scalar, identity_map);
  }

  SERVEOPS_INLINE bool is_scalar() const { return item_bytes == 0; }

  SERVEOPS_INLINE RawSetting load_raw_value(int64_t index) const {
    const char* address = data + index * stride;
    RawSetting raw_value;
    if (item_bytes == 8) raw_value.bits64 = *reinterpret_cast<const uint64_t*>(address);
    if (item_bytes == 4) raw_value.bits32 = *reinterpret_cast<const uint32_t*>(address);
    if (item_bytes == 2) raw_value.bits16 = *reinterpret_cast<const uint16_t*>(address);
    return raw_value;
  }

  SERVEOPS_INLINE Value decode_raw_value(const RawSetting& raw_value) const {
    if (is_scalar()) return scalar;
    if (dtype == DType::kInt32) return static_cast<int32_t>(raw_value.bits32);
    if (std::is_integral_v<Value> || dtype == DType::kInt64) {
      return static_cast<int64_t>(raw_value.bits64);
    }
    if (dtype == DType::kFloat32) return bits_to_float(raw_value.bits32);
    if (dtype == DType::kFloat16) return from_float16(raw_value.bits16);
    if (dtype == DType::kBFloat16) return from_bfloat16(raw_value.bits16);
    double value;
    memcpy(&value, &raw_value.bits64, sizeof value);
    return value;
  }

  SERVEOPS_INLINE Value operator[](int64_t index) const {
    return decode_raw_value(load_raw_value(index));
  }
};

using IntSetting = Setting<int64_t>;
using RealSetting = Setting<float>;

inline const Argument& expect_numeric_dtype(const Argument& argument) {
  const DType dtype = argument.dtype;
  const bool is_numeric = dtype == DType::kInt32 || dtype == DType::kInt64 ||
                          (dtype >= DType::kFloat16 && dtype <= DType::kFloat64);
  return argument.expect_dtype(is_numeric, "a float of 16 to 64 bits, int32 or int64");
}

template <class Host>
Argument view_int_setting(Host& host, const char* name, const OptionalTensor<Host>& tensor) {
  return view_optional_tensor(host, name, tensor).expect_ints().expect_rank(0, 2, "[B] or [B, 1]");
}

template <class Host>
Argument view_real_setting(Host& host, const char* name, const OptionalTensor<Host>& tensor) {
  return expect_numeric_dtype(view_optional_tensor(host, name, tensor))
      .expect_rank(0, 2, "[B] or [B, 1]");
}

// Raises `fault`, the result of validating the scalar settings, before the launch on every device.
inline void reject_invalid_scalar(Op op, const Fault& fault) {
  if (fault) reject_argument(Error::kValue, op, format_error_text(fault));
}

}  // namespace serveops
