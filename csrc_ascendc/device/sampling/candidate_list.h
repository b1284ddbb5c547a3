// The tokens that Gumbel-max can select under some top_p.
//
// Top-p keeps a prefix of the order "higher logit, then lower id". So a token can be selected only
// if no earlier token has a higher score. Sorted by descending score, each candidate precedes the
// previous candidate in that order, and the sample is the first candidate that top-p keeps.
#pragma once

#include "csrc_ascendc/device/memory/int_stream.h"
#include "csrc_ascendc/device/sampling/summaries.h"

namespace serveops::ascend {

struct ScoredToken {
  int32_t id;
  float logit;
  float score;  // (logit - the row's maximum) / temperature + noise.

  __aicore__ inline bool is_before(const ScoredToken& other) const {
    return logit > other.logit || (logit == other.logit && id < other.id);
  }

  __aicore__ inline bool is_dominated_by(const ScoredToken& other) const {
    return other.is_before(*this) && other.score >= score;
  }
};

struct CandidateList {
  const int32_t capacity;
  int32_t token_count = 0;
  // An upper bound on the scores of the candidates that did not fit.
  float omitted_score = kLowestFloat;
  ScoredToken tokens[kMaxCandidates + 1];

  // The count of candidates that top-p rejects is Poisson with mean -ln(top_p). The count reaches
  // `capacity` in under 1 row of 10,000 if top_p >= 0.01.
  __aicore__ inline explicit CandidateList(const Filters& filters)
      : capacity(filters.top_p == 1 || filters.top_k != 0 ? 1
                 : filters.top_p >= 0.8f                  ? 4
                 : filters.top_p >= 0.3f                  ? 8
                                                          : kMaxCandidates) {}

  __aicore__ inline void insert_token(const ScoredToken& token) {
    for (int32_t i = 0; i < token_count; ++i) {
      if (token.is_dominated_by(tokens[i])) return;
    }
    int32_t index = 0;
    for (int32_t i = 0; i < token_count; ++i) {
      if (!tokens[i].is_dominated_by(token)) tokens[index++] = tokens[i];
    }
    token_count = index + 1;
    for (; index > 0 && tokens[index - 1].score < token.score; --index) {
      tokens[index] = tokens[index - 1];
    }
    tokens[index] = token;
    if (token_count > capacity) record_omitted_score(tokens[--token_count].score);
  }

  __aicore__ inline void record_omitted_score(float score) {
    omitted_score = max_float(omitted_score, score);
  }

  // Writes the words of CandidateWord, for a list of the tiles before `end_tile`.
  __aicore__ inline void write_list(IntStream<int32_t>& output, int64_t end_tile) const {
    const int64_t header[kCandidateHeaderWords] = {end_tile, token_count,
                                                   get_float_bits(omitted_score)};
    for (const int64_t word : header) output.append_value(word);
    for (int32_t i = 0; i < token_count; ++i) {
      const int64_t words[] = {tokens[i].id, get_float_bits(tokens[i].logit),
                               get_float_bits(tokens[i].score)};
      for (const int64_t word : words) output.append_value(word);
    }
  }

  // Merges the lists that the cores of sample_candidates wrote for a row.
  __aicore__ inline void merge_lists(const RowSummary& summary) {
    for (int64_t tile = 0; tile < summary.layout.tile_count;) {
      int64_t offset = summary.layout.get_list_offset(summary.row, tile);
      tile = summary.read_word(offset + kEndTileWord);
      const int32_t list_size = summary.read_word(offset + kCandidateCountWord);
      if (list_size == 0) continue;
      record_omitted_score(summary.read_float_word(offset + kOmittedScoreWord));
      offset += kCandidateHeaderWords;
      for (int32_t i = 0; i < list_size; ++i, offset += 3) {
        const float score = summary.read_float_word(offset + 2);
        if (score < omitted_score) break;
        insert_token({summary.read_word(offset), summary.read_float_word(offset + 1), score});
      }
    }
  }
};

}  // namespace serveops::ascend
