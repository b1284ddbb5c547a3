// The extension module's functions for `serveops.backends.faults`, shared by both CUDA bindings.
#pragma once

#include "csrc_common/binding/python.h"
#include "csrc_cuda/runtime/launch.h"

namespace serveops::cuda {

constexpr PyMethodDef kGetUsedDevicesMethod{
    "get_used_devices",
    [](PyObject*, PyObject*) { return PyLong_FromUnsignedLongLong(get_used_devices()); },
    METH_NOARGS};

constexpr PyMethodDef kTakeFaultMessageMethod{
    "take_fault_message", [](PyObject*, PyObject*) { return wrap_string(take_fault_message()); },
    METH_NOARGS};

}  // namespace serveops::cuda
