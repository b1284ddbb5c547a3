// The ThreadGroup of csrc_common/ops/lm_head/quantized_head.h for one CPU thread.
#pragma once

namespace serveops::cpu {

struct SerialGroup {
  static constexpr int kCount = 1;

  static int get_index() { return 0; }
  static double reduce_sum(double value) { return value; }
  static double reduce_max(double value) { return value; }
};

}  // namespace serveops::cpu
