// Argument errors inside the binding.
#pragma once

#include <optional>
#include <string>

#include "csrc_common/core/argument.h"

namespace serveops::paddle_binding {

// Paddle aborts the process on most exceptions, so the binding catches every ArgumentError.
struct ArgumentError {
  Error error;
  std::string message;
};

// Paddle has no handler around shape and dtype inference, so they must not throw. They store their
// error here for Python to raise. In a running graph, the kernel throws the same error.
inline thread_local std::optional<ArgumentError> inference_error;

}  // namespace serveops::paddle_binding
