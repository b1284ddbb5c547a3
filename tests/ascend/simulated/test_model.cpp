// Kernels with injected faults, for test_model.py.
#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "csrc_ascendc/device/memory/queues.h"
#include "csrc_ascendc/device/vector/compare_mask.h"

using namespace serveops;
using namespace serveops::ascend;
using namespace AscendC;

namespace {

constexpr int64_t kTileSize = 256;

// Sets in_range_flags[i] to whether start <= ids[i] < end, for int64 ids from 0 to below 2^31.
void find_ids(const std::string& fault, GmArray ids, GmArray in_range_flags, int32_t start,
              int32_t end) {
  TPipe pipe;
  Range core_range = compute_part_range(ids.element_count, GetBlockNum(), GetBlockIdx());
  if (fault == "partition omits the remainder")
    core_range.end = core_range.begin + ids.element_count / GetBlockNum();
  const int64_t tile_size =
      fault == "tile size equals partition size" ? core_range.get_size() : kTileSize;
  InputQueue input_queue(8 * tile_size);
  OutputQueue output_queue(4 * tile_size);
  Int32Tensor low_words = allocate_tensor(tile_size),
              scratch_buffer =
                  fault == "tensor has no storage" ? Int32Tensor() : allocate_tensor(tile_size);
  for (int64_t first_index = core_range.begin; first_index < core_range.end;
       first_index += tile_size) {
    if (fault == "buffers are allocated in each iteration")
      scratch_buffer = allocate_tensor(tile_size);
    const int64_t id_count = min_int64(tile_size, core_range.end - first_index);
    const VectorOps ops(id_count);
    const ByteTensor loaded_ids =
        input_queue.load_tile(slice_global_array(ids, first_index), 8 * id_count);
    ops.split_words(low_words, scratch_buffer, view_tensor_as<int32_t>(loaded_ids));
    if (fault == "int64 is read as int32")
      ops.copy_lanes(low_words, view_tensor_as<int32_t>(loaded_ids));
    if (fault == "ids are cast to float32")
      ops.cast_lanes(view_tensor_as<float>(scratch_buffer), low_words);
    input_queue.free_tile(loaded_ids);
    const Int32Tensor out = output_queue.allocate_tile();
    ops.clamp_lanes(scratch_buffer, low_words, start, fault == "end is inclusive" ? end : end - 1);
    ops.subtract_lanes(scratch_buffer, scratch_buffer, low_words);
    ops.flag_zero_lanes(out, scratch_buffer);
    output_queue.store_tile(
        out, slice_global_array(in_range_flags, first_index),
        {4 *
         (fault == "copy length is rounded up" ? round_up_to_multiple(id_count, 32) : id_count)});
  }
}

Int32Tensor make_ones(int64_t element_count) {
  const Int32Tensor tensor = allocate_tensor(element_count);
  VectorOps(element_count).fill_lanes(tensor, 1);
  return tensor;
}

Int32Tensor make_ones_for_copy(int64_t element_count) {
  const Int32Tensor tensor = make_ones(element_count);
  sync_pipes<HardEvent::V_MTE3>();
  return tensor;
}

FloatTensor make_floats(int64_t element_count, float value = 1) {
  const FloatTensor values = allocate_tensor<float>(element_count);
  VectorOps(element_count).fill_lanes(values, value);
  return values;
}

CompareMask make_full_mask() {
  const CompareMask compare_mask(64);
  compare_mask.compare_lanes(make_floats(64), CMPMODE::GE, 0.0f, 64);
  return compare_mask;
}

void merge_four_lists(const FloatTensor& pairs, uint32_t list_stride) {
  const uint16_t lengths[] = {4, 4, 4, 4};
  MrgSort(allocate_tensor<float>(32),
          {pairs, pairs[list_stride], pairs[2 * list_stride], pairs[3 * list_stride]},
          {lengths, false, 15, 1});
}

// Each snippet runs on two cores, with 64 int32 of global memory.
using Snippet = void (*)(GmArray device_address);
const std::map<std::string, Snippet> kSnippets = {
    {"no fault",
     [](GmArray global_memory) {
       copy_to_global(slice_global_array(global_memory, GetBlockIdx()), make_ones_for_copy(8), {4});
     }},
    {"unaligned operand", [](GmArray) { VectorOps(8).fill_lanes(allocate_tensor(16)[1], 0); }},
    {"local write out of bounds", [](GmArray) { VectorOps(9).fill_lanes(allocate_tensor(8), 0); }},
    {"uninitialised read",
     [](GmArray) { VectorOps(8).copy_lanes(allocate_tensor(8), allocate_tensor(8)); }},
    {"partial overlap",
     [](GmArray) {
       const Int32Tensor tensor = make_ones(24);
       VectorOps(16).copy_lanes(tensor[8], tensor);
     }},
    {"integer overflow",
     [](GmArray) {
       const Int32Tensor tensor = make_ones(8);
       VectorOps(8).add_lanes(tensor, tensor, INT32_MAX);
     }},
    {"ordered int32 comparison",
     [](GmArray) {
       CompareScalar(allocate_tensor<uint8_t>(8), make_ones(64), 0, CMPMODE::LT, 64);
     }},
    {"int32 comparison of 32 bytes",
     [](GmArray) { CompareScalar(allocate_tensor<uint8_t>(8), make_ones(64), 0, CMPMODE::EQ, 8); }},
    {"unaligned gather offset",
     [](GmArray) { VectorOps(8).gather_lanes(allocate_tensor(8), make_ones(8), make_ones(8)); }},
    {"gather of 256 repeats",
     [](GmArray) {
       VectorOps(16384).gather_lanes(allocate_tensor(8), make_ones(8), make_ones(8));
     }},
    {"copy of 4096 blocks",
     [](GmArray global_memory) {
       copy_to_local(allocate_tensor(8), slice_global_array(global_memory, 0), {4, 4096});
     }},
    {"no vector barrier",
     [](GmArray) {
       const Int32Tensor tensor = allocate_tensor(8);
       Duplicate(tensor, 0, 8);
       Adds(tensor, tensor, 1, 8);
     }},
    {"scalar read before synchronization", [](GmArray) { make_ones(8).GetValue(0); }},
    {"vector read before synchronization",
     [](GmArray global_memory) {
       const Int32Tensor tensor = allocate_tensor(8);
       copy_to_local(tensor, slice_global_array(global_memory, 0), {32});
       VectorOps(8).copy_lanes(tensor, tensor);
     }},
    {"copy before synchronization",
     [](GmArray global_memory) {
       copy_to_global(slice_global_array(global_memory, 0), make_ones(8), {4});
     }},
    {"source overwritten during a copy",
     [](GmArray global_memory) {
       const Int32Tensor tensor = make_ones_for_copy(8);
       copy_to_global(slice_global_array(global_memory, 0), tensor, {4});
       VectorOps(8).fill_lanes(tensor, 0);
     }},
    {"input queue for a copy out",
     [](GmArray global_memory) {
       copy_to_global(slice_global_array(global_memory, 8),
                      InputQueue(32).load_tile(slice_global_array(global_memory, 0), 4), {4});
     }},
    {"use after free",
     [](GmArray global_memory) {
       InputQueue queue(32);
       const ByteTensor tensor = queue.load_tile(slice_global_array(global_memory, 0), 32);
       queue.free_tile(tensor);
       VectorOps(8).fill_lanes(view_tensor_as<int32_t>(tensor), 0);
     }},
    {"allocation from an exhausted queue",
     [](GmArray) {
       OutputQueue queue(32);
       queue.allocate_tile(), queue.allocate_tile(), queue.allocate_tile();
     }},
    {"five double-buffered queues", [](GmArray) { InputQueue a(32), b(32), c(32), d(32), e(32); }},
    {"second pipe", [](GmArray) { TPipe second_pipe; }},
    {"WaitFlag without SetFlag", [](GmArray) { WaitFlag<HardEvent::V_S>(0); }},
    {"SetFlag without WaitFlag", [](GmArray) { SetFlag<HardEvent::V_S>(0); }},
    {"shared cache line",
     [](GmArray global_memory) {
       view_global_tensor<int32_t>(global_memory).SetValue(GetBlockIdx(), 1);
     }},
    {"two cores write one address",
     [](GmArray global_memory) {
       copy_to_global(slice_global_array(global_memory, 0), make_ones_for_copy(8), {4});
     }},
    {"global address written twice",
     [](GmArray global_memory) {
       for (int i : {0, 0})
         copy_to_global(slice_global_array(global_memory, i), make_ones_for_copy(8), {4});
     }},
    {"global read after write",
     [](GmArray global_memory) {
       copy_to_global(slice_global_array(global_memory, GetBlockIdx()), make_ones_for_copy(8), {4});
       read_int(global_memory, 0);
     }},
    {"writes another core's input",
     [](GmArray global_memory) {
       if (GetBlockIdx() == 0) read_int(global_memory, 0);
       if (GetBlockIdx() == 1)
         copy_to_global(slice_global_array(global_memory, 0), make_ones_for_copy(8), {4});
     }},
    {"writes an input during its copy",
     [](GmArray global_memory) {
       copy_to_local(allocate_tensor(8), slice_global_array(global_memory, GetBlockIdx()), {4});
       copy_to_global(slice_global_array(global_memory, GetBlockIdx()), make_ones_for_copy(8), {4});
     }},
    {"float comparison of 32 bytes",
     [](GmArray) {
       CompareScalar(allocate_tensor<uint8_t>(8), make_floats(64), 0.0f, CMPMODE::GE, 8);
     }},
    {"selection with an uninitialised mask",
     [](GmArray) { CompareMask(64).select_lanes(make_floats(8), make_floats(8), 0.0f, 8); }},
    {"selection in the wrong mode",
     [](GmArray) {
       Select(make_floats(8), make_full_mask().bits, make_floats(8), 0.0f,
              SELMODE::VSEL_TENSOR_TENSOR_MODE, 8);
     }},
    {"compaction of 0 elements",
     [](GmArray) {
       uint64_t selected_count;
       GatherMask(make_floats(8), make_floats(8), make_full_mask().bits, true, 0, {1, 1, 8, 8},
                  selected_count);
     }},
    {"compaction in place",
     [](GmArray) {
       const FloatTensor tensor = make_floats(64);
       make_full_mask().compact_lanes(tensor, tensor, 64);
     }},
    {"compaction into an undersized buffer",
     [](GmArray) { make_full_mask().compact_lanes(make_floats(8), make_floats(64), 64); }},
    {"widening cast with rounding",
     [](GmArray) {
       VectorOps(8).cast_lanes(make_floats(8), view_tensor_as<bfloat16_t>(make_floats(8)),
                               RoundMode::CAST_RINT);
     }},
    {"Exp with partial overlap",
     [](GmArray) {
       const FloatTensor tensor = make_floats(24);
       VectorOps(16).compute_exp(tensor[8], tensor);
     }},
    {"Ln with no barrier",
     [](GmArray) {
       const FloatTensor tensor = make_floats(8);
       Ln(tensor, tensor, 8);
       Ln(tensor, tensor, 8);
     }},
    {"maximum of a NaN",
     [](GmArray) { ReduceMax(make_floats(8), make_floats(8, NAN), make_floats(8), 8, true); }},
    {"maximum with undersized scratch",
     [](GmArray) { ReduceMax(make_floats(8), make_floats(256), make_floats(8), 256, true); }},
    {"sum of 0 elements",
     [](GmArray) { ReduceSum(make_floats(8), make_floats(8), make_floats(8), 0); }},
    {"unaligned sort",
     [](GmArray) {
       Sort32(make_floats(128)[32], make_floats(64), view_tensor_as<uint32_t>(make_ones(64)), 1);
     }},
    {"sort of 256 repeats",
     [](GmArray) {
       Sort32(make_floats(64), make_floats(64), view_tensor_as<uint32_t>(make_ones(64)), 256);
     }},
    {"merge of unsorted lists",
     [](GmArray) {
       const FloatTensor pairs = make_floats(32);
       VectorOps(1).fill_lanes(pairs, 0.0f);
       merge_four_lists(pairs, 8);
     }},
    {"merge of non-contiguous lists", [](GmArray) { merge_four_lists(make_floats(64), 16); }},
    {"count exceeds the allocation",
     [](GmArray global_memory) { read_int(GmArray{global_memory.address, 100, 4}, 64); }},
};

// Runs `kernel` on a device copy of `data`, and returns the violation, if any.
template <class Kernel>
const char* run_kernel(void* data, int64_t byte_count, uint32_t block_count, Kernel kernel) {
  model::Stream stream{0};
  const int previous_device = std::exchange(model::current_device, 0);
  void* device_address = std::memcpy(model::allocate_memory(byte_count, 0), data, byte_count);
  const bool has_failed = model::launch_kernel("test_kernel", block_count, &stream, [&] {
    kernel(reinterpret_cast<uint64_t>(device_address));
  });
  std::memcpy(data, device_address, byte_count);
  model::free_memory(device_address);
  model::current_device = previous_device;
  return has_failed ? model_get_last_error() : "";
}

}  // namespace

// `data` holds `id_count` int64 ids, followed by `id_count` int32 results.
extern "C" const char* run_find_ids(const char* fault, void* data, int id_count, int start, int end,
                                    int block_count) {
  return run_kernel(data, 12 * id_count, block_count, [&](uint64_t device_address) {
    find_ids(fault, {device_address, id_count, 8}, {device_address + 8 * id_count, id_count, 4},
             start, end);
  });
}

extern "C" const char* run_snippet(const char* name) {
  int32_t data[64] = {};
  return run_kernel(data, sizeof data, 2, [&](uint64_t device_address) {
    TPipe pipe;
    kSnippets.at(name)({device_address, 64, 4});
  });
}
