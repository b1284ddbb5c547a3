// Issues instructions to a core's pipes, and orders the pipes with events and barriers.
#include <algorithm>
#include <utility>

#include "state.h"

namespace model {
namespace {

constexpr const char* kPipeNames[] = {"S", "V", "MTE2", "MTE3"};

void merge_clock(Clock& clock, const Clock& other_clock) {
  for (int pipe = 0; pipe < kPipeCount; ++pipe)
    clock[pipe] = std::max(clock[pipe], other_clock[pipe]);
}

Event& get_event(Pipe source_pipe, Pipe target_pipe, int event_id) {
  require_rule(event_id >= 0 && event_id < kEventIdCount,
               "get_event: event_id must be in [0, 7], got {}", event_id);
  return core.events[source_pipe][target_pipe][event_id];
}

void issue_instruction(Pipe pipe) {
  core.pipe = pipe;
  ++core.issued_counts[pipe];
  if (pipe == kScalar) {
    ++core.scalar_accesses;
    core.finished_clocks[kScalar][kScalar] = core.issued_counts[kScalar];
    return;
  }
  counters.copy_count += pipe != kVector;
  // The scalar unit dispatches every instruction, so `pipe` inherits its clock. Scalar loads and
  // stores still need an event.
  Clock inherited_clock = core.finished_clocks[kScalar];
  inherited_clock[kScalar] = 0;
  merge_clock(core.finished_clocks[pipe], inherited_clock);
}

}  // namespace

[[noreturn]] void throw_missing_sync(Pipe earlier_pipe) {
  throw Violation(std::string("missing sync from ") + kPipeNames[earlier_pipe] + " to " +
                  kPipeNames[core.pipe] +
                  ": dependent accesses must be ordered by SetFlag and WaitFlag, or by PipeBarrier "
                  "within one pipe");
}

void start_scalar_instruction(uint64_t cycles) {
  issue_instruction(kScalar);
  core.timeline.add_instruction(kScalar, cycles);
}

void start_vector_instruction(int64_t element_count, uint64_t item_bytes, const Cycles& rate) {
  require_rule(element_count >= 0,
               "start_vector_instruction: element_count must be non-negative, got {}",
               element_count);
  issue_instruction(kVector);
  const uint64_t repeat_count = (element_count * item_bytes + kRepeatBytes - 1) / kRepeatBytes;
  ++counters.vector_instructions;
  counters.vector_repeats += repeat_count;
  core.timeline.add_instruction(kVector, kVectorStartCycles, repeat_count, rate);
}

void stall_for_vector_result() {
  core.timeline.wait_until(kScalar, core.timeline.get_completion_time(kVector));
}

void start_transfer(Pipe pipe, uint64_t byte_count) {
  issue_instruction(pipe);
  core.timeline.add_instruction(pipe, byte_count / kCopyBytesPerCycle, 0, {}, kCopyLatencyCycles);
}

int find_free_event(Pipe source_pipe, Pipe target_pipe) {
  for (int event_id = 0; event_id < kEventIdCount; ++event_id)
    if (!get_event(source_pipe, target_pipe, event_id).is_reserved) return event_id;
  throw_violation(
      "find_free_event: all {} event ids from source_pipe {} to target_pipe {} are in use",
      kEventIdCount, int{source_pipe}, int{target_pipe});
}

void reserve_event(Pipe source_pipe, Pipe target_pipe, int event_id, bool is_reserved) {
  get_event(source_pipe, target_pipe, event_id).is_reserved = is_reserved;
}

void set_flag(Pipe source_pipe, Pipe target_pipe, int event_id) {
  Event& event = get_event(source_pipe, target_pipe, event_id);
  require_rule(!std::exchange(event.is_set, true),
               "SetFlag: id must not be set again before its WaitFlag, got {}", event_id);
  event.finished_clock = core.finished_clocks[source_pipe];
  event.finished_clock[source_pipe] = core.issued_counts[source_pipe];
  event.set_time = core.timeline.get_completion_time(source_pipe);
}

void wait_flag(Pipe source_pipe, Pipe target_pipe, int event_id) {
  Event& event = get_event(source_pipe, target_pipe, event_id);
  require_rule(std::exchange(event.is_set, false),
               "WaitFlag: id must have a preceding SetFlag, got {}", event_id);
  merge_clock(core.finished_clocks[target_pipe], event.finished_clock);
  core.timeline.wait_until(target_pipe, event.set_time);
}

void apply_barrier(Pipe pipe) { core.finished_clocks[pipe][pipe] = core.issued_counts[pipe]; }

}  // namespace model
