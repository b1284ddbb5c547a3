// The two functions that the binding takes from libtorch_python. Their headers would double the
// first build's time, so they are declared here. link_check.cpp fails the build if their parameters
// change, and tests/torch/ops/test_declarations.py fails if their return types do.
#pragma once

#include <Python.h>

#include <exception>

namespace at {
class TensorBase;
}

PyObject* THPVariable_Wrap(const at::TensorBase& tensor);

namespace torch {
void translate_exception_to_python(const std::exception_ptr& exception);
}
