// A cycle estimate for one core, by which tests compare two versions of a kernel. It is not a
// measurement: it excludes scalar arithmetic, cache misses, bank conflicts and host time.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace model {

enum Pipe : int { kScalar, kVector, kCopyIn, kCopyOut, kPipeCount };

// The vendor has two sets of rates for Atlas A2 that disagree: index 0 is that of the AscendC API
// reference, and index 1 that of the msopmodeling tool.
constexpr int kRateTableCount = 2;
using Cycles = std::array<uint64_t, kRateTableCount>;

// Cycles for each 256-byte repeat.
constexpr Cycles kUnaryRate{1, 1}, kBinaryRate{1, 2}, kTranscendentalRate{2, 2};
constexpr Cycles kGatherMaskRate{2, 14}, kReductionRate{7, 7}, kGatherRate{13, 13};
constexpr Cycles kSortRate{32, 12};

// The fixed costs apply to both tables. A scalar load from global memory counts as a cache hit.
constexpr uint64_t kScalarLoadCycles = 17, kScalarStoreCycles = 3, kVectorStartCycles = 20;
constexpr uint64_t kCopyLatencyCycles = 260, kCopyBytesPerCycle = 32, kLaunchCycles = 1850;

inline Cycles get_max_cycles(Cycles a, const Cycles& b) {
  for (int table_index = 0; table_index < kRateTableCount; ++table_index)
    a[table_index] = std::max(a[table_index], b[table_index]);
  return a;
}

// Pipes run concurrently, each in order. The scalar unit dispatches every instruction.
class Timeline {
 public:
  // Occupies `pipe` for `fixed_cycles + repeat_count * rate`. The result is ready `latency` later.
  void add_instruction(Pipe pipe, uint64_t fixed_cycles, uint64_t repeat_count = 0,
                       const Cycles& rate = {}, uint64_t latency = 0) {
    wait_until(pipe, idle_times_[kScalar]);
    for (int table_index = 0; table_index < kRateTableCount; ++table_index) {
      idle_times_[pipe][table_index] += fixed_cycles + repeat_count * rate[table_index];
      ready_times_[pipe][table_index] = idle_times_[pipe][table_index] + latency;
    }
  }

  void wait_until(Pipe pipe, const Cycles& time) {
    idle_times_[pipe] = get_max_cycles(idle_times_[pipe], time);
  }

  // Returns the cycle at which a SetFlag issued now on `pipe` would complete.
  Cycles get_completion_time(Pipe pipe) const {
    return get_max_cycles(get_max_cycles(ready_times_[pipe], idle_times_[pipe]),
                          idle_times_[kScalar]);
  }

 private:
  Cycles idle_times_[kPipeCount]{}, ready_times_[kPipeCount]{};
};

}  // namespace model
