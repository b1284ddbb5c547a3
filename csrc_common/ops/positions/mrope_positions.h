#pragma once

#include "csrc_common/ops/positions/omni.h"

namespace serveops {

template <class Host>
std::tuple<Tensor<Host>, Tensor<Host>> mrope_positions(
    const Tensor<Host>& input_ids, const OptionalTensor<Host>& image_grid_thw,
    const OptionalTensor<Host>& video_grid_thw, const OptionalTensor<Host>& second_per_grid_ts,
    const OptionalTensor<Host>& attention_mask, const OptionalTensor<Host>& mm_token_type_ids,
    const OptionalTensor<Host>& cu_seqlens, int64_t image_token_id, int64_t video_token_id,
    int64_t spatial_merge_size, int64_t temporal_merge_size,
    std::optional<double> tokens_per_second, bool split_video_frames, bool double_time,
    const OptionalTensor<Host>& audio_seqlens, bool use_audio_in_video, int64_t omni,
    int64_t audio_token_id, int64_t positions_per_chunk, int64_t audio_window) {
  Host host(Op::mrope_positions, input_ids);
  const Argument input_ids_view =
      host.view_tensor("input_ids", input_ids).expect_ints().expect_rank(1, 2, "[L] or [B, L]");
  const Argument image_grid_view = view_optional_tensor(host, "image_grid_thw", image_grid_thw);
  const Argument video_grid_view = view_optional_tensor(host, "video_grid_thw", video_grid_thw);
  const Argument seconds_view =
      view_optional_tensor(host, "second_per_grid_ts", second_per_grid_ts);
  const Argument mask_view = view_optional_tensor(host, "attention_mask", attention_mask);
  const Argument types_view =
      view_optional_tensor(host, "mm_token_type_ids", mm_token_type_ids).expect_ints();
  const Argument cu_seqlens_view =
      view_optional_tensor(host, "cu_seqlens", cu_seqlens).expect_per_row_ints();
  seconds_view.expect_dtype(seconds_view.dtype == DType::kFloat32, "float32")
      .expect_rank(1, 2, "[N] or [N, 1]");
  mask_view.expect_dtype(is_bool_or_integer(mask_view.dtype), "bool or an integer type");
  const Argument audio_seqlens_view =
      view_optional_tensor(host, "audio_seqlens", audio_seqlens).expect_rank(1, 2, "[N] or [N, 1]");
  expect_between(input_ids_view.op, "spatial_merge_size", spatial_merge_size, 1, kMaxInt32);
  expect_between(input_ids_view.op, "temporal_merge_size", temporal_merge_size, 1, kMaxInt32);
  if (tokens_per_second && !(*tokens_per_second >= 0 && *tokens_per_second < kMaxTimeStep)) {
    reject_argument(Error::kValue, input_ids_view.op,
                    "tokens_per_second must be in [0, 2^36), got ", *tokens_per_second);
  }
  if (omni != kNotOmni) {
    expect_between(input_ids_view.op, "omni", omni, kNotOmni, kQwen3Omni);
    expect_between(input_ids_view.op, "positions_per_chunk", positions_per_chunk, 1, kMaxInt32);
    expect_between(input_ids_view.op, "audio_window", audio_window, 1, kMaxInt32);
    if (!tokens_per_second || temporal_merge_size != 1 || split_video_frames || double_time) {
      reject_argument(Error::kValue, input_ids_view.op, "omni=", omni,
                      " requires tokens_per_second, temporal_merge_size=1, "
                      "split_video_frames=False and double_time=False, got ",
                      tokens_per_second ? to_text(*tokens_per_second) : "None", ", ",
                      temporal_merge_size, ", ", split_video_frames ? "True" : "False", " and ",
                      double_time ? "True" : "False");
    }
  } else if (audio_seqlens_view || use_audio_in_video) {
    reject_argument(Error::kValue, input_ids_view.op,
                    "audio_seqlens and use_audio_in_video need an Omni model's config; "
                    "MRopeConfig.from_hf reads one. Got ",
                    audio_seqlens_view ? "audio_seqlens" : "use_audio_in_video=True",
                    " with another config");
  }
  MRopeParams params{};
  int64_t audio_count = 0;
  if constexpr (Host::kRuns) {
    params = create_mrope_params(input_ids_view);
    if (cu_seqlens_view && input_ids_view.rank == 2 && input_ids_view.sizes[0] != 1) {
      input_ids_view.reject_shape("shape [L] or [1, L] when cu_seqlens is given");
    }
    if (omni && params.token_count > kMaxInt32)
      input_ids_view.reject_shape("fewer than 2^31 tokens");
    audio_count = count_audio_clips(audio_seqlens_view);
    params.prompt_count = cu_seqlens_view
                              ? cu_seqlens_view.get_sequence_count()
                              : input_ids_view.multiply_sizes(0, input_ids_view.rank - 1);
    params.grid_counts[0] = count_grids(image_grid_view);
    params.grid_counts[1] = count_grids(video_grid_view);
    seconds_view.expect_row_count(params.grid_counts[1]);
    mask_view.expect_shape_of(input_ids_view);
    types_view.expect_shape_of(input_ids_view);
  }

  const Shape<Host> shape = host.get_shape(input_ids);
  const Dim<Host> unit_dim(1);
  const Dim<Host> prompt_count = cu_seqlens_view            ? host.get_shape(*cu_seqlens)[0] - 1
                                 : input_ids_view.rank == 2 ? shape[0]
                                                            : unit_dim;
  const DType dtype = omni == kQwen3Omni ? DType::kFloat32 : DType::kInt64;
  auto positions = host.allocate_tensor(append_trailing_sizes({Dim<Host>(3)}, shape, 0), dtype);
  auto deltas = host.allocate_tensor({prompt_count, unit_dim}, dtype);
  if constexpr (Host::kRuns) {
    params.has_token_types = static_cast<bool>(types_view);
    params.tokens = types_view ? view_ints(host, types_view, mm_token_type_ids)
                               : view_ints(host, input_ids_view, input_ids);
    params.image_value = types_view ? int64_t{kImage} : image_token_id;
    params.video_value = types_view ? int64_t{kVideo} : video_token_id;
    params.mask = view_ints(host, mask_view, attention_mask).data;
    params.mask_bytes = mask_view.item_bytes;
    params.cu_seqlens = view_ints(host, cu_seqlens_view, cu_seqlens);
    params.grids[0] = view_ints(host, image_grid_view, image_grid_thw);
    params.grids[1] = view_ints(host, video_grid_view, video_grid_thw);
    params.seconds =
        static_cast<const float*>(view_ints(host, seconds_view, second_per_grid_ts).data);
    params.spatial_merge = spatial_merge_size;
    params.temporal_merge = temporal_merge_size;
    params.tokens_per_second = omni ? -1 : tokens_per_second.value_or(-1);
    params.split_frames = split_video_frames;
    params.double_time = double_time;
    params.out = host.get_data(positions);
    params.out_bytes = omni == kQwen3Omni ? 4 : 8;
    params.axis_stride = params.token_count;
    params.token_stride = 1;
    params.deltas = get_data_as<int64_t>(host, deltas);
    if (omni) {
      const OmniRule rule{omni == kQwen3Omni, use_audio_in_video,
                          static_cast<float>(*tokens_per_second), positions_per_chunk,
                          audio_window};
      host.launch_op(OmniParams{
          params, rule, view_ints(host, audio_seqlens_view, audio_seqlens), audio_count,
          types_view ? kAudioType : audio_token_id, audio_count == 0 && params.grid_counts[1] == 0,
          types_view ? view_ints(host, input_ids_view, input_ids) : params.tokens});
    } else {
      host.launch_op(params);
    }
  }
  return {std::move(positions), std::move(deltas)};
}

}  // namespace serveops
