// The state of a simulated Atlas A2 vector core, and the rules on its memory and pipes. Cores run
// sequentially and every instruction takes effect at once. Data races are detected from the
// kernel's synchronisation, with vector clocks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

#include "cycles.h"

#pragma GCC visibility push(default)
namespace model {

constexpr uint32_t kBlockBytes = 32;
constexpr uint32_t kRepeatBytes = 256;
constexpr uint32_t kCacheLineBytes = 64;
constexpr uint32_t kUnifiedBufferBytes = 188160;
constexpr uint32_t kMaxBlocks = 65535;

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Each `{}` in `format` is replaced by the next of `values`.
template <class... Values>
[[noreturn, gnu::cold, gnu::noinline]] void throw_violation(const char* format, Values... values) {
  std::string message = format;
  (message.replace(message.find("{}"), 2, std::to_string(values)), ...);
  throw Violation(message);
}

template <class... Values>
void require_rule(bool condition, const char* format, Values... values) {
  if (!condition) throw_violation(format, values...);
}

// Whether SIMULATED_FAILURE equals `function_name`.
bool is_failure_simulated(const char* function_name);

// A range of a buffer. `lease` becomes stale when the tensor is returned to its queue.
struct Span {
  int buffer = -1;
  uint32_t lease = 0;
  uint32_t offset = 0;
  uint32_t bytes = 0;
};

void open_pipe();
void close_pipe();
int add_buffer(uint32_t byte_count);
void reserve_queue_buffers(int position, int buffer_count);
Span lease_buffer(int buffer);
uint32_t get_address(const Span& span);
void end_lease(const Span& span);
void mark_span_uninitialised(const Span& span);

// The memory accesses after a start_ call belong to the instruction that the call starts.
void start_scalar_instruction(uint64_t cycles);
void start_vector_instruction(int64_t element_count, uint64_t item_bytes, const Cycles& rate);
void start_transfer(Pipe pipe, uint64_t byte_count);
// The scalar unit stalls for a count that a vector instruction returns. The stall is not a barrier.
void stall_for_vector_result();
const uint8_t* read_local_memory(const Span& span, uint64_t offset, uint64_t byte_count);
uint8_t* write_local_memory(const Span& span, uint64_t offset, uint64_t byte_count);
void read_global_memory(const void* address, uint64_t byte_count);
void write_global_memory(void* address, uint64_t byte_count);

int find_free_event(Pipe source_pipe, Pipe target_pipe);
void reserve_event(Pipe source_pipe, Pipe target_pipe, int event_id, bool is_reserved);
void set_flag(Pipe source_pipe, Pipe target_pipe, int event_id);
void wait_flag(Pipe source_pipe, Pipe target_pipe, int event_id);
void apply_barrier(Pipe pipe);

uint32_t get_block_index();
uint32_t get_block_count();

// Global memory. A kernel may access only allocations of the device that its stream belongs to.
struct Stream {
  int device;
};
void* allocate_memory(size_t byte_count, int device);
void free_memory(void* address);
extern thread_local int current_device;

// A kernel of a device binary.
struct Entry {
  const char* name;
  size_t argument_bytes;
  void (*run_kernel)(const void* arguments);
};

// Runs `kernel` once per block. Returns 0, or 1 with the violation in `model_get_last_error()`.
uint32_t launch_kernel(const char* kernel_name, uint32_t block_count, void* stream,
                       const std::function<void()>& kernel);

}  // namespace model

extern "C" {
// Totals since the last `model_take_counters`. The last three members describe the last launch.
struct ModelCounters {
  uint64_t launch_count;
  uint64_t max_core_scalar_accesses;
  uint64_t scalar_accesses;
  uint64_t vector_instructions;
  uint64_t vector_repeats;
  uint64_t documented_cycles;  // See cycles.h. Each launch counts its slowest core.
  uint64_t profiled_cycles;
  uint64_t copy_count;
  uint64_t bytes_copied_in;
  uint64_t bytes_written;
  uint64_t max_block_count;
  uint64_t block_count;
  uint64_t writing_core_count;
  void* stream;
};
void model_take_counters(ModelCounters* counters);
const char* model_get_last_error();
}
#pragma GCC visibility pop
