// A fast path from Python to the dispatcher, for arguments of exactly the schema's types.
//
// torch.ops tries every possible conversion of each argument, which can cost more than a launch.
// Autograd, dispatch modes and the profiler are behind the dispatcher, and so see the same call.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "csrc_common/binding/python.h"
#include "csrc_torch/torch_python.h"

namespace serveops::torch_binding {

class EagerCall {
 public:
  EagerCall(const char* name, const char* overload, PyObject* torch_op, PyTypeObject* tensor_type,
            PyTypeObject* parameter_type)
      : op_(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)),
        torch_op_(Py_NewRef(torch_op)),
        tensor_type_(tensor_type),
        parameter_type_(parameter_type) {
    for (const c10::Argument& argument : op_.schema().arguments()) {
      const auto optional_type = argument.type()->cast<c10::OptionalType>();
      const c10::TypePtr type = optional_type ? optional_type->getElementType() : argument.type();
      parameters_.push_back({type->kind(), optional_type != nullptr});
    }
  }

  PyObject* operator()(PyObject* const* arguments, size_t argument_count) const {
    c10::Stack stack;
    stack.reserve(argument_count);
    bool is_fast_path =
        argument_count == parameters_.size() && !at::impl::torch_function_mode_enabled();
    for (size_t index = 0; is_fast_path && index < argument_count; ++index)
      is_fast_path = push_argument(stack, parameters_[index], arguments[index]);
    if (PyErr_Occurred()) return nullptr;
    if (!is_fast_path) return PyObject_Vectorcall(torch_op_, arguments, argument_count, nullptr);
    run_without_gil([&] { op_.callBoxed(stack); });
    return wrap_results(stack.size(),
                        [&](size_t index) { return THPVariable_Wrap(stack[index].toTensor()); });
  }

 private:
  using Kind = c10::TypeKind;

  struct ParameterType {
    Kind kind;
    bool is_optional;
  };

  // Returns false unless `argument` has exactly the type of `parameter`. A tensor subclass may
  // override the op through __torch_function__, which only torch.ops checks.
  bool push_argument(c10::Stack& stack, ParameterType parameter, PyObject* argument) const {
    const auto accepts_kind = [&](Kind kind) {
      return parameter.kind == kind || parameter.kind == Kind::NumberType;
    };
    if (argument == Py_None && parameter.is_optional) {
      stack.emplace_back();
    } else if (parameter.kind == Kind::TensorType) {
      if (!Py_IS_TYPE(argument, tensor_type_) && !Py_IS_TYPE(argument, parameter_type_)) {
        return false;
      }
      const PyObjectPtr address(PyObject_GetAttr(argument, address_name_));
      void* const tensor = address ? PyLong_AsVoidPtr(address.get()) : nullptr;
      if (!tensor) return false;
      using Pointer = c10::intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;
      stack.emplace_back(at::Tensor(Pointer::reclaim_copy(static_cast<at::TensorImpl*>(tensor))));
    } else if (PyLong_CheckExact(argument) && accepts_kind(Kind::IntType)) {
      int overflow = 0;
      stack.emplace_back(static_cast<int64_t>(PyLong_AsLongLongAndOverflow(argument, &overflow)));
      return !overflow;
    } else if (PyFloat_CheckExact(argument) && accepts_kind(Kind::FloatType)) {
      stack.emplace_back(PyFloat_AsDouble(argument));
    } else if (PyBool_Check(argument) && accepts_kind(Kind::BoolType)) {
      stack.emplace_back(argument == Py_True);
    } else {
      return false;
    }
    return true;
  }

  const c10::OperatorHandle op_;
  std::vector<ParameterType> parameters_;
  PyObject* const torch_op_;
  PyTypeObject *const tensor_type_, *const parameter_type_;
  // The layout of torch's Python tensors changes between releases, but this attribute does not.
  PyObject* const address_name_ = PyUnicode_InternFromString("_cdata");
};

// Python arguments: the op's name, its overload's name, its `torch.ops` overload, `torch.Tensor`
// and `torch.nn.Parameter`.
inline PyObject* create_eager_call(PyObject*, PyObject* arguments) {
  const char *name, *overload;
  PyObject* torch_op;
  PyTypeObject *tensor_type, *parameter_type;
  if (!PyArg_ParseTuple(arguments, "ssOO!O!", &name, &overload, &torch_op, &PyType_Type,
                        &tensor_type, &PyType_Type, &parameter_type)) {
    return nullptr;
  }
  return create_python_function<&torch::translate_exception_to_python>(
      new EagerCall(name, overload, torch_op, tensor_type, parameter_type));
}

}  // namespace serveops::torch_binding
