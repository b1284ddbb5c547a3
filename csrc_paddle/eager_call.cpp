#include "csrc_paddle/eager_call.h"

#include <bit>

#include "csrc_common/binding/python.h"
#include "csrc_paddle/dense.h"
#include "csrc_paddle/libpaddle.h"

namespace serveops::paddle_binding {
namespace {

using Meta = paddle::OpMetaInfoHelper;
using namespace paddle::pybind;

void pack_scalar(PyObject* number, std::vector<int64_t>& attributes) {
  const double real = PyComplex_RealAsDouble(number);
  if (PyErr_Occurred()) return;
  const double imaginary = PyComplex_ImagAsDouble(number);
  int64_t remainder = 0;
  if (PyLong_Check(number)) {
    const PyObjectPtr rounded_number(PyLong_FromDouble(real));
    const PyObjectPtr difference(rounded_number ? PyNumber_Subtract(number, rounded_number.get())
                                                : nullptr);
    remainder = difference ? PyLong_AsLongLong(difference.get()) : 0;
  }
  attributes.insert(attributes.end(),
                    {std::bit_cast<int64_t>(real), remainder, std::bit_cast<int64_t>(imaginary)});
}

// Leaves a Python error set if a scalar argument is not a number.
std::vector<int64_t> pack_attributes(const Layout& layout, PyObject* const* arguments,
                                     size_t argument_count) {
  if (argument_count != layout.input_indices.size()) {
    PADDLE_THROW(common::errors::InvalidType("serveops: expected %d arguments, got %d",
                                             layout.input_indices.size(), argument_count));
  }
  std::vector<int64_t> attributes;
  attributes.reserve(layout.default_attributes.size());
  for (size_t index = 0; index < argument_count && !PyErr_Occurred(); ++index) {
    const Parameter& parameter = layout.signature.parameters[index];
    PyObject* const argument = arguments[index];
    if (parameter.is_tensor()) continue;
    if (parameter.type == "float") {
      const bool is_set = argument != Py_None;
      if (parameter.is_optional()) attributes.push_back(is_set);
      attributes.push_back(is_set ? std::bit_cast<int64_t>(PyFloat_AsDouble(argument)) : 0);
    } else if (parameter.type == "Scalar") {
      pack_scalar(argument, attributes);
    } else {
      attributes.push_back(PyLong_AsLongLong(argument));
    }
  }
  return attributes;
}

}  // namespace

PyObject* EagerCall::operator()(PyObject* const* arguments, size_t argument_count) const {
  std::vector<int64_t> attributes = pack_attributes(layout, arguments, argument_count);
  if (PyErr_Occurred()) return nullptr;
  std::vector<paddle::Tensor> inputs(Meta::GetInputs(op).size());
  for (size_t index = 0; index < argument_count; ++index) {
    const Parameter& parameter = layout.signature.parameters[index];
    if (!parameter.is_tensor() || arguments[index] == Py_None) continue;
    if (!PyCheckTensor(arguments[index])) {
      return PyErr_Format(PyExc_TypeError, "%s must be an eager Paddle tensor, got %R",
                          parameter.name.c_str(), Py_TYPE(arguments[index]));
    }
    inputs[layout.input_indices[index]] = CastPyArg2Tensor(arguments[index], index);
  }

  paddle::CustomOpKernelContext context;
  for (paddle::Tensor& input : inputs) context.EmplaceBackInput(std::move(input));
  context.EmplaceBackAttr(std::move(attributes));
  const size_t result_count = layout.signature.results.size();
  for (size_t index = 0; index < result_count; ++index) {
    context.EmplaceBackOutput(create_unallocated_tensor());
  }
  run_without_gil([&] { Meta::GetKernelFn(op)(&context); });
  for (const int input_index : layout.written_inputs) {
    context.MutableInputAt(input_index).bump_inplace_version();
  }
  return wrap_results(result_count, [&](size_t index) {
    return ToPyObject(*context.MutableOutputAt(index), false);
  });
}

PyObject* AttributePacker::operator()(PyObject* const* arguments, size_t argument_count) const {
  const std::vector<int64_t> attributes = pack_attributes(layout, arguments, argument_count);
  PyObject* const list = PyErr_Occurred() ? nullptr : PyList_New(attributes.size());
  for (size_t index = 0; list && index < attributes.size(); ++index) {
    PyList_SetItem(list, index, PyLong_FromLongLong(attributes[index]));
  }
  return list;
}

}  // namespace serveops::paddle_binding
