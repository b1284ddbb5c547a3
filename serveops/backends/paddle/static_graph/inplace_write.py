"""Appends an in-place write to a Paddle graph.

An in-place op's output is a new value for its operand's memory. Paddle treats the two as separate
tensors, and may reuse the memory of one after its last read while the other is still needed. So
the user's code only ever holds one of them.

A slice or a reshape is a view in eager mode but a copy in a graph, so a write to it is copied back.
A label is "<op>: <parameter>".
"""

from typing import Any

import paddle
from paddle._C_ops import set_value_, set_value_with_tensor_
from paddle.pir import Operation, Value

from serveops.backends.paddle.static_graph.activation import WRITES_ATTRIBUTE
from serveops.backends.paddle.static_graph.alias_analysis import (
    are_slices_disjoint,
    find_aliases,
    find_origin,
    find_users,
    find_view_op,
    is_empty_write,
    is_forwarded_view,
    is_strided_slice,
    is_view_op,
)
from serveops.backends.paddle.tracing_attributes import make_value_error

INPUT_OPS = ("pd_op.data", "builtin.parameter")

_SLICE_OPS = ("pd_op.slice", "pd_op.strided_slice")
_RESHAPE_OPS = ("pd_op.reshape", "pd_op.squeeze", "pd_op.unsqueeze", "pd_op.flatten")


def create_alias(value: Value) -> Value:
    """Returns a new value for the same memory, from a write of no elements."""
    return set_value_(value, [0], [0], [1], [0], [], [], [1], [0])


def make_dependency_arguments(source: Value, value: Value) -> tuple[Any, ...]:
    """Returns arguments for a `set_value_with_tensor` of no elements that depends on `source`."""
    return value, paddle.numel(source).astype(value.dtype), [0], [0], [1], [0], [], []


def prepare_write(label: str, target: Value) -> Value:
    """Returns the operand for the op that writes `target`, ordered after its aliases' reads."""
    view = target
    while op := find_view_op(view):
        _check_view_op(label, op)
        view = op.operand_source(0)
    source_op = find_origin(view).get_defining_op()
    if source_op and source_op.name() == "builtin.split":
        # Paddle merges equal ops that return lists, even if an element of one is written.
        list_op = source_op.operand_source(0).get_defining_op()
        raise make_value_error(
            f"{label} must not be an element of a list result in a Paddle graph, got one made by "
            f"{list_op.name().removeprefix('pd_op.')}; write to its clone() instead"
        )
    if is_forwarded_view(view):
        raise make_value_error(
            f"{label} may be a view that a branch, a loop or detach() has forwarded, which a "
            "Paddle graph cannot write back; take the view at the call, or write to a clone()"
        )
    _order_after_aliases(label, target)
    # `to_static` rejects any other in-place op on a view.
    return create_alias(target) if find_view_op(target) else target


def _check_view_op(label: str, op: Operation) -> None:
    """Raises unless a write to the view that `op` takes can be copied back to its base."""
    if op.name() not in _SLICE_OPS + _RESHAPE_OPS:
        raise make_value_error(
            f"{label} must be a tensor, a slice or a reshape in a Paddle graph, got a view "
            f"made by {op.name().removeprefix('pd_op.')}; write to its clone() instead"
        )
    if op.name() in _SLICE_OPS and is_strided_slice(op):
        # A graph drops `contiguous()`, so it cannot distinguish this view from a copy of it.
        raise make_value_error(
            f"{label} must be contiguous on Paddle, got a strided slice; in a graph, make the "
            "copy with clone(), since contiguous() does nothing there"
        )
    other_views = [
        user for user in find_users(op.operand_source(0)) if is_view_op(user) and user != op
    ]
    if not all(are_slices_disjoint(other_view, op) for other_view in other_views):
        raise make_value_error(
            f"{label} is a view of a tensor with an earlier view, which a Paddle graph would "
            "not update; use one view for both, or take the earlier one from a clone()"
        )


def finish_write(label: str, target: Value, written_value: Value) -> None:
    """Propagates `written_value`, the op's output for `target`, to its aliases and base."""
    _order_aliases_after(label, target, written_value)
    source_op = find_origin(target).get_defining_op()
    block = written_value.get_defining_op().get_parent_block()
    # Inputs and parameters must keep their values, and no value is valid outside its block.
    if source_op and source_op.name() not in INPUT_OPS and source_op.get_parent_block() == block:
        # Rebinds the Python object for every reference, so that backward reaches the op.
        target.value_assign(written_value)
    while op := find_view_op(target):
        base, *bounds = op.operands_source()
        if op.name() == "pd_op.slice":
            axes, dropped_axes = op.attrs()["axes"], op.attrs()["decrease_axis"]
            region: tuple[Any, ...] = *bounds, [1] * len(axes), axes, dropped_axes, []
        else:
            written_value = paddle.assign(written_value).reshape(paddle.shape(base))
            region = [], [], [], [], [], []
        _order_after_aliases(label, base)
        # If the view is from another block, only `written_value` orders the next op after this one.
        written_value = _append_set_value(label, base, written_value, *region)
        # The next write to the view must wait for this copy, which reads another version of it.
        _append_set_value(label, *make_dependency_arguments(written_value, target))
        _order_aliases_after(label, base, written_value)
        target = base


def _find_held_aliases(target: Value) -> list[Value]:
    """Returns the versions of `target`'s aliases that the user's code may hold.

    Paddle orders a write only against the reads of the same version.
    """
    return [version for version in find_aliases(target) if not _is_internal_version(version)]


def _is_internal_version(value: Value) -> bool:
    op = value.get_defining_op()
    if op is None or op.name().startswith("custom_op."):
        return False
    return is_empty_write(op) or op.has_attr(WRITES_ATTRIBUTE)


def _order_after_aliases(label: str, target: Value) -> None:
    """Makes the next write to `target` wait for the earlier reads of its aliases."""
    for alias in _find_held_aliases(target):
        _append_set_value(label, *make_dependency_arguments(create_alias(alias), target))


def _order_aliases_after(label: str, target: Value, written_value: Value) -> None:
    """Makes the later reads of `target`'s aliases wait for `written_value`."""
    for alias in _find_held_aliases(target):
        _append_set_value(label, *make_dependency_arguments(written_value, alias))


def _append_set_value(label: str, *arguments: Any) -> Value:
    written_value = set_value_with_tensor_(*arguments)
    written_value.get_defining_op().set_str_array_attr(WRITES_ATTRIBUTE, [label])
    return written_value
