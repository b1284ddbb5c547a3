// Loads logits for the vector unit as float32, with -inf for the tokens that `token_bitmask`
// excludes.
#pragma once

#include "csrc_ascendc/device/memory/global_memory.h"
#include "csrc_ascendc/device/memory/strided_reader.h"
#include "csrc_ascendc/device/sampling/settings.h"
#include "csrc_ascendc/device/vector/compare_mask.h"
#include "csrc_ascendc/shared/logit_layout.h"

namespace serveops::ascend {

__aicore__ inline FloatTensor allocate_zeroed_floats(int64_t element_count) {
  return view_tensor_as<float>(allocate_zeroed_tensor(element_count));
}

// Returns the lanes to allocate for a tile of at most `tile_size` logits.
__aicore__ inline int64_t get_tile_capacity(const GmNumbers& logits, int64_t tile_size) {
  return round_up_to_multiple(clamp(logits.table.column_count, 1, tile_size), kRepeatWords);
}

__aicore__ inline void convert_to_float32(const FloatTensor& out, const ByteTensor& raw_logits,
                                          const GmNumbers& logits, int64_t logit_count) {
  if (logits.fraction_bits == 7)
    return VectorOps(logit_count).cast_lanes(out, view_tensor_as<bfloat16_t>(raw_logits));
  if (logits.fraction_bits == 10)
    return VectorOps(logit_count).cast_lanes(out, view_tensor_as<half>(raw_logits));
  VectorOps(logit_count)
      .copy_lanes(view_tensor_as<int32_t>(out), view_tensor_as<int32_t>(raw_logits));
}

// Copies `logit_count` logits, and pads their last block with -inf.
__aicore__ inline void copy_padded_logits(const FloatTensor& out, const FloatTensor& logits,
                                          int32_t logit_count) {
  VectorOps(kBlockWords)
      .fill_lanes(out[round_up_to_multiple(logit_count, kBlockWords) - kBlockWords], -kInfinity);
  VectorOps(logit_count).copy_lanes(view_tensor_as<int32_t>(out), view_tensor_as<int32_t>(logits));
}

class LogitTiles {
 public:
  const int64_t lane_count;
  const FloatTensor values;

  __aicore__ inline explicit LogitTiles(const SamplingArgs& args)
      : lane_count(get_tile_capacity(args.logits, kLogitTileSize)),
        values(allocate_zeroed_floats(lane_count)),
        args_(args),
        raw_logits_(allocate_tensor<uint8_t>(4 * lane_count)),
        reader_(/*is_int64=*/false),
        allowed_mask_(lane_count) {}

  // Starts a copy that overlaps the work on `values`. The next `load_tile` must name the same tile.
  __aicore__ inline void prefetch_tile(int64_t row, int64_t tile) {
    reader_.start_read(raw_logits_, args_.logits.table, row, tile * kLogitTileSize,
                       get_tile_size(tile));
    is_prefetched_ = true;
  }

  // Loads the tile into `values`, and returns its size.
  __aicore__ inline int32_t load_tile(int64_t row, int64_t tile) {
    const int32_t token_count = get_tile_size(tile);
    if (!is_prefetched_) prefetch_tile(row, tile);
    is_prefetched_ = false;
    sync_pipes<HardEvent::MTE2_V>();
    convert_to_float32(values, raw_logits_, args_.logits, token_count);
    if (args_.mask.column_count < 0) return token_count;

    const int64_t first_word = tile * kLogitTileSize / 32, word_count = ceil_div(token_count, 32);
    const int64_t mask_word_count = clamp(args_.mask.column_count - first_word, 0, word_count);
    // A copy overwrites the rest of its last block, so a short mask is padded in another buffer.
    VectorOps(word_count).fill_lanes(view_tensor_as<int32_t>(allowed_mask_.bits), 0);
    if (mask_word_count > 0) {
      reader_.read_row(raw_logits_, args_.mask, row, first_word, mask_word_count);
      VectorOps(mask_word_count)
          .copy_lanes(view_tensor_as<int32_t>(allowed_mask_.bits),
                      view_tensor_as<int32_t>(raw_logits_));
    }
    allowed_mask_.select_lanes(values, values, -kInfinity, token_count);
    return token_count;
  }

 private:
  __aicore__ inline int32_t get_tile_size(int64_t tile) const {
    return static_cast<int32_t>(
        min_int64(kLogitTileSize, args_.logits.table.column_count - tile * kLogitTileSize));
  }

  const SamplingArgs& args_;
  const ByteTensor raw_logits_;
  const StridedReader reader_;
  const CompareMask allowed_mask_;
  bool is_prefetched_ = false;
};

// Reads one logit with the scalar unit. Returns -inf if `token_bitmask` excludes the token.
__aicore__ inline float read_masked_logit(const SamplingArgs& args, int64_t row, int64_t token) {
  const int64_t word_index = token / 32, word_count = args.mask.column_count;
  const bool is_allowed =
      word_count < 0 ||
      (word_index < word_count && read_int(args.mask, row, word_index) >> token % 32 & 1);
  return is_allowed ? read_float(args.logits, row, token) : -kInfinity;
}

}  // namespace serveops::ascend
