// Helpers over CPython's limited API. Each library is an extension module.
#pragma once

#include <Python.h>

#include <memory>
#include <string>

namespace serveops {

struct PyObjectDeleter {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using PyObjectPtr = std::unique_ptr<PyObject, PyObjectDeleter>;

template <class Body>
auto run_without_gil(Body body) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> thread_state(PyEval_SaveThread(),
                                                                              PyEval_RestoreThread);
  return body();
}

// Returns the result of a library's `PyInit_<name>`. `methods` is static and ends with `{}`.
inline PyObject* define_module(const char* name, PyMethodDef* methods) {
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, name, nullptr, 0, methods};
  return PyModuleDef_Init(&definition);
}

inline PyObject* wrap_string(const std::string& text) {
  return PyUnicode_FromStringAndSize(text.data(), text.size());
}

// Returns a METH_FASTCALL function that runs `(*callable)(arguments, argument_count)`, and passes
// C++ exceptions to `kRaise`. `callable` is never freed, since a thread may still call it while the
// process exits.
template <auto kRaise, class Callable>
PyObject* create_python_function(const Callable* callable) {
  PyObject* (*const call_method)(PyObject*, PyObject* const*, Py_ssize_t) =
      [](PyObject* self, PyObject* const* arguments, Py_ssize_t argument_count) -> PyObject* {
    try {
      return (*static_cast<const Callable*>(PyLong_AsVoidPtr(self)))(arguments, argument_count);
    } catch (...) {
      kRaise(std::current_exception());
      return nullptr;
    }
  };
  static PyMethodDef method{"eager_call", reinterpret_cast<PyCFunction>(call_method),
                            METH_FASTCALL};
  const PyObjectPtr self(PyLong_FromVoidPtr(const_cast<Callable*>(callable)));
  return PyCFunction_New(&method, self.get());
}

// Returns None, `wrap_result(0)` or a tuple, for a `result_count` of 0, 1 or more.
template <class Wrap>
PyObject* wrap_results(size_t result_count, Wrap wrap_result) {
  if (result_count == 0) Py_RETURN_NONE;
  if (result_count == 1) return wrap_result(0);
  PyObjectPtr results(PyTuple_New(result_count));
  for (size_t index = 0; results && index < result_count; ++index) {
    PyObject* const result = wrap_result(index);
    if (!result) return nullptr;
    PyTuple_SetItem(results.get(), index, result);
  }
  return results.release();
}

}  // namespace serveops
