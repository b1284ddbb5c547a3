// Arguments of the padding kernels.
#pragma once

#include "csrc_ascendc/arguments/common.h"

struct RestorePaddingArgs {
  RowResult result;
  GmRows source;
  GmArray cu_seqlens;
  int64_t token_count, max_len, rows_per_sequence, pad_left;
  FaultTarget faults;
};

// The members are documented in csrc_common/ops/padding/pack.h.
struct PackPlan {
  int64_t width, capacity, max_length, draft_width, pad_left, has_one_row_per_prefill;
  GmArray lengths, cum_offsets, row_map, encoder_lens, decoder_lens;
  GmArray cu_seqlens, cu_seqlens_copy, row_offsets, batch_ids, padding_offsets;
};

struct PackArgs {
  RowResult values;  // Of the first plan.
  GmRows source, draft;
  int64_t source_row_count;
  PackPlan plans[2];
  int64_t plan_count;
  FaultTarget faults;
};
