// Finds runs of tokens of one kind. The vector unit compares a tile of tokens into bits, and the
// scalar unit searches those 64 at a time.
#pragma once

#include "csrc_ascendc/arguments/positions.h"
#include "csrc_ascendc/device/memory/int_tiles.h"
#include "csrc_common/ops/positions/omni_layout.h"

namespace serveops::ascend {

// Token kinds 0 to 2 are the placeholders of each queue. All but the last index `token_values`.
constexpr int32_t kTextToken = kOmniQueueCount, kMaskedToken = 4, kUnknownToken = 5;

struct TokenRun {
  int32_t kind;
  int64_t end;
};

class TokenScanner {
 public:
  __aicore__ inline explicit TokenScanner(const MRopeArgs& args)
      : args_(args),
        tiles_(kTileSize),
        flags_{LaneFlags(kTileSize), LaneFlags(kTileSize), LaneFlags(kTileSize),
               LaneFlags(kTileSize), LaneFlags(kTileSize)},
        scratch_buffer_(kTileSize) {}

  // Returns the kind of `token` and the end of its run, which is at most `end`.
  __aicore__ inline TokenRun find_run(int64_t token, int64_t end) {
    int32_t kind = 0;
    for (bool is_first_word = true; token < end; token = (token | 63) + 1, is_first_word = false) {
      load_token_word(token);
      const int64_t lane = token & 63;
      while (is_first_word && kind < kUnknownToken && (kind_bits_[kind] >> lane & 1) == 0) ++kind;
      if (kind == kUnknownToken) return {kind, token + 1};
      const uint64_t other_kind_bits = ~kind_bits_[kind] >> lane;
      if (other_kind_bits != 0)
        return {kind, min_int64(token + AscendC::ScalarGetSFFValue<1>(other_kind_bits), end)};
    }
    return {kind, end};
  }

 private:
  static constexpr int64_t kTileSize = 2048;

  __aicore__ inline bool is_kind_compared(int32_t kind) const {
    return (args_.compared_kinds >> kind & 1) != 0;
  }

  __aicore__ inline void load_token_word(int64_t token) {
    if (token >> 6 == loaded_word_index_) return;
    loaded_word_index_ = token >> 6;
    if (token / kTileSize != loaded_tile_index_) compare_tile(token / kTileSize);
    // A masked token has no other kind. If two of `token_values` are equal, the lower kind applies.
    const int64_t word_index = loaded_word_index_ % (kTileSize / 64);
    uint64_t assigned_bits = kind_bits_[kMaskedToken] =
        is_kind_compared(kMaskedToken) ? flags_[kMaskedToken].read_word(word_index) : 0;
    for (int32_t kind = 0; kind < kMaskedToken; ++kind) {
      const uint64_t default_bits = kind == kTextToken ? ~uint64_t{0} : 0;
      kind_bits_[kind] =
          (is_kind_compared(kind) ? flags_[kind].read_word(word_index) : default_bits) &
          ~assigned_bits;
      assigned_bits |= kind_bits_[kind];
    }
    if (args_.audio_is_text) kind_bits_[kTextToken] |= kind_bits_[kAudios], kind_bits_[kAudios] = 0;
  }

  __aicore__ inline void compare_tile(int64_t tile_index) {
    loaded_tile_index_ = tile_index;
    const int64_t token_count =
        min_int64(kTileSize, args_.tokens.element_count - tile_index * kTileSize);
    for (int32_t kind = 0; args_.compared_kinds >> kind != 0; ++kind) {
      if (!is_kind_compared(kind)) continue;
      if (kind == 0 || kind == kMaskedToken) {
        tiles_.load_words(kind == 0 ? args_.tokens : args_.mask, tile_index * kTileSize,
                          token_count);
      }
      const int64_t token_value = args_.token_values[kind];
      flags_[kind].mark_equal_lanes(tiles_.low, static_cast<int32_t>(token_value), token_count);
      scratch_buffer_.mark_equal_lanes(tiles_.high, static_cast<int32_t>(token_value >> 32),
                                       token_count);
      flags_[kind].intersect_flags(scratch_buffer_, token_count);
    }
    sync_pipes<HardEvent::V_S>();
  }

  const MRopeArgs& args_;
  IntTiles tiles_;
  LaneFlags flags_[kUnknownToken], scratch_buffer_;
  int64_t loaded_tile_index_ = -1, loaded_word_index_ = -1;
  uint64_t kind_bits_[kUnknownToken];
};

}  // namespace serveops::ascend
