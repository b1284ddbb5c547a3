// Arguments of the kernels that generate sampler test data.
#pragma once

#include "csrc_ascendc/arguments/common.h"

struct GenerateRowsArgs {
  CoreGrid grid;
  GmArray out;
  int64_t num_large;
  float large_value;
  int32_t writes_logits;  // If 0, the kernel writes indices.
};

struct ShuffleRowsArgs {
  CoreGrid grid;
  GmRows source;
  GmArray seed_tensor, out, indices;
  int64_t seed;
  int32_t high_count, low_bits, round_count;
  int32_t is_on_chip;  // Whether rows are short enough to be gathered in the Unified Buffer.
};
