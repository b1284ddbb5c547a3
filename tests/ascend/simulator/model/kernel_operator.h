// A strict CPU model of the AscendC calls that the kernels use, for Atlas A2 and A3. An unsupported
// type fails to compile; any other violation fails the launch.
#pragma once

#define __aicore__
#define __global__
#define __gm__
#define GM_ADDR uint8_t*
#define KERNEL_TASK_TYPE_DEFAULT(type) static_cast<void>(type)

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY };

#include "copies.h"
#include "pipes.h"
#include "reductions.h"
#include "selection_ops.h"

namespace AscendC {

inline int64_t GetBlockIdx() { return model::get_block_index(); }

inline int64_t GetBlockNum() { return model::get_block_count(); }

inline int64_t ScalarCountLeadingZero(uint64_t value) {
  return value == 0 ? 64 : __builtin_clzll(value);
}

template <int kBit>
int64_t ScalarGetSFFValue(uint64_t value) {
  static_assert(kBit == 0 || kBit == 1);
  return __builtin_ffsll(kBit ? value : ~value) - 1;
}

}  // namespace AscendC
