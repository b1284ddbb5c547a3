// TPipe, its buffers and queues, and the events that order one pipe after another.
#pragma once

#include <deque>
#include <vector>

#include "tensors.h"

enum pipe_t { PIPE_V = model::kVector, PIPE_MTE2 = model::kCopyIn, PIPE_MTE3 = model::kCopyOut };

namespace model {

constexpr int encode_pipe_pair(Pipe source_pipe, Pipe target_pipe) {
  return source_pipe * kPipeCount + target_pipe;
}

// An event that a queue holds from its SetFlag to its WaitFlag.
class QueueEvent {
 public:
  void signal_event(Pipe source_pipe, Pipe target_pipe) {
    event_id_ = find_free_event(source_pipe, target_pipe);
    reserve_event(source_pipe, target_pipe, event_id_, true);
    set_flag(source_pipe, target_pipe, event_id_);
  }

  void wait_for_event(Pipe source_pipe, Pipe target_pipe) {
    if (event_id_ < 0) return;
    wait_flag(source_pipe, target_pipe, event_id_);
    reserve_event(source_pipe, target_pipe, event_id_, false);
    event_id_ = -1;
  }

 private:
  int event_id_ = -1;
};

}  // namespace model

namespace AscendC {

enum class TPosition { GM, VECIN, VECOUT, VECCALC };

enum class HardEvent {
  S_V = model::encode_pipe_pair(model::kScalar, model::kVector),
  V_S = model::encode_pipe_pair(model::kVector, model::kScalar),
  S_MTE3 = model::encode_pipe_pair(model::kScalar, model::kCopyOut),
  MTE3_S = model::encode_pipe_pair(model::kCopyOut, model::kScalar),
  MTE2_V = model::encode_pipe_pair(model::kCopyIn, model::kVector),
  V_MTE2 = model::encode_pipe_pair(model::kVector, model::kCopyIn),
  MTE2_S = model::encode_pipe_pair(model::kCopyIn, model::kScalar),
  MTE3_MTE2 = model::encode_pipe_pair(model::kCopyOut, model::kCopyIn),
  V_MTE3 = model::encode_pipe_pair(model::kVector, model::kCopyOut),
  MTE3_V = model::encode_pipe_pair(model::kCopyOut, model::kVector),
};

using TEventID = int8_t;

template <HardEvent kEvent>
void SetFlag(int32_t id) {
  model::set_flag(model::Pipe(int(kEvent) / model::kPipeCount),
                  model::Pipe(int(kEvent) % model::kPipeCount), id);
}

template <HardEvent kEvent>
void WaitFlag(int32_t id) {
  model::wait_flag(model::Pipe(int(kEvent) / model::kPipeCount),
                   model::Pipe(int(kEvent) % model::kPipeCount), id);
}

template <pipe_t kPipe>
void PipeBarrier() {
  model::apply_barrier(model::Pipe(kPipe));
}

template <TPosition kPosition>
class TBuf {
 public:
  template <class T>
  LocalTensor<T> Get() {
    model::require_rule(buffer_index_ >= 0, "TBuf::Get: buffer_ must be set by InitBuffer, got {}",
                        buffer_index_);
    return {model::lease_buffer(buffer_index_)};
  }

 private:
  friend class TPipe;
  int buffer_index_ = -1;
};

// A queue synchronises only the pipes kProducer and kConsumer.
template <TPosition kFrom, TPosition kTo, int32_t kDepth>
class TQueBind {
  static constexpr model::Pipe kProducer =
      kFrom == TPosition::VECOUT ? model::kVector : model::kCopyIn;
  static constexpr model::Pipe kConsumer =
      kTo == TPosition::VECIN ? model::kVector : model::kCopyOut;

 public:
  template <class T>
  LocalTensor<T> AllocTensor() {
    model::require_rule(!slots_.empty(),
                        "AllocTensor: the queue must be initialised by InitBuffer, got 0 buffers");
    for (size_t attempt = 0; attempt < slots_.size(); ++attempt) {
      Slot& slot = slots_[next_slot_++ % slots_.size()];
      if (slot.is_allocated) continue;
      slot.is_allocated = true;
      slot.event.wait_for_event(kConsumer, kProducer);
      const model::Span span = model::lease_buffer(slot.buffer);
      model::mark_span_uninitialised(span);
      return {span};
    }
    model::throw_violation("AllocTensor: the queue must have a free buffer, got all {} allocated",
                           slots_.size());
  }

  template <class T>
  void EnQue(const LocalTensor<T>& tensor) {
    model::require_rule(enqueued_slots_.size() < kDepth,
                        "EnQue: the queue must hold fewer than kDepth ({}) tensors, got {}", kDepth,
                        enqueued_slots_.size());
    enqueued_slots_.push_back(&reclaim_slot(tensor.span));
    enqueued_slots_.back()->event.signal_event(kProducer, kConsumer);
  }

  template <class T>
  LocalTensor<T> DeQue() {
    model::require_rule(!enqueued_slots_.empty(),
                        "DeQue: the queue must hold an enqueued tensor, got 0");
    Slot& slot = *enqueued_slots_.front();
    enqueued_slots_.pop_front();
    slot.event.wait_for_event(kProducer, kConsumer);
    return {model::lease_buffer(slot.buffer)};
  }

  template <class T>
  void FreeTensor(LocalTensor<T>& tensor) {
    Slot& slot = reclaim_slot(tensor.span);
    slot.is_allocated = false;
    slot.event.signal_event(kConsumer, kProducer);
  }

 private:
  friend class TPipe;

  struct Slot {
    int buffer;
    bool is_allocated = false;
    model::QueueEvent event{};
  };

  Slot& reclaim_slot(const model::Span& span) {
    for (Slot& slot : slots_) {
      if (slot.buffer != span.buffer || span.offset != 0) continue;
      model::end_lease(span);
      return slot;
    }
    model::throw_violation(
        "EnQue, FreeTensor: tensor must start at a buffer of this queue, got offset {} of buffer "
        "{}",
        span.offset, span.buffer);
  }

  std::vector<Slot> slots_;
  std::deque<Slot*> enqueued_slots_;
  size_t next_slot_ = 0;
};

template <TPosition kPosition, int32_t kDepth>
class TQue : public TQueBind<kPosition == TPosition::VECIN ? TPosition::GM : kPosition,
                             kPosition == TPosition::VECIN ? kPosition : TPosition::GM, kDepth> {
  static_assert(kPosition == TPosition::VECIN || kPosition == TPosition::VECOUT);
};

class TPipe {
 public:
  TPipe() {
    model::open_pipe();
    current = this;
  }
  TPipe(const TPipe&) = delete;
  ~TPipe() {
    model::close_pipe();
    current = nullptr;
  }

  static inline TPipe* current = nullptr;

  template <TPosition kFrom, TPosition kTo, int32_t kDepth>
  void InitBuffer(TQueBind<kFrom, kTo, kDepth>& queue, uint8_t buffer_count, uint32_t bytes) {
    model::require_rule(queue.slots_.empty(),
                        "InitBuffer: queue must be uninitialised, got a queue of {} buffers",
                        queue.slots_.size());
    if (kFrom != TPosition::GM) model::reserve_queue_buffers(int(kFrom), buffer_count);
    if (kTo != TPosition::GM) model::reserve_queue_buffers(int(kTo), buffer_count);
    while (buffer_count--) queue.slots_.push_back({model::add_buffer(bytes)});
  }

  template <TPosition kPosition>
  void InitBuffer(TBuf<kPosition>& buffer, uint32_t bytes) {
    model::require_rule(buffer.buffer_index_ < 0,
                        "InitBuffer: buffer must be uninitialised, got buffer {}",
                        buffer.buffer_index_);
    buffer.buffer_index_ = model::add_buffer(bytes);
  }

  TEventID FetchEventID(HardEvent event) {
    return model::find_free_event(model::Pipe(int(event) / model::kPipeCount),
                                  model::Pipe(int(event) % model::kPipeCount));
  }
};

}  // namespace AscendC

inline AscendC::TPipe* GetTPipePtr() {
  model::require_rule(AscendC::TPipe::current != nullptr,
                      "GetTPipePtr: TPipe::current must be a TPipe instance, got nullptr");
  return AscendC::TPipe::current;
}
