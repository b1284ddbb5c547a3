// One block summarises each row. The first pass derives a lower bound on the required keys from one
// or two tokens per thread. The second pass collects the keys >= that bound, which are then
// compared pairwise.
#include "csrc_common/ops/shards/shard_summary.h"

#include "csrc_cuda/sampling/warp_gumbel_max.cuh"
#include "csrc_cuda/shards/shard_row.cuh"

namespace serveops::cuda {
namespace {

constexpr int kOctaveCount = 32;

struct Scratch {
  SummaryHeader header;
  Key keys[kRowThreads];
  Key key_lower_bound;
  uint32_t key_count;  // May exceed the capacity of `keys`, which then drops the excess.
  // An octave holds the tokens whose noise hash has that number of leading zeros.
  unsigned long long octave_max_keys[kOctaveCount];
  Key octave_min_keys[kOctaveCount];
  float octave_min_logits[kOctaveCount];
  alignas(ScoredToken) char scored_tokens[kRowThreads * sizeof(ScoredToken)];
};

// Every thread of the block must call each method.
class SummaryWriter {
 public:
  __device__ SummaryWriter(const ShardSummaryParams& params, const ShardRows& shard_rows,
                           Scratch& scratch)
      : params_(params), shard_rows_(shard_rows), row_(blockIdx.x), scratch_(scratch) {}

  __device__ __forceinline__ void write_summary() {
    const Filters& filters = scratch_.header.filters;
    if (!filters.is_active) return;
    if (shard_rows_.mask) sum_mask_checksum();
    if (!params_.layout.has_candidates(filters)) return write_highest_keys();
    filters.is_unfiltered() ? write_sampled_key() : write_candidates();
  }

 private:
  __device__ __forceinline__ void sum_mask_checksum() {
    uint32_t checksum = 0;
#pragma unroll 4
    for (uint32_t word_index = threadIdx.x; word_index < scratch_.header.mask_word_count;
         word_index += kRowThreads) {
      checksum += hash_mask_word(shard_rows_.mask.load_word(row_, word_index), word_index);
    }
    checksum = sum_lanes<32>(checksum);
    if (threadIdx.x % 32 == 0) atomicAdd(&scratch_.header.mask_checksum, checksum);
    __syncthreads();
  }

  // Returns the highest key of `fragment`, or 0 past the row's end. A NaN counts as +inf.
  __device__ __forceinline__ static Key find_highest_key(const ShardRange& range,
                                                         const LogitFragment& fragment) {
    float max_logit = -INFINITY;
    fragment.for_each_logit(
        [&](float logit, int) { max_logit = select_max_or_nan(max_logit, logit); });
    if (!(max_logit < INFINITY)) return make_sort_key(INFINITY, 0);
    const uint32_t column = fragment.get_id(__ffs(fragment.match_logits_at_least(max_logit)) - 1);
    return column < range.logits.vocab_size ? make_sort_key(max_logit, range.first_id + column) : 0;
  }

  // Stores the logit of `max_key` in the header. Returns whether the row has keys to send.
  __device__ bool store_max_logit(Key max_key) {
    if (max_key && threadIdx.x == 0) scratch_.header.max_logit = get_key_logit(max_key);
    return max_key && get_key_logit(max_key) < INFINITY;
  }

  __device__ void append_key(Key key) {
    const uint32_t list_index = atomicAdd(&scratch_.key_count, 1);
    if (list_index < kRowThreads) scratch_.keys[list_index] = key;
  }

  __device__ void clear_keys() {
    __syncthreads();
    if (threadIdx.x == 0) scratch_.key_count = 0;
    __syncthreads();
  }

  // Calls `visit_key(key, key_rank)` for the first `key_count` keys of the list. Rank 0 is the
  // highest.
  template <class Visit>
  __device__ __forceinline__ void for_each_ranked_key(uint32_t key_count, Visit visit_key) const {
    if (threadIdx.x >= key_count) return;
    const Key thread_key = scratch_.keys[threadIdx.x];
    uint32_t key_rank = 0;
#pragma unroll 8
    for (uint32_t i = 0; i < key_count; ++i) key_rank += scratch_.keys[i] > thread_key;
    visit_key(thread_key, key_rank);
  }

  __device__ __forceinline__ void write_collected_keys(uint32_t key_count) const {
    for_each_ranked_key(scratch_.key_count, [&](Key key, uint32_t key_rank) {
      if (key_rank < key_count) params_.get_keys(row_)[key_rank] = key;
    });
  }

  __device__ __forceinline__ void write_highest_keys() {
    const uint32_t key_count = params_.layout.get_highest_key_count(scratch_.header.filters);
    Key thread_max_key = 0;
    shard_rows_.for_each_fragment(
        row_, [&](const ShardRange& range, const LogitFragment& fragment) {
          thread_max_key = max(thread_max_key, find_highest_key(range, fragment));
        });
    scratch_.keys[threadIdx.x] = thread_max_key;
    const Key max_key = reduce_block_max(thread_max_key);
    if (!store_max_logit(max_key)) return;
    if (key_count == 1) {
      if (threadIdx.x == 0) params_.get_keys(row_)[0] = max_key;
      return;
    }

    // The threads form at least 2 * `key_count` groups. The `key_count`-th largest group maximum is
    // a lower bound, and only slightly more than `key_count` keys are >= it.
    uint32_t ranked_count = key_count <= 64 ? 128 : 256;
    if (threadIdx.x < ranked_count) {
      for (uint32_t i = threadIdx.x; i < kRowThreads; i += ranked_count)
        thread_max_key = max(thread_max_key, scratch_.keys[i]);
      scratch_.keys[threadIdx.x] = thread_max_key;
    }
    if (threadIdx.x == 0) scratch_.key_lower_bound = make_sort_key(-INFINITY, kLastId);
    __syncthreads();
    // A full list raises the bound above most of its keys, so the loop terminates.
#pragma unroll 1
    for (;; ranked_count = kRowThreads) {
      for_each_ranked_key(ranked_count, [&](Key key, uint32_t key_rank) {
        if (key && key_rank == key_count - 1) scratch_.key_lower_bound = key;
      });
      clear_keys();
      const Key key_lower_bound = scratch_.key_lower_bound;
      shard_rows_.for_each_fragment(
          row_, [&](const ShardRange& range, const LogitFragment& fragment) {
            for (uint32_t token_mask = range.match_threshold(fragment, key_lower_bound); token_mask;
                 token_mask &= token_mask - 1) {
              const int index = __ffs(token_mask) - 1;
              const uint32_t id = range.first_id + fragment.get_id(index);
              append_key(params_.logits.is_allowed(row_, id) ? range.load_key(row_, fragment, index)
                                                             : make_sort_key(-INFINITY, id));
            }
          });
      __syncthreads();
      if (scratch_.key_count <= kRowThreads) return write_collected_keys(key_count);
    }
  }

  // An unfiltered row does not use its maximum, so `header.max_logit` gets the sampled token's
  // logit.
  __device__ __forceinline__ void write_sampled_key() {
    const GumbelNoise noise = scratch_.header.get_noise();
    const float temperature = scratch_.header.filters.temperature;
    ScoredToken best_token;
    shard_rows_.for_each_fragment(
        row_, [&](const ShardRange& range, const LogitFragment& fragment) {
          const GumbelNoise range_noise{{noise.offset + range.first_id, noise.mask}};
          const uint32_t score_bound = compute_score_bound(fragment, range_noise, temperature);
          ScoredToken fragment_token = find_gumbel_max(range.logits, row_, fragment, score_bound,
                                                       range_noise, temperature, {});
          if (fragment_token.id != kLastId) fragment_token.id += range.first_id;
          best_token.keep_higher_score(fragment_token);
        });
    best_token = reduce_block_max(best_token);
    if (threadIdx.x != 0 || best_token.score_ordinal == 0) return;
    const bool is_invalid = best_token.id == kLastId;
    scratch_.header.max_logit =
        is_invalid ? INFINITY : params_.logits.load_masked_logit(row_, best_token.id);
    if (!is_invalid)
      params_.get_keys(row_)[0] = make_sort_key(scratch_.header.max_logit, best_token.id);
  }

  // A candidate has a higher key than every token with more noise. Noise is independent of the
  // logits, so each octave has about one key above all keys of the octaves with more noise.
  __device__ __forceinline__ void write_candidates() {
    const GumbelNoise noise = scratch_.header.get_noise();
    if (!store_max_logit(reduce_block_max(initialize_octaves(noise)))) return;
    // The first attempt makes the bounds exact, so the second collects few keys even with ties.
#pragma unroll 1
    for (int attempt_index = 0; attempt_index < 2; ++attempt_index) {
      collect_octave_keys(noise);
      if (scratch_.key_count <= kRowThreads) break;
    }
    if (scratch_.key_count <= kRowThreads) remove_dominated_keys();
    if (scratch_.key_count <= static_cast<uint32_t>(params_.layout.width)) {
      return write_collected_keys(scratch_.key_count);
    }
    if (threadIdx.x == 0) scratch_.header.set_fault(params_.make_overflow_fault(row_));
  }

  // Returns this thread's highest key. That token and the thread's token with the highest noise
  // initialise the bounds of their octaves.
  __device__ __forceinline__ Key initialize_octaves(GumbelNoise noise) {
    Key max_key = 0;
    uint32_t min_hash = ~0u;
    float max_noise_logit = -INFINITY;
    shard_rows_.for_each_fragment(
        row_, [&](const ShardRange& range, const LogitFragment& fragment) {
          max_key = max(max_key, find_highest_key(range, fragment));
          fragment.for_each_logit([&](float logit, int i) {
            const uint32_t hash = noise.hash_token(range.first_id + fragment.get_id(i));
            if (hash < min_hash && logit > -INFINITY) min_hash = hash, max_noise_logit = logit;
          });
        });
    const auto raise_octave_bound = [&](uint32_t hash, uint32_t ordinal) {
      // atomicMax in shared memory is fast only for 32 bits.
      atomicMax(reinterpret_cast<uint32_t*>(&scratch_.octave_max_keys[__clz(hash)]) + 1, ordinal);
    };
    raise_octave_bound(noise.hash_token(get_key_id(max_key)), max_key >> 32);
    raise_octave_bound(min_hash, encode_ordinal(max_noise_logit));
    return max_key;
  }

  __device__ __forceinline__ void collect_octave_keys(GumbelNoise noise) {
    if (threadIdx.x < kOctaveCount) {
      Key max_key = make_sort_key(-FLT_MAX, kLastId);
      for (int octave_index = threadIdx.x + 1; octave_index < kOctaveCount; ++octave_index) {
        max_key = max(max_key, Key{scratch_.octave_max_keys[octave_index]});
      }
      scratch_.octave_min_keys[threadIdx.x] = max_key;
      scratch_.octave_min_logits[threadIdx.x] = get_key_logit(max_key);
    }
    clear_keys();
    shard_rows_.for_each_fragment(
        row_, [&](const ShardRange& range, const LogitFragment& fragment) {
          uint32_t token_mask = 0;
          fragment.for_each_logit([&](float logit, int i) {
            const int octave_index = __clz(noise.hash_token(range.first_id + fragment.get_id(i)));
            if (logit >= scratch_.octave_min_logits[octave_index]) token_mask |= 1u << i;
          });
          for (; token_mask; token_mask &= token_mask - 1) {
            const Key key = range.load_key(row_, fragment, __ffs(token_mask) - 1);
            const int octave_index = __clz(noise.hash_token(get_key_id(key)));
            if (key < scratch_.octave_min_keys[octave_index]) continue;
            append_key(key);
            unsigned long long& max_key = scratch_.octave_max_keys[octave_index];
            if (key > max_key) atomicMax(&max_key, static_cast<unsigned long long>(key));
          }
        });
    __syncthreads();
  }

  __device__ __forceinline__ void remove_dominated_keys() {
    const uint32_t key_count = scratch_.key_count;
    ScoredToken* const scored_tokens = reinterpret_cast<ScoredToken*>(scratch_.scored_tokens);
    Key key = threadIdx.x < key_count ? scratch_.keys[threadIdx.x] : 0;
    if (key) scored_tokens[threadIdx.x] = score_key(key, scratch_.header);
    __syncthreads();
    if (key) {
      const ScoredToken thread_token = scored_tokens[threadIdx.x];
      bool is_dominated = false;
#pragma unroll 4
      for (uint32_t i = 0; i < key_count; ++i) {
        is_dominated |= (scratch_.keys[i] > key) & has_higher_score(scored_tokens[i], thread_token);
      }
      if (is_dominated) key = 0;
    }
    clear_keys();
    if (key) append_key(key);
    __syncthreads();
  }

  const ShardSummaryParams& params_;
  const ShardRows& shard_rows_;
  const int64_t row_;
  Scratch& scratch_;
};

__global__ void __launch_bounds__(kRowThreads, 2)
    write_summaries(const __grid_constant__ ShardSummaryParams params,
                    const __grid_constant__ ShardRows shard_rows) {
  __shared__ Scratch scratch;
  if (threadIdx.x == 0) scratch.header = params.get_header(blockIdx.x);
  if (threadIdx.x < kOctaveCount) scratch.octave_max_keys[threadIdx.x] = 0;
  if (threadIdx.x < kMaxTopLogprobs) params.get_keys(blockIdx.x)[threadIdx.x] = 0;
  __syncthreads();
  SummaryWriter(params, shard_rows, scratch).write_summary();
  if (threadIdx.x == 0) *params.get_summary(blockIdx.x) = scratch.header;
}

}  // namespace

void launch_op(const ShardSummaryParams& params, const LaunchContext& context) {
  if (params.logits.get_row_count() == 0) return;
  enqueue_kernel(write_summaries, params.logits.get_row_count(), kRowThreads, context, params,
                 ShardRows::create(params.logits));
}

}  // namespace serveops::cuda
