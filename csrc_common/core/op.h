// Op ids and names, for messages and fault records.
#pragma once

#include <cstdint>

namespace serveops {

enum class Op : uint8_t {
#define OP(name, devices, signature) name,
#include "csrc_common/ops.def"
};

inline const char* get_name(Op op) {
  static constexpr const char* kNames[] = {
#define OP(name, devices, signature) #name,
#include "csrc_common/ops.def"
  };
  return kNames[static_cast<int>(op)];
}

}  // namespace serveops
