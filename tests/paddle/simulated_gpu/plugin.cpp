// A CustomDevice whose two devices are host memory. It counts synchronisations and host copies.
#include <atomic>
#include <cstdlib>

#include "paddle/phi/backends/device_ext.h"

namespace {

std::atomic<int> wait_count{0}, host_copy_count{0};
thread_local int current_device = 0;

C_Status copy_bytes(C_Device, void* to, const void* from, size_t bytes) {
  return memcpy(to, from, bytes), C_SUCCESS;
}

C_Status copy_to_host(C_Device device, void* to, const void* from, size_t bytes) {
  return ++host_copy_count, copy_bytes(device, to, from, bytes);
}

template <auto kCopy>
C_Status copy_on_stream(C_Device device, C_Stream, void* to, const void* from, size_t bytes) {
  return kCopy(device, to, from, bytes);
}

template <class Handle>
C_Status create_handle(C_Device, Handle* handle) {
  static std::atomic<uintptr_t> last{0};
  return *handle = reinterpret_cast<Handle>(last += 16), C_SUCCESS;
}

C_Status allocate_memory(C_Device, void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) ? C_FAILED : C_SUCCESS;
}

C_Status free_memory(C_Device, void* memory, size_t) { return free(memory), C_SUCCESS; }

}  // namespace

extern "C" int get_wait_count() { return wait_count; }
extern "C" int get_host_copy_count() { return host_copy_count; }

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("npu");
  params->sub_device_type = const_cast<char*>("host");
  C_DeviceInterface& device = *params->interface = {};
  device.size = sizeof device;
  device.get_device_count = [](size_t* count) { return *count = 2, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) { return ids[0] = 0, ids[1] = 1, C_SUCCESS; };
  device.set_device = [](C_Device selected) { return current_device = selected->id, C_SUCCESS; };
  device.get_device = [](C_Device result) { return result->id = current_device, C_SUCCESS; };
  device.create_stream = create_handle;
  device.create_event = create_handle;
  device.destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  device.destroy_event = device.query_event = [](C_Device, C_Event) { return C_SUCCESS; };
  device.record_event =
      device.stream_wait_event = [](C_Device, C_Stream, C_Event) { return C_SUCCESS; };
  device.synchronize_device = [](C_Device) { return ++wait_count, C_SUCCESS; };
  device.synchronize_stream = [](C_Device, C_Stream) { return ++wait_count, C_SUCCESS; };
  device.synchronize_event = [](C_Device, C_Event) { return ++wait_count, C_SUCCESS; };
  device.device_memory_allocate = device.host_memory_allocate = allocate_memory;
  device.device_memory_deallocate = device.host_memory_deallocate = free_memory;
  device.memory_copy_h2d = device.memory_copy_d2d = copy_bytes;
  device.memory_copy_d2h = copy_to_host;
  device.async_memory_copy_h2d = device.async_memory_copy_d2d = copy_on_stream<copy_bytes>;
  device.async_memory_copy_d2h = copy_on_stream<copy_to_host>;
  device.device_min_chunk_size = [](C_Device, size_t* bytes) { return *bytes = 256, C_SUCCESS; };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    return *total = *unused = size_t{1} << 32, C_SUCCESS;
  };
}
