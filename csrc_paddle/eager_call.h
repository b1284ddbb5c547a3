// Calls an op from Python.
//
// Paddle's `_run_custom_op` copies its table of eager custom ops on each call, so every entry slows
// the ops of every library. The serveops ops are not in that table; EagerCall runs them.
#pragma once

#include <Python.h>

#include "csrc_paddle/layout.h"

namespace serveops::paddle_binding {

// Runs the kernel of `op` on the arguments of its signature.
struct EagerCall {
  const Layout& layout;
  const paddle::OpMetaInfo& op;

  PyObject* operator()(PyObject* const* arguments, size_t argument_count) const;
};

// Takes the arguments of EagerCall, and returns the op's attribute for a graph as a list.
struct AttributePacker {
  const Layout& layout;

  PyObject* operator()(PyObject* const* arguments, size_t argument_count) const;
};

}  // namespace serveops::paddle_binding
