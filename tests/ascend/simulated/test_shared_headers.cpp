// Exports the functions of csrc_ascendc/shared/ to test_shared_headers.py.
#include "csrc_ascendc/shared/frame_time.h"
#include "csrc_ascendc/shared/tiling.h"

using namespace serveops::ascend;

extern "C" int64_t plan_partitions(int64_t row_count, int64_t column_count, int64_t granularity,
                                   int64_t core_count, CorePartition* partitions) {
  const CoreGrid grid = plan_grid(row_count, column_count, granularity, core_count);
  for (int64_t core_index = 0; core_index < get_core_count(grid) && core_index < core_count;
       ++core_index)
    partitions[core_index] = compute_core_partition(grid, core_index);
  return get_core_count(grid);
}

// Returns the time step of `frame`, or -1 if `seconds_bits` is invalid.
extern "C" int64_t compute_frame_step(int64_t frame, int64_t seconds_bits, int64_t mantissa,
                                      int64_t exponent, int64_t precision) {
  const FrameTimeScale time_scale(seconds_bits, {static_cast<uint64_t>(mantissa), exponent},
                                  precision);
  return time_scale.compute_step(frame);
}
