// Calls from a device Host into Python. An op runs without the GIL and has no way to propagate a
// Python exception, so each exception goes to `sys.unraisablehook`.
#pragma once

#include "csrc_common/binding/python.h"

namespace serveops::torch_binding {

class GilGuard {
 public:
  GilGuard() = default;
  GilGuard(const GilGuard&) = delete;
  ~GilGuard() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = PyGILState_Ensure();
};

// Under torch.ops, TORCH_WARN only prints, so a warning filter would not see its message.
inline void emit_python_warning(const std::string& message) {
  const GilGuard gil;
  if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0) PyErr_WriteUnraisable(nullptr);
}

// serveops/backends/torch/compile/graph_capture.py sets this callable, which is never freed.
inline PyObject* capture_predicate = nullptr;

inline PyObject* set_capture_predicate(PyObject*, PyObject* predicate) {
  capture_predicate = Py_NewRef(predicate);
  Py_RETURN_NONE;
}

// Whether torch.compile started the current graph capture. torch.compile captures again when an int
// changes, so scalars are not constant in its graphs.
inline bool is_compiler_capturing() {
  if (!capture_predicate) return false;
  const GilGuard gil;
  const PyObjectPtr result(PyObject_CallNoArgs(capture_predicate));
  if (!result) PyErr_WriteUnraisable(capture_predicate);
  return result.get() == Py_True;
}

}  // namespace serveops::torch_binding
