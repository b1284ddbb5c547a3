// ngram_draft_. The slots are divided among the cores.
//
// Each lane starts at one position of the history and compares backwards, a word at a time, with
// the history's suffix. Lanes that differ are removed, so most tiles take two or three iterations.
#include "csrc_ascendc/arguments/step.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/element_writer.h"
#include "csrc_ascendc/device/memory/strided_reader.h"
#include "csrc_ascendc/device/step/id_row.h"
#include "csrc_ascendc/device/step/slot_lengths.h"
#include "csrc_ascendc/device/vector/compare_mask.h"

namespace serveops::ascend {

// An earlier occurrence of the history's last `length` tokens, which ends before column `end`.
struct Match {
  int64_t length = 0, end = 0;
};

class NgramMatcher {
 public:
  __aicore__ inline explicit NgramMatcher(const NgramArgs& args)
      : args_(args),
        item_bytes_(static_cast<int32_t>(args.state.token_ids.memory.item_bytes)),
        window_(allocate_tensor(kBlockWords + (kTileSize + args.max_n) * item_bytes_ / 4)),
        lane_indices_(allocate_tensor(kTileSize)),
        offsets_(allocate_tensor(kTileSize)),
        candidates_(allocate_tensor(kTileSize)),
        words_(allocate_zeroed_tensor(kTileSize)),
        reader_(item_bytes_ == 8),
        compare_mask_(kTileSize) {
    VectorOps(clamp(args.state.token_ids.column_count, 1, kTileSize))
        .fill_lane_indices(lane_indices_);
    sync_pipes<HardEvent::S_V>();
  }

  // Returns the longest match. Among equally long matches, returns the latest.
  __aicore__ inline Match find_match(int64_t slot, int64_t total_len) const {
    Match best_match;
    for (int64_t end = total_len; end > 1 && best_match.length < args_.max_n; end -= kTileSize) {
      search_tile(slot, total_len, {max_int64(end - kTileSize, 1), end}, best_match);
    }
    return best_match;
  }

 private:
  static constexpr int64_t kTileSize = 2048;

  __aicore__ inline void search_tile(int64_t slot, int64_t total_len, const Range& end_columns,
                                     Match& best_match) const {
    const GmTable& token_ids = args_.state.token_ids;
    const int64_t first_column = max_int64(end_columns.begin - args_.max_n, 0);
    reader_.read_row(view_tensor_as<uint8_t>(window_[kBlockWords]), token_ids, slot, first_column,
                     end_columns.end - 1 - first_column);
    int32_t candidate_count = static_cast<int32_t>(end_columns.get_size());
    VectorOps(candidate_count).multiply_lanes(candidates_, lane_indices_, item_bytes_);
    VectorOps(candidate_count)
        .add_lanes(
            candidates_, candidates_,
            static_cast<int32_t>(kBlockBytes + (end_columns.begin - first_column) * item_bytes_));
    for (int64_t match_length = 1; match_length <= args_.max_n; ++match_length) {
      const int64_t token = read_int(token_ids, slot, total_len - match_length);
      for (int32_t shift = 8 * item_bytes_ - 32; shift >= 0; shift -= 32) {
        const int32_t word = static_cast<int32_t>(token >> shift);
        VectorOps(kBlockWords).fill_lanes(window_, ~word);  // A sentinel before column 0.
        VectorOps(candidate_count).add_lanes(offsets_, candidates_, -4);
        VectorOps(candidate_count).gather_lanes(words_, window_, offsets_);
        compare_mask_.compare_lanes(words_, CMPMODE::EQ, word, candidate_count);
        candidate_count = compare_mask_.compact_lanes(candidates_, offsets_, candidate_count);
        if (candidate_count == 0) return;
      }
      if (match_length <= best_match.length) continue;
      best_match = {match_length,
                    first_column +
                        (read_lane(candidates_, candidate_count - 1) - kBlockBytes) / item_bytes_ +
                        match_length};
    }
  }

  const NgramArgs& args_;
  const int32_t item_bytes_;
  const Int32Tensor window_, lane_indices_, offsets_, candidates_, words_;
  const StridedReader reader_;
  const CompareMask compare_mask_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_ngram_draft(NgramArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops;
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  const NgramMatcher matcher(args);
  FaultLog faults(args.faults);
  ElementWriter writer;
  const GmTable& token_ids = args.state.token_ids;
  const Range core_slots = get_core_range(args.state.slot_count);
  for (int64_t slot = core_slots.begin; slot < core_slots.end; ++slot) {
    const SlotLengths lengths(args.state, slot);
    const int64_t total_len = lengths.total_len;
    ErrorRecord error;
    error.check_value(is_in_range(total_len, token_ids.column_count + 1), ErrorCode::kTotalLength,
                      total_len);
    error.check_value(is_in_range(lengths.computed_len, token_ids.column_count + 1),
                      ErrorCode::kComputedLength, lengths.computed_len);
    error.report_error(faults, slot);

    const int64_t max_len = clamp(read_int(args.max_lens, slot), 0, token_ids.column_count);
    const bool is_decode = !error.has_error() && lengths.computed_len == total_len - 1;
    const int64_t max_drafts = is_decode ? clamp(max_len - total_len - 1, 0, args.k) : 0;
    const Match match = max_drafts > 0 ? matcher.find_match(slot, total_len) : Match{};
    const NgramDrafts<GmIdRow> drafts{get_id_row(token_ids, slot), static_cast<int32_t>(match.end),
                                      static_cast<int32_t>(total_len)};
    const int32_t draft_count =
        match.length < args.min_n ? 0 : drafts.count_drafts(static_cast<int32_t>(max_drafts));
    for (int32_t index = 0; index < draft_count; ++index) {
      writer.write_element(token_ids, slot, total_len + index, drafts[index]);
    }
    writer.write_element(args.draft_lens, slot, draft_count);
  }
}
