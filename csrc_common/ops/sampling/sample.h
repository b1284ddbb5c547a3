#pragma once

#include "csrc_common/ops/sampling/filters.h"
#include "csrc_common/ops/sampling/gumbel_max.h"

namespace serveops {

struct SampleParams : FilterParams {
  IntSetting seeds, steps;
  int64_t* tokens;

  struct Request {
    Filters filters;
    GumbelNoise noise;
  };

  SERVEOPS_INLINE Request load_request(int64_t row, Fault& fault) const {
    const int64_t request_index = map.get_request(op, row, fault);
    if (request_index < 0) return {};
    const RawSetting raw_seed = seeds.load_raw_value(request_index),
                     raw_step = steps.load_raw_value(row);
    const Filters filters = load_filters(row, request_index, fault);
    const uint64_t row_seed =
        derive_row_seed(seeds.decode_raw_value(raw_seed), seeds.per_row ? 0 : request_index);
    return {filters, GumbelNoise::create(row_seed, steps.decode_raw_value(raw_step))};
  }

  // Whether every replay of a captured graph would use the same noise.
  bool has_constant_noise() const {
    const bool is_greedy = (temperature.is_scalar() && temperature.scalar == 0) ||
                           (top_k.is_scalar() && top_k.scalar == 1) ||
                           (top_p.is_scalar() && top_p.scalar == 0);
    return seeds.is_scalar() && steps.is_scalar() && !is_greedy;
  }
};
SERVEOPS_DECLARE_KERNELS(SampleParams)
SERVEOPS_DECLARE_CUDA_WORKSPACE(SampleParams)

template <class Host>
Tensor<Host> sample(const Tensor<Host>& logits, const OptionalTensor<Host>& seeds_tensor,
                    const OptionalTensor<Host>& steps_tensor,
                    const OptionalTensor<Host>& temperature_tensor,
                    const OptionalTensor<Host>& top_k_tensor,
                    const OptionalTensor<Host>& top_p_tensor,
                    const OptionalTensor<Host>& min_p_tensor,
                    const OptionalTensor<Host>& token_bitmask, Dim<Host> seed, Dim<Host> step,
                    double temperature, Dim<Host> top_k, double top_p, double min_p,
                    const OptionalTensor<Host>& rows, int64_t filter_order, bool truncate_top_p) {
  Host host(Op::sample, logits);
  SampleParams params{check_filters(host, logits, temperature_tensor, top_k_tensor, top_p_tensor,
                                    min_p_tensor, token_bitmask, temperature, top_k, top_p, min_p,
                                    rows, filter_order, truncate_top_p)};
  const Argument seeds_view = view_int_setting(host, "seeds", seeds_tensor);
  const Argument steps_view = view_int_setting(host, "steps", steps_tensor);
  if constexpr (Host::kRuns) {
    params.seeds = IntSetting::create_per_request(seeds_view, seed, params.map);
    params.steps = IntSetting::create_per_row(steps_view, step, params.logits.row_count);
    if (params.has_constant_noise() && host.is_capturing_scalars()) {
      reject_argument(
          Error::kValue, params.op,
          "seeds and steps are both Python numbers, so every replay of the graph that is being "
          "captured would use the same random numbers; pass steps as a device tensor, and "
          "advance it between replays");
    }
  }

  auto tokens = host.allocate_tensor({host.get_shape(logits)[0]}, DType::kInt64);
  if constexpr (Host::kRuns) {
    params.tokens = get_data_as<int64_t>(host, tokens);
    host.launch_op(params);
  }
  return tokens;
}

}  // namespace serveops
