// The part of CANN's runtime that torch-npu needs, over host memory. Kernels run synchronously, so
// every stream is always idle.
#include <acl/acl.h>
#include <acl/acl_op_compiler.h>

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "model/machine.h"

namespace {

constexpr int kDeviceCount = 3;
constexpr int kVectorCores[kDeviceCount] = {48, 40, 1};
constexpr size_t kDeviceBytes = size_t{16} << 30;
int contexts[kDeviceCount];
bool is_capturing = false;
thread_local aclmdlRICaptureMode capture_mode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;

bool is_forbidden_by_capture() {
  return is_capturing && capture_mode != ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
}

std::atomic<uint64_t> allocation_count{0};

// A binary belongs to the device that was current when it was loaded.
struct Binary {
  void* library;
  int device;
  bool is_copied_to_device = false;
};

struct Function {
  const model::Entry* entry;
  int device;
};

using model::is_failure_simulated;

}  // namespace

extern "C" {

// A simulated capture fails the runtime calls that a real capture forbids. Kernels still run.
void simulator_set_capturing(bool is_active) { is_capturing = is_active; }

uint64_t simulator_get_allocation_count() { return allocation_count; }

aclError aclrtBinaryLoadFromData(const void* data, size_t byte_count,
                                 const aclrtBinaryLoadOptions* options, aclrtBinHandle* handle) {
  if (is_failure_simulated(__func__)) return ACL_ERROR_RT_PARAM_INVALID;
  if (!options || options->options[0].value.magic != ACL_RT_BINARY_MAGIC_ELF_VECTOR_CORE) {
    return ACL_ERROR_INVALID_PARAM;
  }
  const int file_descriptor = memfd_create("device binary", MFD_CLOEXEC);
  if (write(file_descriptor, data, byte_count) != static_cast<ssize_t>(byte_count))
    return ACL_ERROR_RT_INTERNAL_ERROR;
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file_descriptor)).c_str(), RTLD_NOW);
  *handle = new Binary{library, model::current_device};
  return library ? ACL_SUCCESS : ACL_ERROR_RT_PARAM_INVALID;
}

aclError aclrtBinaryGetFunction(const aclrtBinHandle handle, const char* name,
                                aclrtFuncHandle* function) {
  Binary& binary = *static_cast<Binary*>(handle);
  if (is_failure_simulated(__func__)) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  // The first lookup makes a blocking copy of the code to the device.
  if (!binary.is_copied_to_device && is_forbidden_by_capture()) return ACL_ERROR_RT_STREAM_CAPTURED;
  allocation_count += !std::exchange(binary.is_copied_to_device, true);
  const void* entry = dlsym(binary.library, (std::string("entry_") + name).c_str());
  *function = new Function{static_cast<const model::Entry*>(entry), binary.device};
  return entry ? ACL_SUCCESS : ACL_ERROR_RT_PARAM_INVALID;
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle handle, uint32_t block_count,
                                       aclrtStream stream, aclrtLaunchKernelCfg*, void* arguments,
                                       size_t byte_count, aclrtPlaceHolderInfo*, size_t) {
  if (is_failure_simulated(__func__)) return ACL_ERROR_RT_INTERNAL_ERROR;
  const Function& function = *static_cast<Function*>(handle);
  return model::launch_kernel(function.entry->name, block_count, stream, [&] {
    model::require_rule(function.device == model::current_device,
                        "aclrtLaunchKernelWithHostArgs: handle must be a function of the current "
                        "device {}, got a function of device {}",
                        model::current_device, function.device);
    model::require_rule(byte_count == function.entry->argument_bytes,
                        "aclrtLaunchKernelWithHostArgs: byte_count must be {}, got {}",
                        function.entry->argument_bytes, byte_count);
    function.entry->run_kernel(arguments);
  });
}

aclError aclmdlRICaptureGetInfo(aclrtStream, aclmdlRICaptureStatus* status, aclmdlRI*) {
  *status = is_capturing ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return ACL_SUCCESS;
}

aclError aclrtSynchronizeStream(aclrtStream) {
  return is_capturing ? ACL_ERROR_RT_STREAM_CAPTURED : ACL_SUCCESS;
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) {
  return aclrtSynchronizeStream(stream);
}

aclError aclGetDeviceCapability(uint32_t device, aclDeviceInfo info, int64_t* value) {
  *value = kVectorCores[device] / (info == ACL_DEVICE_INFO_VECTOR_CORE_NUM ? 1 : 2);
  return ACL_SUCCESS;
}

const char* aclrtGetSocName() {
  const char* soc_name = std::getenv("SIMULATED_SOC");
  return soc_name ? soc_name : "Ascend910B1";
}

const char* aclGetRecentErrMsg() { return model_get_last_error(); }

aclError aclrtGetDeviceCount(uint32_t* device_count) {
  *device_count = kDeviceCount;
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) {
  if (device < 0 || device >= kDeviceCount) return ACL_ERROR_RT_INVALID_DEVICEID;
  model::current_device = device;
  return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* device) {
  if (model::current_device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *device = model::current_device;
  return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  if (model::current_device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *context = &contexts[model::current_device];
  return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return aclrtSetDevice(static_cast<int*>(context) - contexts);
}

aclError aclrtCreateStream(aclrtStream* stream) {
  *stream = new model::Stream{model::current_device};
  return ACL_SUCCESS;
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}

aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) {
  *event = new char;
  return ACL_SUCCESS;
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) {
  return aclrtCreateEventWithFlag(event, flag);
}

aclError aclrtQueryEventStatus(aclrtEvent, aclrtEventRecordedStatus* status) {
  *status = ACL_EVENT_RECORDED_STATUS_COMPLETE;
  return ACL_SUCCESS;
}

aclError aclrtMalloc(void** address, size_t byte_count, aclrtMemMallocPolicy) {
  ++allocation_count;
  *address = model::allocate_memory(byte_count, model::current_device);
  return *address ? ACL_SUCCESS : ACL_ERROR_RT_MEMORY_ALLOCATION;
}

aclError aclrtMallocAlign32(void** address, size_t byte_count, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(address, byte_count, policy);
}

aclError aclrtFree(void* address) {
  model::free_memory(address);
  return ACL_SUCCESS;
}

aclError aclrtMallocHost(void** address, size_t byte_count) {
  *address = std::malloc(byte_count);
  return ACL_SUCCESS;
}

aclError aclrtFreeHost(void* address) {
  std::free(address);
  return ACL_SUCCESS;
}

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* free_bytes, size_t* total_bytes) {
  *free_bytes = *total_bytes = kDeviceBytes;
  return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* dst, size_t capacity, const void* src, size_t byte_count,
                     aclrtMemcpyKind kind) {
  if (is_forbidden_by_capture()) return ACL_ERROR_RT_STREAM_CAPTURED;
  return aclrtMemcpyAsync(dst, capacity, src, byte_count, kind, nullptr);
}

aclError aclrtMemcpyAsync(void* dst, size_t capacity, const void* src, size_t byte_count,
                          aclrtMemcpyKind, aclrtStream) {
  if (byte_count > capacity) return ACL_ERROR_INVALID_PARAM;
  std::memcpy(dst, src, byte_count);
  return ACL_SUCCESS;
}

aclError aclrtMemset(void* dst, size_t capacity, int32_t value, size_t byte_count) {
  if (is_forbidden_by_capture()) return ACL_ERROR_RT_STREAM_CAPTURED;
  if (byte_count > capacity) return ACL_ERROR_INVALID_PARAM;
  std::memset(dst, value, byte_count);
  return ACL_SUCCESS;
}

aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) {
  *value = 0;
  return ACL_SUCCESS;
}

}  // extern "C"
