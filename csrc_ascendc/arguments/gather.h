// Arguments of the gather kernels.
#pragma once

#include "csrc_ascendc/arguments/common.h"

// `faults.op` determines which of the later members are used.
struct GatherRowsArgs {
  RowResult result;
  GmRows source;
  int64_t source_row_count;
  FaultTarget faults;
  GmArray indices;  // Indices, ids or cumulative lengths.
  int64_t indices_per_batch;
  IdRange ranges[2];
  GmArray this_time_lens, decoder_lens, encoder_lens, output_slots, output_bounds;
};

struct GatherElementsArgs {
  CoreGrid grid;  // Source rows by indices.
  GmRows source;
  int64_t source_length, indices_per_batch;
  GmArray indices, out;
  FaultTarget faults;
};
