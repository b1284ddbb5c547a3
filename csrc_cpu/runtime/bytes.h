// Copying and filling by byte width.
#pragma once

#include <cstring>
#include <type_traits>

#include "csrc_common/math/fill.h"

namespace serveops::cpu {

// `out` must be at an element boundary.
inline void fill_bytes(char* out, int64_t byte_count, const Fill& fill) {
  if (byte_count == 0) return;
  if ((fill.low | fill.high) == 0) return static_cast<void>(memset(out, 0, byte_count));
  for (; byte_count >= 16; byte_count -= 16, out += 16) memcpy(out, &fill, 16);
  memcpy(out, &fill, byte_count);
}

// Calls `body(byte_width)`, with `byte_width` as a compile-time constant if it is 1, 2, 4, 8 or 16.
template <class Body>
auto dispatch_byte_width(int64_t byte_width, Body body) {
  switch (byte_width) {
    case 1:
      return body(std::integral_constant<int64_t, 1>{});
    case 2:
      return body(std::integral_constant<int64_t, 2>{});
    case 4:
      return body(std::integral_constant<int64_t, 4>{});
    case 8:
      return body(std::integral_constant<int64_t, 8>{});
    case 16:
      return body(std::integral_constant<int64_t, 16>{});
    default:
      return body(byte_width);
  }
}

constexpr int64_t kNarrowBytes = 64;

// Calls `body` with an inline copy of 1 to kNarrowBytes bytes: one move, or two that overlap.
template <int64_t kMoveBytes = kNarrowBytes / 2, class Body>
auto dispatch_narrow_copy(int64_t byte_count, Body body) {
  if constexpr (kMoveBytes > 1) {
    if (byte_count < kMoveBytes) return dispatch_narrow_copy<kMoveBytes / 2>(byte_count, body);
  }
  if (byte_count == kMoveBytes)
    return body(
        [](char* destination, const char* source) { memcpy(destination, source, kMoveBytes); });
  return body([tail_offset = byte_count - kMoveBytes](char* destination, const char* source) {
    memcpy(destination, source, kMoveBytes);
    memcpy(destination + tail_offset, source + tail_offset, kMoveBytes);
  });
}

}  // namespace serveops::cpu
