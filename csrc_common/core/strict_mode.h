#pragma once

#include <cstdlib>
#include <cstring>

namespace serveops {

// Whether SERVEOPS_STRICT makes each device call synchronise and raise its own fault.
inline bool is_strict_mode() {
  const char* setting = std::getenv("SERVEOPS_STRICT");
  return setting != nullptr && setting[0] != '\0' && std::strcmp(setting, "0") != 0;
}

}  // namespace serveops
