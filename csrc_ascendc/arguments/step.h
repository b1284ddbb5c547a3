// Arguments of the decode step's kernels. The members are documented in csrc_common/ops/step/.
#pragma once

#include "csrc_ascendc/arguments/common.h"

struct GmStepState {
  int64_t slot_count;
  GmTable token_ids, computed_lens, total_lens;
};

struct PackStepArgs {
  GmStepState state;
  GmTable quotas, block_table, draft_lens;
  int64_t quota, block_size, capacity, width, vocab_size, last_block;
  GmArray ids, positions, slots, sources, batch_ids;
  GmArray cu_seqlens, kv_lens, logit_indices, logit_rows, logit_lens;
  FaultTarget faults;
};

struct AppendArgs {
  GmStepState state;
  GmTable sampled, kv_lens, max_lens, stop_ids;
  GmSequences stop_sequences;
  GmTable prompt_lens;
  GmArray tokens, finish;
  FaultTarget faults;
};

struct NgramArgs {
  GmStepState state;
  GmTable max_lens;
  int64_t k, min_n, max_n;
  GmArray draft_lens;
  FaultTarget faults;
};
