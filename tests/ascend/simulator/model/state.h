// The state that the model's source files share. Kernels do not include this header.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "machine.h"

#pragma GCC visibility push(hidden)
namespace model {

constexpr int kEventIdCount = 8;

// For each pipe, the number of its instructions that are known to have finished.
using Clock = std::array<uint32_t, kPipeCount>;

struct Block {
  uint32_t initialised_mask = 0;  // One bit per byte.
  Pipe writer = kScalar;
  uint32_t write_instruction = 0;
  Clock read_instructions{};
};

struct Buffer {
  uint32_t address, bytes, lease;
};

struct Event {
  bool is_reserved = false, is_set = false;
  Clock finished_clock{};
  Cycles set_time{};
};

struct ReadRange {
  uintptr_t begin, end;
  uint32_t issuer;  // A core index or, in `unfinished_copies_in`, an instruction number.
};

struct Core {
  bool has_pipe = false;
  std::vector<Buffer> buffers;
  std::vector<Block> blocks;
  std::map<int, int> queue_buffer_counts;
  Event events[kPipeCount][kPipeCount][kEventIdCount];
  std::vector<ReadRange> unfinished_copies_in;
  Clock issued_counts{};
  Clock finished_clocks[kPipeCount]{};
  Pipe pipe = kScalar;
  uint64_t scalar_accesses = 0;
  bool has_written = false;
  Timeline timeline;
};

struct WriteRange {
  uintptr_t end;
  uint32_t core;
  Pipe pipe;
};

struct Launch {
  uint32_t block_index = 0, block_count = 0;
  int device = 0;
  std::map<uintptr_t, WriteRange> writes;
  std::vector<ReadRange> reads;
  Cycles cycles{};
};

inline std::mutex mutex;  // Serialises launches, allocations and reads of `counters`.
inline Core core;
inline Launch current_launch;
inline ModelCounters counters;

[[noreturn]] void throw_missing_sync(Pipe earlier_pipe);
void require_inputs_unwritten();

}  // namespace model
#pragma GCC visibility pop
