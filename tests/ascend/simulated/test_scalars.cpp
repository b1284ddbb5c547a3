// The scalar unit's float arithmetic and the model's Exp, for test_scalars.py.
#include "csrc_ascendc/device/sampling/min_p.h"

using namespace serveops::ascend;

extern "C" void convert_floats(uint64_t* values, int value_count, FloatFormat source_format,
                               FloatFormat target_format) {
  for (int i = 0; i < value_count; ++i)
    values[i] = target_format.convert_bits(values[i], source_format);
}

extern "C" void compute_thresholds(float* max_logits, const float* temperature, const float* min_p,
                                   int value_count) {
  for (int i = 0; i < value_count; ++i)
    max_logits[i] = compute_min_p_threshold(max_logits[i], temperature[i], min_p[i]);
}

extern "C" void add_ulp_errors(float* values, int value_count) {
  for (int i = 0; i < value_count; ++i) values[i] = model::add_ulp_error(values[i], values[i]);
}
