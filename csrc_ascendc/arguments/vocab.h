// Arguments of the vocabulary shard kernel.
#pragma once

#include "csrc_ascendc/arguments/common.h"

struct MaskedInputArgs {
  CoreGrid grid;
  GmArray ids, masked_ids, mask;
  IdRange ranges[2];
  int64_t is_wide;  // Whether a bound or a local index needs more than 31 bits.
};
