// Registers the Ascend kernels of torch.ops.serveops, under torch-npu's dispatch key.
#include <c10/core/DeviceGuard.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>
#include <torch_npu/csrc/core/npu/NPUGraphsUtils.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include <atomic>
#include <mutex>

#include "csrc_ascendc/runtime/launch_context.h"
#include "csrc_ascendc/runtime/records.h"
#include "csrc_common/core/fault_text.h"
#include "csrc_common/core/strict_mode.h"
#include "csrc_torch/python_callbacks.h"
#include "csrc_torch/register_ops.h"

namespace serveops::torch_binding {
namespace {

struct Npu {
  std::once_flag init_flag;
  int64_t core_count = 0;
  ascend::KernelBinary kernels;
  // Strict calls have separate records, so that they never raise for an earlier graph replay.
  ascend::Records deferred, strict;
  std::mutex strict_mutex;
};

Npu npus[64];
std::atomic<uint64_t> used_device_mask{0};

void expect_success(int acl_error, const char* action) {
  TORCH_CHECK(acl_error == ACL_SUCCESS, "serveops: ACL error ", acl_error, " while ", action);
}

bool is_capturing() {
  return c10_npu::currentStreamCaptureStatusMayInitCtx() != c10_npu::CaptureStatus::None;
}

// During a graph capture, only a thread in the relaxed mode may make blocking copies.
class RelaxedCapture {
 public:
  RelaxedCapture() { aclmdlRICaptureThreadExchangeMode(&mode_); }
  ~RelaxedCapture() { aclmdlRICaptureThreadExchangeMode(&mode_); }

 private:
  aclmdlRICaptureMode mode_ = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
};

// `device_index` must be the current device.
Npu& initialize_npu(c10::DeviceIndex device_index) {
  Npu& npu = npus[device_index];
  std::call_once(npu.init_flag, [&] {
    const RelaxedCapture relaxed_capture;
    expect_success(npu.kernels.load_kernels(), "loading the kernels");
    expect_success(
        aclGetDeviceCapability(device_index, ACL_DEVICE_INFO_VECTOR_CORE_NUM, &npu.core_count),
        "counting the vector cores");
    for (ascend::Records* records : {&npu.deferred, &npu.strict}) {
      expect_success(records->allocate_records(npu.core_count), "allocating the fault records");
    }
    used_device_mask |= uint64_t{1} << device_index;
  });
  return npu;
}

class NpuHost : public DeviceHost {
 public:
  NpuHost(Op op, const Tensor& like) : DeviceHost(op, like), guard_(like.device()) {}

  // In a private format such as FRACTAL_NZ, the strides do not describe the memory layout.
  Argument view_tensor(const char* name, const Tensor& tensor) const {
    const Argument argument = DeviceHost::view_tensor(name, tensor);
    if (tensor.is_cpu()) return argument;
    const int64_t format = at_npu::native::get_npu_format(tensor);
    if (format != ACL_FORMAT_ND && format != ACL_FORMAT_NCHW && format != ACL_FORMAT_NHWC &&
        format != ACL_FORMAT_NCDHW) {
      reject_argument(Error::kValue, op_, name, " must be in the plain ND format, got ACL format ",
                      format, "; convert it once with torch_npu.npu_format_cast(", name, ", 2)");
    }
    return argument;
  }

  static bool is_capturing_scalars() { return is_capturing() && !is_compiler_capturing(); }

  template <class Params>
  void launch_op(const Params& params) {
    Npu& npu = initialize_npu(device_.index());
    if (!is_strict_mode() || is_capturing()) return enqueue_launch(params, npu, npu.deferred);
    const std::lock_guard lock(npu.strict_mutex);
    enqueue_launch(params, npu, npu.strict);
    c10_npu::getCurrentNPUStream().synchronize();
    Fault fault;
    expect_success(npu.strict.take_first_fault(fault), "reading the fault records");
    if (fault) throw_error(Error::kValue, format_fault(fault));
  }

 private:
  // The launch runs later, on the task queue's thread, so its lambda captures by value.
  template <class Params>
  void enqueue_launch(const Params& params, const Npu& npu, const ascend::Records& records) {
    char* workspace = nullptr;
    if (const int64_t workspace_bytes = ascend::get_workspace_bytes(params)) {
      workspace =
          get_data(temporaries_.emplace_back(allocate_tensor({workspace_bytes}, DType::kUInt8)));
    }
    void* stream = c10_npu::getCurrentNPUStream().stream(/*need_empty=*/false);
    const ascend::LaunchContext context{&npu.kernels, stream, records.get_address(), npu.core_count,
                                        workspace};
    at_npu::native::OpCommand::RunOpApi(
        get_name(op_), [params, context] { return ascend::launch_op(params, context); });
  }

  c10::DeviceGuard guard_;
};

// Loads the kernels onto the current device, whose index is `device`.
PyObject* load_kernels(PyObject*, PyObject* device) {
  const long device_index = PyLong_AsLong(device);
  if (PyErr_Occurred()) return nullptr;
  try {
    run_without_gil([&] { initialize_npu(device_index); });
  } catch (const c10::Error& error) {
    return PyErr_Format(PyExc_RuntimeError, "%s", error.msg().c_str());
  }
  Py_RETURN_NONE;
}

// Returns a mask with one bit for each device that has loaded the kernels.
PyObject* get_used_devices(PyObject*, PyObject*) {
  return PyLong_FromUnsignedLongLong(used_device_mask);
}

// Clears the records of the current device, whose index is `device`, and returns the message of
// their first fault or an empty string. Does not synchronise the stream.
PyObject* take_fault_message(PyObject*, PyObject* device) {
  const long device_index = PyLong_AsLong(device);
  if (PyErr_Occurred()) return nullptr;
  Fault fault;
  if (const int error =
          run_without_gil([&] { return npus[device_index].deferred.take_first_fault(fault); })) {
    return PyErr_Format(PyExc_RuntimeError,
                        "serveops: ACL error %d while reading the fault records", error);
  }
  return wrap_string(fault ? format_fault(fault) : "");
}

}  // namespace

TORCH_LIBRARY_IMPL(serveops, PrivateUse1, library) { register_ops<NpuHost, NPU>(library); }

PyMODINIT_FUNC PyInit_serveops_torch_npu() {
  static PyMethodDef methods[] = {
      {"set_capture_predicate", set_capture_predicate, METH_O},
      {"load_kernels", load_kernels, METH_O},
      {"get_used_devices", get_used_devices, METH_NOARGS},
      {"take_fault_message", take_fault_message, METH_O},
      {},
  };
  return define_module("serveops_torch_npu", methods);
}

}  // namespace serveops::torch_binding
