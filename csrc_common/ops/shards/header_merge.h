// Combines the ranks' summary headers of one row, and checks that they describe one valid call.
#pragma once

#include "csrc_common/ops/shards/shard_merge.h"

namespace serveops {

class HeaderMerge {
 public:
  SERVEOPS_INLINE HeaderMerge(const ShardMergeParams& params, int64_t row, RowSummaries summaries,
                              Fault& fault)
      : params_(params), row_(row), summaries_(summaries), fault_(fault) {}

  // Returns the header of the whole row. Its `max_logit` is not finite if the row has no result.
  SERVEOPS_INLINE SummaryHeader merge_headers() {
    SummaryHeader merged_header = summaries_.get_header(0);
    int64_t differing_rank = 0, differing_mask_rank = 0;
    uint32_t range_checksum = 0;
    // One thread runs this, so the checks that name a rank loop again only if they may fail.
    bool is_same_call = merged_header.call_checksum != 0, may_have_wrong_width = false;
    for (int64_t rank = 0; rank < params_.rank_count; ++rank) {
      const SummaryHeader header = summaries_.get_header(rank);
      fault_.keep_first_fault(header.get_fault());
      if (!differing_rank && !header.has_same_request(merged_header)) differing_rank = rank;
      if (header.mask_checksum != merged_header.mask_checksum) differing_mask_rank = rank;
      merged_header.max_logit = fmaxf(merged_header.max_logit, header.max_logit);
      merged_header.token_logit = fmaxf(merged_header.token_logit, header.token_logit);
      merged_header.end_id = max_int64(merged_header.end_id, header.end_id);
      range_checksum += header.range_checksum;
      is_same_call &= header.call_checksum == merged_header.call_checksum;
      may_have_wrong_width |=
          (header.logit_column_count > header.shard_column_count) | (header.mask_word_count != 0);
    }
    if (!is_same_call) {
      fault_ = {};
      check_calls();
      SummaryHeader invalid_header{};
      invalid_header.max_logit = NAN;
      return invalid_header;
    }
    Filters& filters = merged_header.filters;
    const int64_t vocab_size = merged_header.end_id;
    if (filters.top_k >= vocab_size) filters.top_k = 0;
    if (differing_rank) record_error(ErrorCode::kRanksDiffer, differing_rank);
    if (range_checksum != hash_id_range(0, vocab_size))
      record_error(ErrorCode::kShards, vocab_size);
    if (params_.rank_count > 1 && may_have_wrong_width) check_widths(vocab_size);
    if (differing_mask_rank) record_error(ErrorCode::kMasksDiffer, differing_mask_rank);
    if (TokenBitmask::is_too_wide(merged_header.mask_word_count, vocab_size)) {
      record_error(ErrorCode::kMaskWords, merged_header.mask_word_count);
    }
    if (params_.layout.k > vocab_size) record_error(ErrorCode::kTopCount, params_.layout.k);
    if (filters.top_k > max_int64(params_.max_top_k, 1)) {
      record_error(ErrorCode::kTopK, filters.top_k);
    }
    if (fault_ || !filters.is_active) merged_header.max_logit = NAN;
    if (!params_.layout.is_sampling()) {
      if (filters.is_active)
        fault_.keep_first_fault(validate_token(params_.op, row_, merged_header.query, vocab_size));
      if (!is_in_range(merged_header.query, vocab_size)) merged_header.query = ~uint64_t{0};
    }
    return merged_header;
  }

 private:
  SERVEOPS_INLINE void record_error(ErrorCode error_code, int64_t value) {
    fault_.keep_first_fault(Fault::create(params_.op, error_code, row_, value));
  }

  // The other fields of a summary are undefined unless all ranks are in the same, valid call.
  SERVEOPS_INLINE void check_calls() {
    for (int64_t rank = 0; rank < params_.rank_count && !fault_; ++rank) {
      const uint32_t checksum = summaries_.get_header(rank).call_checksum;
      if (checksum == 0) record_error(ErrorCode::kRankArguments, rank);
      if (checksum != summaries_.get_header(0).call_checksum) {
        record_error(ErrorCode::kCallsDiffer, rank);
      }
    }
  }

  // Checks that each rank's logits are one shard, and that token_bitmask is not.
  SERVEOPS_INLINE void check_widths(int64_t vocab_size) {
    int64_t max_shard_columns = 0;
    for (int64_t rank = 0; rank < params_.rank_count; ++rank) {
      max_shard_columns =
          max_int64(max_shard_columns, summaries_.get_header(rank).shard_column_count);
    }
    for (int64_t rank = 0; rank < params_.rank_count; ++rank) {
      const SummaryHeader& header = summaries_.get_header(rank);
      // `shard` does not describe the padding after the added ids, so surplus columns are valid
      // unless they can hold the vocabulary or a second shard.
      const int64_t column_count = header.logit_column_count;
      if (column_count > header.shard_column_count &&
          column_count >= min_int64(vocab_size, 2 * max_shard_columns)) {
        record_error(ErrorCode::kGatheredLogits, rank);
      }
      // A mask may be narrower than the vocabulary, unless it has about the width of a shard.
      const int64_t mask_token_count = int64_t{header.mask_word_count} * 32;
      if (mask_token_count <
              min_int64(vocab_size, max_int64(max_shard_columns, column_count) + 32) &&
          2 * mask_token_count * params_.rank_count > vocab_size) {
        record_error(ErrorCode::kSplitMask, header.mask_word_count);
      }
    }
  }

  const ShardMergeParams& params_;
  const int64_t row_;
  const RowSummaries summaries_;
  Fault& fault_;
};

}  // namespace serveops
