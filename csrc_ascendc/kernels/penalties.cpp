// adjust_logits and apply_penalties_. The tiles of all rows are divided among the cores. The vector
// unit has no scatter, so the scalar unit updates the logits of the history's tokens.
#include "csrc_ascendc/arguments/sampling.h"
#include "csrc_ascendc/device/core/partition.h"
#include "csrc_ascendc/device/memory/element_writer.h"
#include "csrc_ascendc/device/sampling/occurrence_counter.h"
#include "csrc_ascendc/device/step/id_row.h"

namespace serveops::ascend {

// The members are documented in csrc_common/ops/sampling/penalties.h.
struct RowPenalties {
  int64_t request_index, prompt_len = 0, total_len = 0;
  float repetition = 1, frequency = 0, presence = 0;
  ErrorRecord error;

  __aicore__ inline RowPenalties(const PenaltyArgs& args, int64_t row) {
    request_index = read_request_index(args.map, row, error);
    if (request_index < 0) return;
    prompt_len = read_int(args.prompt_lens, request_index);
    total_len = read_int(args.total_lens, row);
    float settings[3];
    for (int32_t i = 0; i < 3; ++i) settings[i] = read_float(args.float_settings[i], request_index);
    repetition = settings[0], frequency = settings[1], presence = settings[2];
    error.check_value(is_in_range(total_len, args.token_ids.column_count + 1),
                      ErrorCode::kTotalLength, total_len);
    error.check_value(prompt_len >= 0 && prompt_len <= total_len, ErrorCode::kPromptLength,
                      prompt_len);
    error.check_float(repetition > 0 && is_finite(repetition), ErrorCode::kRepetition, repetition);
    error.check_float(is_finite(frequency), ErrorCode::kFrequency, frequency);
    error.check_float(is_finite(presence), ErrorCode::kPresence, presence);
  }

  __aicore__ inline bool is_identity() const {
    return repetition == 1 && (get_float_bits(frequency) | get_float_bits(presence)) == 0;
  }

  // `output_count` is the number of the token's occurrences in the output.
  __aicore__ inline float penalize_logit(float logit, int32_t output_count) const {
    if (!is_finite(logit)) return logit;
    const float scaled_logit =
        logit > 0 ? min_float(logit / repetition, kMaxFloat) : logit * repetition;
    if (output_count == 0) return scaled_logit;
    const float frequency_penalty = frequency * static_cast<float>(output_count);
    return min_float(scaled_logit - max_float(frequency_penalty + presence, kLowestFloat),
                     kMaxFloat);
  }
};

class PenaltyKernel {
 public:
  __aicore__ inline explicit PenaltyKernel(const PenaltyArgs& args)
      : args_(args),
        lane_count_(get_tile_capacity(args.logits, kPenaltyTileSize)),
        counter_(args, lane_count_),
        raw_logits_(allocate_tensor<uint8_t>(4 * lane_count_)),
        values_(allocate_tensor<float>(lane_count_)),
        reader_(/*is_int64=*/false),
        faults_(args.faults) {}

  // The core that has a row's first tile reports the row's errors.
  __aicore__ inline void process_tile(int64_t row, const PenaltyTile& tile) {
    RowPenalties penalties(args_, row);
    const bool is_in_place = args_.out.address == 0;
    const bool is_valid = penalties.request_index >= 0 && !penalties.error.has_error();
    if (is_valid && !penalties.is_identity() && tile.size > 0) {
      counter_.count_history(penalties.request_index, penalties.prompt_len, penalties.total_len,
                             tile);
    }
    const bool has_output =
        tile.size > 0 && (is_in_place ? counter_.has_occurrence() : penalties.request_index >= 0);
    if (has_output) load_tile(row, tile);
    if (is_valid) apply_rules(penalties, tile);
    if (tile.index == 0) penalties.error.report_error(faults_, row);
    if (!has_output) return;

    while (counter_.has_occurrence()) {
      const Occurrence occurrence = counter_.take_occurrence();
      const float penalized_logit =
          penalties.penalize_logit(values_.GetValue(occurrence.lane), occurrence.output_count);
      if (is_in_place) {
        replace_logit(row, tile, occurrence.lane, penalized_logit);
      } else {
        values_.SetValue(occurrence.lane, penalized_logit);
      }
    }
    store_tile(row, tile, is_in_place);
  }

 private:
  __aicore__ inline int64_t find_column(int64_t id) const {
    for (const IdRange& range : args_.ranges) {
      if (is_in_range(wrapping_sub(id, range.start), range.size))
        return id - range.start + range.offset;
    }
    return -1;
  }

  __aicore__ inline void apply_rules(RowPenalties& penalties, const PenaltyTile& tile) const {
    for (int64_t rule_index = 0; rule_index < args_.bias_sequences.sequence_count; ++rule_index) {
      const GmIdRow sequence =
          get_sequence(args_.bias_sequences, penalties.request_index, rule_index);
      const int64_t last_index = find_last_token(sequence, args_.bias_sequences.sequence_length);
      if (last_index < 0) continue;
      const int64_t last_id = sequence[last_index], lane = tile.find_lane(find_column(last_id));
      if (tile.index != 0 && lane < 0) continue;
      const float bias = read_float(args_.bias_values, penalties.request_index, rule_index);
      penalties.error.check_value(is_in_range(last_id, args_.id_limit), ErrorCode::kToken, last_id);
      penalties.error.check_float(bias < kInfinity, ErrorCode::kBias, bias);
      const bool is_active =
          lane >= 0 && bias < kInfinity &&
          (args_.bias_until.memory.address == 0 ||
           penalties.total_len < read_int(args_.bias_until, penalties.request_index, rule_index)) &&
          has_suffix(get_id_row(args_.token_ids, penalties.request_index), penalties.total_len,
                     sequence, last_index);
      if (!is_active) continue;

      const float logit = values_.GetValue(lane);
      const float biased_logit = is_finite(logit) ? min_float(logit + bias, kMaxFloat) : logit;
      values_.SetValue(lane, bias == -kInfinity ? bias : biased_logit);
    }
  }

  // Leaves `raw_logits_` and `values_` synchronised for the scalar unit.
  __aicore__ inline void load_tile(int64_t row, const PenaltyTile& tile) const {
    const GmTable& logits = args_.logits.table;
    sync_pipes<HardEvent::MTE3_V>();
    sync_pipes<HardEvent::S_V>();
    if (args_.is_interleaved) {
      sync_pipes<HardEvent::V_MTE2>();
      tile.copy_runs<false>(raw_logits_,
                            slice_global_array(logits.memory, get_element_index(logits, row)),
                            logits.memory.item_bytes);
      sync_pipes<HardEvent::MTE2_V>();
    } else {
      reader_.read_row(raw_logits_, logits, row, tile.get_column(0), tile.size);
    }
    convert_to_float32(values_, raw_logits_, args_.logits, tile.size);
    sync_pipes<HardEvent::V_S>();
  }

  // Only penalised logits are converted back from float32, so the others keep their bits.
  __aicore__ inline void replace_logit(int64_t row, const PenaltyTile& tile, uint32_t lane,
                                       float logit) {
    const FloatFormat format = get_float_format(args_.logits);
    uint64_t bits = get_float_bits(logit);
    if (format.total_bits == 16) bits = format.convert_bits(bits, get_float32_format());
    if (bits == format.get_infinity_bits() && is_finite(logit)) --bits;
    if (args_.logits.table.column_stride != 1) {
      writer_.write_element(args_.logits.table, row, tile.get_column(lane),
                            static_cast<int64_t>(bits));
    } else if (format.total_bits == 16) {
      view_tensor_as<uint16_t>(raw_logits_).SetValue(lane, static_cast<uint16_t>(bits));
    } else {
      view_tensor_as<uint32_t>(raw_logits_).SetValue(lane, static_cast<uint32_t>(bits));
    }
  }

  __aicore__ inline void store_tile(int64_t row, const PenaltyTile& tile, bool is_in_place) const {
    const GmTable& logits = args_.logits.table;
    if (is_in_place && logits.column_stride != 1) return;
    sync_pipes<HardEvent::S_MTE3>();
    sync_pipes<HardEvent::V_MTE3>();
    const GmArray& output = is_in_place ? logits.memory : args_.out;
    tile.copy_runs<true>(
        is_in_place ? raw_logits_ : view_tensor_as<uint8_t>(values_),
        slice_global_array(output, row * (is_in_place ? logits.row_stride : logits.column_count)),
        output.item_bytes);
  }

  const PenaltyArgs& args_;
  const int64_t lane_count_;
  OccurrenceCounter counter_;
  const ByteTensor raw_logits_;
  const FloatTensor values_;
  const StridedReader reader_;
  FaultLog faults_;
  ElementWriter writer_;
};

}  // namespace serveops::ascend

extern "C" __global__ __aicore__ void serveops_penalties(PenaltyArgs args) {
  KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
  using namespace serveops::ascend;
  AscendC::TPipe pipe;
  PenaltyKernel kernel(args);
  const int64_t column_count = args.logits.table.column_count,
                tile_count = count_penalty_tiles(column_count);
  const Range core_tiles = get_core_range(args.map.batch_size * tile_count);
  for (int64_t flat_tile = core_tiles.begin; flat_tile < core_tiles.end; ++flat_tile) {
    kernel.process_tile(flat_tile / tile_count, PenaltyTile(flat_tile % tile_count, column_count,
                                                            args.is_interleaved != 0));
  }
}
