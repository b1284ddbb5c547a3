// The error of backward through any op.
#pragma once

#include <string>

#include "paddle/common/enforce.h"

namespace serveops::paddle_binding {

[[noreturn]] inline void throw_gradient_error(const std::string& op_name) {
  PADDLE_THROW(common::errors::Unimplemented("%s is for inference, and has no gradient", op_name));
}

}  // namespace serveops::paddle_binding
