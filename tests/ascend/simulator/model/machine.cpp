// Runs a kernel on each core in turn, and reports its counters and violations.
#include "machine.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "state.h"

namespace model {
namespace {

std::string last_error;

void finish_core() {
  for (auto& source_events : core.events)
    for (auto& pair_events : source_events)
      for (int event_id = 0; event_id < kEventIdCount; ++event_id)
        require_rule(!pair_events[event_id].is_set || pair_events[event_id].is_reserved,
                     "SetFlag: id must have a matching WaitFlag before the kernel returns, got {}",
                     event_id);
  counters.max_core_scalar_accesses =
      std::max(counters.max_core_scalar_accesses, core.scalar_accesses);
  counters.writing_core_count += core.has_written;
  counters.scalar_accesses += core.scalar_accesses;
  for (const Pipe pipe : {kVector, kCopyIn, kCopyOut}) {
    current_launch.cycles =
        get_max_cycles(current_launch.cycles, core.timeline.get_completion_time(pipe));
  }
}

}  // namespace

thread_local int current_device = -1;

bool is_failure_simulated(const char* function_name) {
  const char* simulated_failure = std::getenv("SIMULATED_FAILURE");
  return simulated_failure && std::strcmp(simulated_failure, function_name) == 0;
}

uint32_t get_block_index() { return current_launch.block_index; }

uint32_t get_block_count() { return current_launch.block_count; }

uint32_t launch_kernel(const char* kernel_name, uint32_t block_count, void* stream,
                       const std::function<void()>& kernel) {
  const std::lock_guard lock(mutex);
  ++counters.launch_count;
  counters.block_count = block_count;
  counters.max_block_count = std::max<uint64_t>(counters.max_block_count, block_count);
  counters.writing_core_count = 0;
  counters.stream = stream;
  current_launch = {};
  try {
    require_rule(stream != nullptr, "launch_kernel: stream must be an aclrtStream, got nullptr");
    current_launch.device = static_cast<Stream*>(stream)->device;
    require_rule(current_launch.device == current_device,
                 "launch_kernel: stream must belong to the current device {}, got device {}",
                 current_device, current_launch.device);
    require_rule(block_count >= 1 && block_count <= kMaxBlocks,
                 "launch_kernel: block_count must be in [1, 65535], got {}", block_count);
    for (current_launch.block_count = block_count; current_launch.block_index < block_count;
         ++current_launch.block_index) {
      core = {};
      kernel();
      finish_core();
    }
    require_inputs_unwritten();
    counters.documented_cycles += kLaunchCycles + current_launch.cycles[0];
    counters.profiled_cycles += kLaunchCycles + current_launch.cycles[1];
    return 0;
  } catch (const Violation& violation) {
    last_error = std::string(kernel_name) + ", block " +
                 std::to_string(current_launch.block_index) + " of " + std::to_string(block_count) +
                 ": " + violation.what();
    return 1;
  }
}

}  // namespace model

void model_take_counters(ModelCounters* counters) {
  const std::lock_guard lock(model::mutex);
  *counters = std::exchange(model::counters, {});
}

const char* model_get_last_error() { return model::last_error.c_str(); }
