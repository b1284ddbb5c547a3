"""Finds the values of a graph under construction that share memory in eager mode."""

from collections.abc import Iterator

import paddle
from paddle.autograd.backward_utils import ValueSet
from paddle.base.framework import stride_ops
from paddle.base.libpaddle.pir import get_op_inplace_info, get_used_external_value
from paddle.pir import Block, Operation, Value, get_current_insertion_point

# Ops whose results may be their operands' memory, without Paddle ordering the uses of the two.
_FORWARDING_OPS = ("pd_op.share_data_", "pd_op.if", "pd_op.while")
# Paddle lists index_select and split, which copy in eager mode too.
_VIEW_OPS = {*stride_ops, "pd_op.as_complex"} - {"pd_op.index_select", "pd_op.split"}


def is_view_op(op: Operation) -> bool:
    """Whether `op` copies in a graph, but returns its operand's memory in eager mode."""
    if op.name() == "pd_op.memcpy":  # `cpu()` or `cuda()`. Place type 0 is the CPU.
        return (op.attrs()["dst_place_type"] == 0) == (paddle.get_device() == "cpu")
    return op.name() in _VIEW_OPS


def get_written_operands(op: Operation) -> dict[int, Value]:
    """Returns the operands that `op` writes, by the index of the result that replaces each."""
    # `detach` creates share_data_, whose result is a separate variable when the graph runs.
    if not op.name().endswith("_") or op.name() == "pd_op.share_data_":
        return {}
    operand_indices = get_op_inplace_info(op)
    return {index: op.operand_source(operand_indices[index]) for index in sorted(operand_indices)}


def find_origin(value: Value) -> Value:
    """Returns the value that `value`'s memory had before any in-place op."""
    op = value.get_defining_op()
    operand = get_written_operands(op).get(value.index()) if op else None
    return value if operand is None else find_origin(operand)


def iterate_versions(value: Value) -> Iterator[Value]:
    """Yields `value`, and each value that in-place ops have derived from it."""
    yield value
    for op in value.all_used_ops():
        for index, operand in get_written_operands(op).items():
            if operand.is_same(value):
                yield from iterate_versions(op.result(index))


def find_users(value: Value) -> list[Operation]:
    """Returns the ops that use any version of `value`."""
    return [op for version in iterate_versions(find_origin(value)) for op in version.all_used_ops()]


def find_view_op(value: Value) -> Operation | None:
    """Returns the op that made `value`, if `value` is a view in eager mode."""
    op = find_origin(value).get_defining_op()
    if op and op.name() == "builtin.split":  # Unpacks the results of unbind.
        op = op.operand_source(0).get_defining_op()
    return op if op and is_view_op(op) else None


def find_source_aliases(value: Value) -> list[Value]:
    """Returns the earlier values that `_FORWARDING_OPS` may have forwarded to `value`."""
    value = find_origin(value)
    op = value.get_defining_op()
    if not op or op.name() not in _FORWARDING_OPS:
        return []
    if op.name() == "pd_op.if":
        external_values = ValueSet(map(find_origin, get_used_external_value(op)))
        yielded_values = map(find_origin, _get_yielded_values(op, value.index()))
        sources = [source for source in yielded_values if source in external_values]
    else:
        sources = [op.operand_source(value.index() + 1 if op.name() == "pd_op.while" else 0)]
    return [alias for source in sources for alias in (source, *find_source_aliases(source))]


def _get_yielded_values(branch: Operation, index: int) -> list[Value]:
    return [block.back().operand_source(index) for block in branch.blocks()]


def _find_derived_aliases(value: Value) -> Iterator[Value]:
    """The inverse of `find_source_aliases`, over the ops that exist so far."""
    for user in find_users(value):
        op = user.get_parent_block().parent_op if user.name() == "cf.yield" else user
        for result in op.results() if op.name() in _FORWARDING_OPS else ():
            if find_origin(value) in ValueSet(map(find_origin, find_source_aliases(result))):
                yield from (result, *_find_derived_aliases(result))


def _get_open_blocks() -> list[Block]:
    """Returns the block of the insertion point and its ancestors. The global block is last."""
    blocks = [get_current_insertion_point().block()]
    while (op := blocks[-1].parent_op).name() != "builtin.module":
        blocks.append(op.get_parent_block())
    return blocks


def find_aliases(value: Value) -> list[Value]:
    """Returns each version in scope of the other values that may have `value`'s memory."""
    open_blocks = _get_open_blocks()
    unfinished_ops = [block.parent_op for block in open_blocks]

    def is_in_scope(version: Value) -> bool:
        op = version.get_defining_op()
        return op is None or (op.get_parent_block() in open_blocks and op not in unfinished_ops)

    sources = find_source_aliases(value)
    derived_aliases = [
        alias for source in (value, *sources) for alias in _find_derived_aliases(source)
    ]
    aliases: list[Value] = []
    visited_origins = ValueSet([find_origin(value)])
    for origin in map(find_origin, sources + derived_aliases):
        if origin not in visited_origins:
            visited_origins.add(origin)
            aliases += filter(is_in_scope, iterate_versions(origin))
    return aliases


def _find_loop_initializers(value: Value) -> list[Value]:
    """Returns the initial value of `value` if it is a variable of an open loop."""
    for block in _get_open_blocks()[:-1]:
        for index, argument in enumerate(block.args()):
            if argument.is_same(find_origin(value)):
                return [block.parent_op.operand_source(index + 1)]
    return []


def is_forwarded_view(value: Value) -> bool:
    """Whether `_FORWARDING_OPS` may have put a view in `value`, which hides the view's base."""
    value = find_origin(value)
    op, sources = value.get_defining_op(), _find_loop_initializers(value)
    if op and op.name() == "pd_op.if":
        sources = _get_yielded_values(op, value.index())
    elif op and op.name() in _FORWARDING_OPS:
        sources = find_source_aliases(value)
    return any(find_view_op(source) or is_forwarded_view(source) for source in sources)


def is_strided_slice(op: Operation) -> bool:
    """Whether the slice that `op` takes may be non-contiguous. An unknown size is -1."""
    if op.name() == "pd_op.strided_slice":
        return True
    base_shape, result_sizes = op.operand_source(0).shape, iter(op.result(0).shape)
    dropped_axes = op.attrs()["decrease_axis"]
    shape = [1 if axis in dropped_axes else next(result_sizes) for axis in range(len(base_shape))]
    narrowed_axes = [
        axis for axis in op.attrs()["axes"] if shape[axis] < 0 or shape[axis] != base_shape[axis]
    ]
    return any(size != 1 for size in shape[: max(narrowed_axes, default=0)])


def are_slices_disjoint(first_slice: Operation, second_slice: Operation) -> bool:
    """Whether two views of one tensor are slices with constant bounds and no common element."""
    first_ranges = _get_constant_ranges(first_slice)
    second_ranges = _get_constant_ranges(second_slice)
    return any(
        first_ranges[axis].stop <= second_ranges[axis].start
        or second_ranges[axis].stop <= first_ranges[axis].start
        for axis in first_ranges.keys() & second_ranges.keys()
    )


def is_empty_write(op: Operation) -> bool:
    """Whether `op` is a `set_value_` of no elements, which only creates a new version."""
    ranges = _get_constant_ranges(op).values() if op.name() == "pd_op.set_value_" else ()
    return any(bounds.start == bounds.stop for bounds in ranges)


def _get_constant_ranges(op: Operation) -> dict[int, range]:
    """Returns the bounds of a slice or a `set_value_` by axis, if they are constants >= 0."""
    if op.name() not in ("pd_op.slice", "pd_op.set_value_"):
        return {}
    bound_ops = [bound.get_defining_op() for bound in op.operands_source()[1:3]]
    if not all(bound and bound.name() == "pd_op.full_int_array" for bound in bound_ops):
        return {}
    bounds = zip(op.attrs()["axes"], *(bound.attrs()["value"] for bound in bound_ops), strict=True)
    return {axis: range(start, end) for axis, start, end in bounds if min(start, end) >= 0}
