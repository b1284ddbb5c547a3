// The part of a launch's work that belongs to the current core.
#pragma once

#include "csrc_ascendc/device/core/local_memory.h"

namespace serveops::ascend {

__aicore__ inline CorePartition get_core_partition(const CoreGrid& grid) {
  return compute_core_partition(grid, AscendC::GetBlockIdx());
}

// Returns the current core's range, when `item_count` rows or tiles are divided evenly among the
// cores.
__aicore__ inline Range get_core_range(int64_t item_count) {
  return compute_part_range(item_count, AscendC::GetBlockNum(), AscendC::GetBlockIdx());
}

}  // namespace serveops::ascend
