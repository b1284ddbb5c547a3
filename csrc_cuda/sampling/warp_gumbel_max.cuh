// Gumbel-max and argmax over the fragments of one warp. The whole warp must call these functions.
#pragma once

#include "csrc_cuda/sampling/logit_fragment.cuh"

namespace serveops::cuda {

// Returns the token that represents a NaN or +inf logit, which invalidates its row. Its score
// exceeds every valid token's.
__device__ __forceinline__ ScoredToken make_invalid_token() {
  return {encode_ordinal(INFINITY), 0, kLastId};
}

__device__ __forceinline__ uint32_t encode_ordinal_or_inf(float value) {
  return encode_ordinal(value == value ? value : INFINITY);
}

// Returns an upper bound on a token's score, with one logarithm where the score takes two.
__device__ __forceinline__ float bound_token_score(float logit, uint32_t id, GumbelNoise noise,
                                                   float temperature) {
  return fmaf(GumbelNoise::approximate_log2(noise.hash_token(id)), -kLn2 * temperature, logit);
}

// Returns the ordinal of an upper bound on the scores of the tokens of `fragment`.
__device__ __forceinline__ uint32_t compute_score_bound(const LogitFragment& fragment,
                                                        GumbelNoise noise, float temperature) {
  float partial_maxima[2] = {-INFINITY, -INFINITY};
  fragment.for_each_logit([&](float logit, int i) {
    const float score_bound = bound_token_score(logit, fragment.get_id(i), noise, temperature);
    partial_maxima[i % 2] = select_max_or_nan(partial_maxima[i % 2], score_bound);
  });
  return encode_ordinal_or_inf(select_max_or_nan(partial_maxima[0], partial_maxima[1]));
}

// Returns the highest-scoring of `best_token` and the warp's tokens. The warp computes the exact
// scores of the lane with the highest `score_bound`, and repeats while another lane's `score_bound`
// reaches the highest score.
__device__ __forceinline__ ScoredToken find_gumbel_max(const Logits& logits, int64_t row,
                                                       const LogitFragment& fragment,
                                                       uint32_t score_bound, GumbelNoise noise,
                                                       float temperature, ScoredToken best_token) {
#pragma unroll 1
  for (int iteration = 0; iteration < 32; ++iteration) {
    const uint32_t max_bound = reduce_warp_max(score_bound);
    if (max_bound == encode_ordinal(INFINITY)) return make_invalid_token();
    if (max_bound <= encode_ordinal(-INFINITY) || max_bound < best_token.score_ordinal) break;
    const int lane = __ffs(__ballot_sync(kFullWarpMask, score_bound == max_bound)) - 1;
    if (threadIdx.x % 32 == lane) score_bound = 0;
    const uint32_t id = fragment.get_id_from_lane(lane);
    const float logit = id == kLastId ? -INFINITY : logits.load_logit(row, id);
    if (logit > -INFINITY) best_token.keep_higher_score(noise.score_token(logit, id, temperature));
    best_token = reduce_warp_max(best_token);
  }
  return best_token;
}

// Returns the warp's highest logit with its lowest id. The result's score is that logit.
__device__ __forceinline__ ScoredToken find_argmax(const LogitFragment& fragment) {
  const float max_logit =
      decode_ordinal(reduce_warp_max(encode_ordinal(fragment.reduce_group_max())));
  if (max_logit == INFINITY) return make_invalid_token();
  if (max_logit == -INFINITY) return {};
  const uint32_t token_mask = fragment.match_logits_at_least(max_logit);
  return {encode_ordinal(max_logit), 0,
          ~reduce_warp_max(token_mask ? ~fragment.get_id(__ffs(token_mask) - 1) : 0)};
}

}  // namespace serveops::cuda
