// The extension module `serveops_paddle`. serveops/backends/paddle/native.py loads it.
#include <utility>

#include "csrc_common/binding/python.h"
#include "csrc_paddle/argument_error.h"
#include "csrc_paddle/dense.h"
#include "csrc_paddle/eager_call.h"
#include "csrc_paddle/gradient_error.h"
#include "csrc_paddle/libpaddle.h"

#ifdef SERVEOPS_WITH_GPU
#include "csrc_cuda/runtime/fault_methods.h"
#endif

namespace serveops::paddle_binding {
namespace {

using namespace paddle::pybind;

// Registers the ops for graphs and the Predictor, but not for `_run_custom_op` in eager mode.
PyObject* register_ops(PyObject*) {
  paddle::framework::RegisterOperatorWithMetaInfoMap(paddle::OpMetaInfoMap::Instance(), nullptr);
  Py_RETURN_NONE;
}

// Takes an op's name in the table and its registered name. Returns its EagerCall, its
// AttributePacker, and each parameter's input index.
PyObject* create_op_functions(PyObject* arguments) {
  const char *name, *registered_name;
  if (!PyArg_ParseTuple(arguments, "ss", &name, &registered_name)) return nullptr;
  const Layout& layout = get_layout(name);
  const auto& op = paddle::OpMetaInfoMap::Instance().GetMap().at(registered_name).front();
  const PyObjectPtr input_indices(PyTuple_New(layout.input_indices.size()));
  for (size_t index = 0; input_indices && index < layout.input_indices.size(); ++index) {
    PyTuple_SetItem(input_indices.get(), index, PyLong_FromLong(layout.input_indices[index]));
  }
  return Py_BuildValue("NNO",
                       create_python_function<&ThrowExceptionToPython>(new EagerCall{layout, op}),
                       create_python_function<&ThrowExceptionToPython>(new AttributePacker{layout}),
                       input_indices.get());
}

// Copies a NumPy array to a new CPU tensor. Paddle's own constructor leaks 64 bytes on each call.
PyObject* convert_array(PyObject* argument) {
  using enum phi::DataType;
  // Keyed by the format character of Python's struct module.
  static const std::unordered_map<char, phi::DataType> kTypes{
      {'?', BOOL},  {'b', INT8},  {'B', UINT8},   {'h', INT16},   {'i', INT32},
      {'l', INT64}, {'q', INT64}, {'e', FLOAT16}, {'f', FLOAT32}, {'d', FLOAT64}};
  Py_buffer array;
  if (PyObject_GetBuffer(argument, &array, PyBUF_RECORDS_RO)) return nullptr;
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> guard(&array, PyBuffer_Release);
  const phi::DataType dtype = kTypes.at(std::string_view(array.format).back());
  paddle::Tensor tensor =
      create_tensor({array.shape, array.shape + array.ndim}, dtype, phi::CPUPlace());
  if (array.len && PyBuffer_ToContiguous(tensor.data(), &array, array.len, 'C')) return nullptr;
  return ToPyObject(tensor, false);
}

// Clears this thread's `inference_error`. Returns (is a TypeError, message), or None.
PyObject* take_inference_error(PyObject*) {
  const std::optional<ArgumentError> error = std::exchange(inference_error, std::nullopt);
  if (!error) Py_RETURN_NONE;
  return Py_BuildValue("Ns", PyBool_FromLong(error->error == Error::kType), error->message.c_str());
}

std::vector<paddle::Tensor> forward_result(const paddle::Tensor&, const paddle::Tensor& result,
                                           const std::string&) {
  return {paddle::Tensor(result.impl())};
}

// Declares the one op that eager autograd needs: it links a result to its source, and its backward
// raises. Python loads it through Paddle's usual path, when a call first tracks gradients.
PyObject* declare_gradient_guard(PyObject*) {
  paddle::OpMetaInfoBuilder("serveops_reject_backward", 0)
      .Inputs({"source", "result"})
      .Attrs({"op: std::string"})
      .Outputs({"out"})
      .SetKernelFn(PD_KERNEL(forward_result));
  paddle::OpMetaInfoBuilder("serveops_reject_backward", 1)
      .Inputs({paddle::Grad("out")})
      .Attrs({"op: std::string"})
      .Outputs({paddle::Grad("source")})
      .SetKernelFn([](paddle::CustomOpKernelContext* context) {
        throw_gradient_error(context->AttrAt<std::string>(0));
      });
  Py_RETURN_NONE;
}

// Takes a tensor and a list of tensors. Returns the index of the first list element that overlaps
// the tensor, or None.
PyObject* find_overlap(PyObject* arguments) {
  PyObject *tensor, *candidates;
  if (!PyArg_ParseTuple(arguments, "OO!", &tensor, &PyList_Type, &candidates)) return nullptr;
  for (Py_ssize_t index = 0; index < PyList_Size(candidates); ++index) {
    const paddle::Tensor& candidate = CastPyArg2Tensor(PyList_GetItem(candidates, index), 1);
    if (has_overlap(CastPyArg2Tensor(tensor, 0), candidate)) return PyLong_FromSsize_t(index);
  }
  Py_RETURN_NONE;
}

PyObject* wrap_count_memory_owners(PyObject* tensor) {
  return PyLong_FromLongLong(count_memory_owners(CastPyArg2Tensor(tensor, 0)));
}

PyObject* wrap_get_allocation_address(PyObject* tensor) {
  return PyLong_FromVoidPtr(get_allocation_address(CastPyArg2Tensor(tensor, 0)));
}

template <PyObject* (*kFunction)(PyObject*)>
PyObject* translate_exceptions(PyObject*, PyObject* arguments) {
  try {
    return kFunction(arguments);
  } catch (...) {
    ThrowExceptionToPython(std::current_exception());
    return nullptr;
  }
}

PyMethodDef methods[] = {
    {"register_ops", translate_exceptions<register_ops>, METH_NOARGS},
    {"create_op_functions", translate_exceptions<create_op_functions>, METH_VARARGS},
    {"convert_array", translate_exceptions<convert_array>, METH_O},
    {"take_inference_error", translate_exceptions<take_inference_error>, METH_NOARGS},
    {"declare_gradient_guard", translate_exceptions<declare_gradient_guard>, METH_NOARGS},
    {"find_overlap", translate_exceptions<find_overlap>, METH_VARARGS},
    {"count_memory_owners", translate_exceptions<wrap_count_memory_owners>, METH_O},
    {"get_allocation_address", translate_exceptions<wrap_get_allocation_address>, METH_O},
#ifdef SERVEOPS_WITH_GPU
    cuda::kGetUsedDevicesMethod,
    cuda::kTakeFaultMessageMethod,
#endif
    {},
};

}  // namespace
}  // namespace serveops::paddle_binding

PyMODINIT_FUNC PyInit_serveops_paddle() {
  return serveops::define_module("serveops_paddle", serveops::paddle_binding::methods);
}
