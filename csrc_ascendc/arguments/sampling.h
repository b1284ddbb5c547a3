// Arguments of the sampling and penalty kernels.
#pragma once

#include "csrc_ascendc/arguments/common.h"

// Floats, or integers if `fraction_bits` is 0. If `table` has no memory, every element is `scalar`,
// which is an integer or the bits of a float32.
struct GmNumbers {
  GmTable table;
  int64_t scalar, fraction_bits;
};

// The members are documented in csrc_common/ops/sampling/settings.h.
struct GmRowMap {
  GmArray rows;
  int64_t batch_size, request_count;
};

// Shared by the launches of one call. `faults.op` is sample, top_logprobs or sampling_mask.
struct SamplingArgs {
  GmNumbers logits;
  GmTable mask;  // `column_count` is -1 if there is no token_bitmask.
  GmRowMap map;
  GmNumbers float_settings[3];  // temperature, top_p and min_p.
  GmNumbers top_k, seeds, steps, tokens;
  int64_t seed_per_request;  // If 0, derive_row_seed gives the seed of each request.
  int64_t filter_order, truncate_top_p;
  int64_t bucket_count, max_candidates;  // Of WorkspaceLayout; 0 if no row needs any.
  GmArray workspace;
  GmArray row_results;  // The tokens, the ranks or the counts.
  int64_t list_size;    // k, or max_ids.
  GmArray list_ids, token_logprobs, top_logprobs, bitmask;
  FaultTarget faults;
};

// The members are documented in csrc_common/ops/sampling/penalties.h.
struct PenaltyArgs {
  GmNumbers logits;
  GmArray out;
  GmRowMap map;
  GmTable token_ids, prompt_lens, total_lens;
  GmNumbers float_settings[3];  // repetition, frequency and presence.
  GmSequences bias_sequences;
  GmNumbers bias_values;  // [request, rule], like `bias_until`.
  GmTable bias_until;
  int64_t id_limit;
  IdRange ranges[2];  // The token ids of the logits' columns, all below `id_limit`.
  FaultTarget faults;
  int64_t is_interleaved;  // See PenaltyTile.
};
