"""Rejects a write that eager mode would share between two tensors which a graph has separated.

A slice or a reshape is a view in eager mode, but a graph returns a copy of it. Under SOT that
happens to each view that is live across a graph break. A later write to the copy would not reach
its base, and a write to the base would leave the copy stale. The graph that made the copy need
not contain a serveops op, so every graph's outputs are tracked.
"""

import os
import sys
import threading
import weakref
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from serveops.backends.paddle.static_graph import activation
from serveops.backends.paddle.tracing_attributes import make_value_error

_NATIVE_MODULE = "serveops.backends.paddle.native"


class _TrackedTensor:
    """The memory of a graph's input or output."""

    def __init__(self, tensor: Any, is_input: bool) -> None:
        # Holding `memory` keeps its address from being reused while it is tracked.
        self.memory = tensor.detach()
        self.reference = weakref.ref(tensor)
        # A view keeps its base alive in eager mode, so an input lives as long as its copies.
        self.input = tensor if is_input else None

    def is_alive(self) -> bool:
        if self.reference() is not None:
            return True
        # An eager view can outlive the Python object. Tracking alone never builds the library.
        extension = getattr(sys.modules.get(_NATIVE_MODULE), "extension", None)
        return extension is not None and extension.count_memory_owners(self.memory) > 1


class _SotCall(threading.local):
    """The outermost SOT call that this thread last ran a graph in."""

    def __init__(self) -> None:
        self.key: object | None = None
        # Tensors that share memory in eager mode only.
        self.pairs: list[tuple[_TrackedTensor, _TrackedTensor]] = []

    def refresh_pairs(self) -> None:
        """Removes the pairs of an earlier SOT call, and each pair with a freed tensor."""
        key = _find_sot_call_key()
        pairs = self.pairs if key is self.key else []
        self.key, self.pairs = (
            key,
            [pair for pair in pairs if all(tracked_tensor.is_alive() for tracked_tensor in pair)],
        )


_sot_call = _SotCall()
# Outputs that are views of an input in eager mode, by address. Kept after the call.
_input_copies = weakref.WeakValueDictionary[int, Any]()
# The result of `find_aliased_outputs` for each graph.
_aliased_outputs = weakref.WeakKeyDictionary[Any, list[tuple[int, int]]]()


def start_tracking(paddle: ModuleType) -> None:
    with activation.record_failure("monitoring graph outputs"):
        from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

        activation.monitor_returns(PartialProgramLayer.call_run_impl_with_hook, _track_outputs)
        # When SOT runs an op eagerly, it would otherwise translate the op's Python code.
        paddle.base.core.eval_frame_skip_file_prefix((f"{Path(__file__).parents[3]}{os.sep}",))


def _track_outputs(outputs: list[Any]) -> None:
    # Above this frame are activation's dispatcher and then the monitored method.
    arguments = sys._getframe(2).f_locals
    with activation.record_failure("tracking graph outputs"):
        layer = arguments["self"]
        if (index_pairs := _aliased_outputs.get(layer)) is None:
            analysis = activation.import_without_sot(f"{__package__}.buffer_analysis")
            index_pairs = _aliased_outputs[layer] = analysis.find_aliased_outputs(layer)
        if index_pairs:
            _record_pairs([*arguments["inputs"], *arguments["parameters"]], outputs, index_pairs)


def _record_pairs(
    inputs: list[Any], outputs: list[Any], index_pairs: list[tuple[int, int]]
) -> None:
    tensors = [*inputs, *outputs]
    # One record for each allocation, since two would count as each other's owners.
    tracked_by_address: dict[int, _TrackedTensor] = {}

    def track_tensor(index: int) -> _TrackedTensor:
        address = tensors[index].data_ptr()
        if address not in tracked_by_address:
            tracked_by_address[address] = _TrackedTensor(
                tensors[index], is_input=index < len(inputs)
            )
        return tracked_by_address[address]

    _sot_call.refresh_pairs()
    for output_index, alias_index in index_pairs:
        output, alias = tensors[output_index], tensors[alias_index]
        if not (output.size and alias.size) or output.data_ptr() == alias.data_ptr():
            continue
        if alias_index < len(inputs):
            _input_copies[output.data_ptr()] = output
        if _sot_call.key is not None:
            _sot_call.pairs.append((track_tensor(output_index), track_tensor(alias_index)))


def _find_sot_call_key() -> object | None:
    """Returns an object that identifies the outermost running SOT call, or None."""
    frame: FrameType | None = sys._getframe()
    key = None
    while frame is not None:
        if frame.f_code.co_name == "_perform_call":
            key = frame.f_locals.get("traced_fun", key)
        frame = frame.f_back
    return key


def is_check_needed() -> bool:
    return bool(_sot_call.pairs or _input_copies or activation.failures)


def check_write(label: str, tensor: Any) -> None:
    """Raises if a write to `tensor` would miss a tensor that shares its memory in eager mode.

    `label` is "<op>: <parameter>". A function's results are snapshots once it has returned, so
    from then on only a write to the copy of an input is an error.
    """
    extension = sys.modules[_NATIVE_MODULE].extension
    _sot_call.refresh_pairs()
    if _sot_call.key is not None:
        activation.raise_recorded_failure()
    separated_tensors = [
        tracked_tensor.memory for pair in _sot_call.pairs for tracked_tensor in pair
    ]
    if (copy := _input_copies.get(extension.get_allocation_address(tensor))) is not None:
        separated_tensors.append(copy)
    if extension.find_overlap(tensor, separated_tensors) is not None:
        raise make_value_error(
            f"{label}, of shape {list(tensor.shape)}, shares memory with another tensor in eager "
            "mode, but a Paddle graph has returned a copy in place of the view, so the write would "
            "reach only one of them; take the view after the graph break or outside to_static, or "
            "clone() it"
        )
