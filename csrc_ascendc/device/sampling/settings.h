// Scalar reads of a row's request and of its settings.
#pragma once

#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/core/fault_log.h"
#include "csrc_ascendc/device/core/float_bits.h"
#include "csrc_ascendc/device/memory/global_memory.h"

namespace serveops::ascend {

__aicore__ inline FloatFormat get_float_format(const GmNumbers& numbers) {
  return {static_cast<int32_t>(8 * numbers.table.memory.item_bytes),
          static_cast<int32_t>(numbers.fraction_bits)};
}

__aicore__ inline int64_t read_int(const GmNumbers& numbers, int64_t row) {
  return numbers.table.memory.address == 0 ? numbers.scalar : read_int(numbers.table, row);
}

__aicore__ inline float read_float(const GmNumbers& numbers, int64_t row, int64_t column = 0) {
  const GmArray& memory = numbers.table.memory;
  if (memory.address == 0) return make_float(numbers.scalar);
  const int64_t index = get_element_index(numbers.table, row, column);
  const int64_t raw_bits = memory.item_bytes == 2
                               ? view_global_tensor<uint16_t>(memory).GetValue(index)
                               : read_int(memory, index);
  if (numbers.fraction_bits == get_float32_format().fraction_bits) return make_float(raw_bits);
  if (numbers.fraction_bits != 0)
    return make_float(get_float32_format().convert_bits(raw_bits, get_float_format(numbers)));
  const float magnitude = make_float(get_float32_format().round_to_nearest(
      raw_bits < 0 ? wrapping_sub(0, raw_bits) : raw_bits, 0));
  return raw_bits < 0 ? -magnitude : magnitude;
}

// Returns -1 for a padding row, and for a request index outside the tables.
__aicore__ inline int64_t read_request_index(const GmRowMap& map, int64_t row, ErrorRecord& error) {
  const int64_t request_index = map.rows.address != 0 ? read_int(map.rows, row) : row;
  if (is_in_range(request_index, map.request_count)) return request_index;
  error.check_value(request_index == -1, ErrorCode::kRequest, request_index);
  return -1;
}

}  // namespace serveops::ascend
