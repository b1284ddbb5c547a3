// An engine's state: tables of integers with a row for each request slot, accessed in place.
#pragma once

#include "csrc_common/core/host.h"
#include "csrc_common/ops/step/slot_rules.h"

namespace serveops {

// A strided matrix of int32 or int64. A value for each slot is a matrix of one column.
struct SlotTable {
  char* data = nullptr;  // May be null for a table that is empty or omitted.
  int64_t column_count = 0, row_stride = 0, column_stride = 0;
  int is_int64 = 0;  // 0 or 1, since it is used as a shift and as an offset.

  static SlotTable create(const Argument& table) {
    if (!table) return {};
    const bool is_matrix = table.rank == 2;
    return {table.data, is_matrix ? table.sizes[1] : 1, table.rank ? table.get_stride(0) : 0,
            is_matrix ? table.get_stride(1) : 0, table.item_bytes == 8};
  }

  // Returns the address of an element's low 32 bits.
  SERVEOPS_INLINE int32_t* get_low_word(int64_t slot, int64_t column) const {
    return reinterpret_cast<int32_t*>(data) +
           ((slot * row_stride + column * column_stride) << is_int64);
  }

  SERVEOPS_INLINE int64_t get_value(int64_t slot, int64_t column = 0) const {
    const int32_t* low_word = get_low_word(slot, column);
#ifdef __CUDA_ARCH__
    // Two loads and no branch, so that a thread can have several elements in flight.
    const uint32_t high_word = low_word[is_int64] >> (is_int64 ? 0 : 31);
    return static_cast<uint64_t>(high_word) << 32 | static_cast<uint32_t>(*low_word);
#else
    return is_int64 ? *reinterpret_cast<const int64_t*>(low_word) : *low_word;
#endif
  }

  SERVEOPS_INLINE void set_value(int64_t slot, int64_t column, int64_t value) const {
    if (is_int64) {
      *reinterpret_cast<int64_t*>(get_low_word(slot, column)) = value;
    } else {
      *get_low_word(slot, column) = static_cast<int32_t>(value);
    }
  }
};

// One slot's row of a table, as a `Row` of sequences.h.
struct SlotRow {
  const SlotTable& table;
  int64_t slot;

  SERVEOPS_INLINE int64_t operator[](int64_t column) const { return table.get_value(slot, column); }
};

struct StepState {
  int64_t slot_count;
  SlotTable token_ids, computed_lens, total_lens;

  SERVEOPS_INLINE int64_t get_row_length() const { return token_ids.column_count; }
};

SERVEOPS_INLINE Fault make_slot_fault(Op op, int64_t slot, const SlotError& error) {
  return error ? Fault::create(op, error.code, slot, error.invalid_value) : Fault{};
}

template <class Host>
Argument view_slot_values(Host& host, const char* name, const Tensor<Host>& tensor) {
  return host.view_tensor(name, tensor).expect_per_row_ints();
}

// The three arguments that every op of the step begins with.
struct StateArguments {
  Argument token_ids, computed_lens, total_lens;

  template <class Host>
  StateArguments(Host& host, const Tensor<Host>& token_ids_tensor,
                 const Tensor<Host>& computed_lens_tensor, const Tensor<Host>& total_lens_tensor)
      : token_ids(host.view_tensor("token_ids", token_ids_tensor)
                      .expect_ints()
                      .expect_rank(2, 2, "[R, L]")),
        computed_lens(view_slot_values(host, "computed_lens", computed_lens_tensor)),
        total_lens(view_slot_values(host, "total_lens", total_lens_tensor)) {}

  StepState create_state() const {
    if (max_int64(token_ids.sizes[0], token_ids.sizes[1]) > kMaxInt32) {
      token_ids.reject_shape("fewer than 2^31 rows and columns");
    }
    computed_lens.expect_row_count(token_ids.sizes[0]);
    total_lens.expect_row_count(token_ids.sizes[0]);
    return {token_ids.sizes[0], SlotTable::create(token_ids), SlotTable::create(computed_lens),
            SlotTable::create(total_lens)};
  }
};

}  // namespace serveops
