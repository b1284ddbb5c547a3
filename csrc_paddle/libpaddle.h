// The functions that the binding takes from libpaddle. Two have no installed header, and the header
// of the others includes all of pybind11. link_check.cpp fails the build on a mismatch.
#pragma once

#include <Python.h>

#include <exception>

#include "paddle/phi/api/ext/op_meta_info.h"

namespace paddle::pybind {
bool PyCheckTensor(PyObject* object);
Tensor& CastPyArg2Tensor(PyObject* object, Py_ssize_t argument_index);
PyObject* ToPyObject(const Tensor& tensor, bool none_if_uninitialised);
void ThrowExceptionToPython(std::exception_ptr exception);
}  // namespace paddle::pybind

namespace paddle::framework {
std::unordered_map<std::string, std::vector<OpMetaInfo>> RegisterOperatorWithMetaInfoMap(
    const OpMetaInfoMap& ops, void* library);
}
