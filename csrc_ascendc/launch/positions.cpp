// Launches the kernels for positions.
#include <cmath>

#include "csrc_ascendc/arguments/positions.h"
#include "csrc_ascendc/launch/support.h"
#include "csrc_ascendc/shared/frame_time.h"
#include "csrc_common/ops/positions/omni.h"

namespace serveops::ascend {
namespace {

static_assert(kMaxTimeStep == int64_t{1} << kMaxTimeStepBits);

BinaryFloat decompose_double(double value) {
  int exponent;
  const double fraction = std::frexp(value, &exponent);
  return {static_cast<uint64_t>(std::ldexp(fraction, 53)), exponent - 53};
}

MRopeArgs make_mrope_args(const MRopeParams& params, const LaunchContext& context) {
  const int64_t token_count = params.token_count;
  const int64_t output_element_count =
      token_count ? 2 * params.axis_stride + (token_count - 1) * params.token_stride + 1 : 0;
  MRopeArgs args{};
  args.grid = plan_element_grid(1, token_count, kElementGranularity, context);
  args.tokens = make_array(params.tokens, token_count);
  args.mask = make_array(params.mask, token_count, params.mask_bytes);
  args.cu_seqlens = make_array(params.cu_seqlens, params.prompt_count + 1);
  args.seconds = make_array(params.seconds, params.grid_counts[1]);
  args.deltas = make_array(params.deltas, params.prompt_count);
  args.out = make_array(params.out, output_element_count, params.out_bytes);
  for (int queue_index : {0, 1})
    args.queues[queue_index] =
        make_array(params.grids[queue_index], 3 * params.grid_counts[queue_index]);
  args.token_values[0] = params.uses_markers ? kVisionStartId : params.image_value;
  args.token_values[1] = params.uses_markers ? kVisionEndId : params.video_value;
  args.prompt_count = params.prompt_count;
  args.prompt_length = token_count / max_int64(params.prompt_count, 1);
  args.spatial_merge = params.spatial_merge;
  args.temporal_merge = params.temporal_merge;
  args.axis_stride = params.axis_stride;
  args.token_stride = params.token_stride;
  if (const double tokens_per_second = params.tokens_per_second; tokens_per_second >= 0) {
    args.tokens_per_second = decompose_double(
        params.double_time ? tokens_per_second : static_cast<float>(tokens_per_second));
    args.time_bits = params.double_time ? 53 : kFloatBits;
  }
  args.compared_kinds =
      0b00011 | (params.has_token_types ? 0b01000 : 0) | (params.mask ? 0b10000 : 0);
  args.between_markers = params.uses_markers;
  args.split_frames = params.split_frames;
  args.faults = make_fault_target(params.op, context);
  return args;
}

}  // namespace

int launch_op(const MRopeParams& params, const LaunchContext& context) {
  MRopeArgs args = make_mrope_args(params, context);
  return SERVEOPS_LAUNCH(mrope, get_core_count(args.grid), args, context);
}

int launch_op(const OmniParams& params, const LaunchContext& context) {
  MRopeArgs args = make_mrope_args(params, context);
  args.deltas.item_bytes = params.out_bytes;
  args.input_ids = make_array(params.input_ids, params.token_count);
  args.queues[kAudios] = make_array(params.audio_seqlens, params.audio_count);
  args.token_values[kAudios] = params.audio_value;
  args.compared_kinds |= 1 << kAudios;
  args.is_fractional = params.rule.is_fractional;
  args.audio_in_video = params.rule.audio_in_video;
  args.audio_is_text = params.audio_is_text;
  args.positions_per_second = params.rule.positions_per_second;
  args.positions_per_chunk = params.rule.positions_per_chunk;
  args.audio_window = params.rule.audio_window;
  return SERVEOPS_LAUNCH(mrope_omni, get_core_count(args.grid), args, context);
}

}  // namespace serveops::ascend
