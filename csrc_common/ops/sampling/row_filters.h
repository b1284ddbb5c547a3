// The filter settings of one row: their valid ranges and their canonical form. AscendC includes
// this file, so it uses no standard library and no double.
#pragma once

#include "csrc_common/core/error_code.h"

namespace serveops {

// A token more than this many temperatures below the best logit has a fixed-point weight of 0, and
// no Gumbel noise is large enough to select it.
constexpr float kMaxLogitGap = 26;

// The relative margin by which top_p is lowered before it selects tokens. It exceeds the rounding
// error of the weights, so that top_p = 0.3 keeps three of ten equal tokens on every backend.
constexpr float kTopPMargin = 0x1p-21f;

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

// Selects the tokens of whose total weight top_p is a fraction. Saved graphs hold these values.
enum class FilterOrder : uint8_t {
  kMinPFirst,  // The tokens that min_p and top_k keep.
  kMinPLast,   // The tokens that top_k keeps.
  kJoint,      // The whole row.
};

struct InvalidSetting {
  ErrorCode code;  // kNone if all settings are valid.
  float value;
};

SERVEOPS_INLINE InvalidSetting find_invalid_setting(float temperature, float top_p, float min_p) {
  if (!(temperature >= 0)) return {ErrorCode::kTemperature, temperature};
  if (!(top_p >= 0 && top_p <= 1)) return {ErrorCode::kTopP, top_p};
  if (!(min_p >= 0 && min_p <= 1)) return {ErrorCode::kMinP, min_p};
  return {ErrorCode::kNone, 0};
}

// Shard messages hold this struct, so it must have no padding bytes.
struct Filters {
  float temperature;  // Positive and finite. A greedy row has top_k = 1.
  float top_p, min_p;
  uint32_t top_k;      // 0 if disabled.
  uint16_t is_active;  // 0 for a padding row and for invalid settings.
  // The first order that gives the requested distribution. So kMinPLast implies top_p < 1 and
  // min_p > 0, and kJoint implies top_p < 1 and top_k > 1.
  FilterOrder order;
  bool truncate_top_p;  // Implies top_p < 1.

  // The settings must have passed find_invalid_setting.
  SERVEOPS_INLINE static Filters create(float temperature, int64_t top_k, float top_p, float min_p,
                                        int64_t vocab_size, FilterOrder order,
                                        bool truncate_top_p) {
    if (temperature == 0 || top_p == 0 || top_k == 1)
      return {1, 1, 0, 1, true, FilterOrder::kMinPFirst, false};
    // Within these bounds, neither the temperature nor its inverse can make a product overflow.
    if (temperature < 0x1p-64f) temperature = 0x1p-64f;
    if (temperature > 0x1p64f) temperature = 0x1p64f;
    if (!is_in_range(top_k, vocab_size)) top_k = 0;
    if (order == FilterOrder::kJoint && top_k == 0) order = FilterOrder::kMinPLast;
    if (top_p == 1 || (order == FilterOrder::kMinPLast && min_p == 0)) {
      order = FilterOrder::kMinPFirst;
    }
    return {temperature,
            top_p,
            min_p,
            static_cast<uint32_t>(top_k),
            true,
            order,
            truncate_top_p && top_p < 1};
  }

  SERVEOPS_INLINE bool is_greedy() const { return top_k == 1; }
  SERVEOPS_INLINE bool is_unfiltered() const { return top_k == 0 && top_p == 1 && min_p == 0; }

  // Whether the tokens that min_p or top_k removes are excluded from top_p's total weight.
  SERVEOPS_INLINE bool is_min_p_before_top_p() const { return order == FilterOrder::kMinPFirst; }
  SERVEOPS_INLINE bool is_top_k_before_top_p() const { return order != FilterOrder::kJoint; }

  // Returns the `scale` for which a token's weight is 2^((logit - max_logit) * scale).
  SERVEOPS_INLINE float get_scale() const { return kLog2E / temperature; }
};
static_assert(sizeof(Filters) == 20);

}  // namespace serveops
