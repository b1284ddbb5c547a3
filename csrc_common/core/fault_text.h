// Formats the error message of a Fault.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

#include "csrc_common/core/fault.h"

namespace serveops {

// Formats the float32 in the low half of `bits` with the fewest digits that round-trip.
inline std::string format_float_bits(int64_t bits) {
  const uint32_t low_bits = static_cast<uint32_t>(bits);
  float value;
  memcpy(&value, &low_bits, sizeof value);
  char text[32];
  for (int digit_count = 6; digit_count <= 9; ++digit_count) {
    snprintf(text, sizeof text, "%.*g", digit_count, value);
    if (strtof(text, nullptr) == value) break;
  }
  return value != value ? "nan" : text;
}

inline std::string format_error_text(const Fault& fault) {
  static constexpr const char* kMessages[] = {
      "{}",  // ErrorCode::kNone
#define ERROR_CODE(name, message) message,
#include "csrc_common/core/error_codes.def"
  };
  std::string text = kMessages[fault.header & 0xff];
  const size_t placeholder_index = text.find('{');
  if (placeholder_index == std::string::npos) return text;
  const bool is_float = text[placeholder_index + 1] == 'f';
  return text.replace(placeholder_index, 2 + is_float,
                      is_float ? format_float_bits(fault.value) : std::to_string(fault.value));
}

inline std::string format_fault(const Fault& fault) {
  return std::string(get_name(static_cast<Op>(fault.header >> 8 & 0xff))) + ": row " +
         std::to_string(fault.header >> 16) + ": " + format_error_text(fault);
}

}  // namespace serveops
