"""Passes that stop Paddle from losing in-place writes when it optimises, saves or runs a graph.

Paddle has no hook for them, so `install_passes` wraps two of its private functions. The wrappers
leave a graph without serveops writes unchanged.
"""

import functools
from typing import Any

import paddle
from paddle._C_ops import set_value_with_tensor, set_value_with_tensor_
from paddle.autograd.backward_utils import ValueSet, get_real_op_inputs
from paddle.base.dygraph.base import switch_to_static_graph
from paddle.base.libpaddle.pir import cf_yield
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.pir import (
    Block,
    Operation,
    Program,
    Value,
    set_insertion_point,
    set_insertion_point_after,
    set_insertion_point_to_block_end,
)
from paddle.static import pir_io

from serveops.backends.paddle.eager import ops
from serveops.backends.paddle.static_graph import runtime_checks
from serveops.backends.paddle.static_graph.activation import WRITES_ATTRIBUTE, has_writes
from serveops.backends.paddle.static_graph.alias_analysis import (
    find_origin,
    find_source_aliases,
    is_view_op,
    iterate_versions,
)
from serveops.backends.paddle.static_graph.buffer_analysis import check_views
from serveops.backends.paddle.static_graph.inplace_write import (
    INPUT_OPS,
    create_alias,
    make_dependency_arguments,
)
from serveops.backends.paddle.static_graph.write_search import find_writes, find_written_values


@functools.cache
def install_passes() -> None:
    """Wraps Paddle's graph pruning and `PartialProgramLayer.__init__` to run the passes.

    Raises `AttributeError`, and replaces nothing, if Paddle lacks a function to be wrapped.
    """
    prune_program, initialize_layer = pir_io.pir_prune_with_input, PartialProgramLayer.__init__
    # `runtime_checks` wraps these methods, so they must exist.
    for name in ("_prepare_inputs", "call_run_impl_with_hook"):
        getattr(PartialProgramLayer, name)

    @functools.wraps(prune_program)
    def run_passes_and_prune_program(
        program: Program, feeds: list[Value], targets: list[Value]
    ) -> None:
        if has_writes(program.global_block()):
            check_views(program.global_block(), targets)
            anchors = _run_save_passes(program, feeds, targets)
            targets = [*targets, *_select_computable_values(anchors, program, feeds)]
        prune_program(program, feeds, targets)

    @functools.wraps(initialize_layer)
    def initialize_layer_and_run_passes(layer: Any, *arguments: Any, **options: Any) -> None:
        initialize_layer(layer, *arguments, **options)
        program = layer._origin_main_program
        if has_writes(program.global_block()):
            check_views(program.global_block(), layer._outputs.var_list)
            runtime_checks.add_input_checks(layer)
            runtime_checks.add_gradient_guard(layer)
            _run_execution_passes(program)

    pir_io.pir_prune_with_input = run_passes_and_prune_program
    PartialProgramLayer.__init__ = initialize_layer_and_run_passes


@switch_to_static_graph
def _run_execution_passes(program: Program) -> None:
    with paddle.static.program_guard(program):
        _prevent_common_subexpression_elimination(program.global_block())
        _prevent_memory_reuse(program.global_block())


@switch_to_static_graph
def _run_save_passes(program: Program, feeds: list[Value], targets: list[Value]) -> list[Value]:
    """Updates `targets` in place, and returns the additional values that pruning must keep."""
    block = program.global_block()
    with paddle.static.program_guard(program):
        # Paddle later fetches from this list. It would pass an input that is also a result
        # through arithmetic, and would fetch `x` for a written `x * 1`.
        written_values = find_written_values(block.ops)
        targets[:] = [
            create_alias(value) if value in written_values else value for value in targets
        ]
        _insert_opaque_copies(block, ValueSet(), targets)
        _prevent_common_subexpression_elimination(block)
        if inputs := [feed for feed in feeds if feed.get_defining_op().name() == "pd_op.data"]:
            _prevent_constant_folding(block, inputs[0])
        _prevent_memory_reuse(block)
        return _create_anchors(block)


def _prevent_common_subexpression_elimination(block: Block) -> None:
    """Keeps the reads of each written value in `block` distinct across the write.

    Paddle merges equal reads of an input or a loop variable, even across a write to it.
    """
    for op in block.ops:
        for nested_block in op.blocks():
            _prevent_common_subexpression_elimination(nested_block)
    for value in find_written_values(block.ops):
        source_op, users = value.get_defining_op(), value.all_used_ops()
        if len(users) < 3:  # Merging needs at least two reads and the write.
            continue
        if any(value.is_same(argument) for argument in block.args()):
            set_insertion_point(block.front())
        elif source_op and source_op.name() in INPUT_OPS and source_op.get_parent_block() == block:
            set_insertion_point_after(source_op)
        else:
            continue
        _replace_uses(value, users, create_alias(value))


def _insert_opaque_copies(block: Block, written_later: ValueSet, targets: list[Value]) -> None:
    """Inserts a custom-op copy after each op in `block` that reads a tensor written later.

    This stops the Predictor's clone elimination, identity removal and fusion from moving the read
    past the write.
    """
    written_values = ValueSet(written_later)
    for op in reversed(block.ops):
        written_values.update([value for _, value in find_writes([op])])
        for nested_block in op.blocks():
            if op.name() == "pd_op.if":
                indices = [result.index() for result in op.results() if result in written_values]
                yielded_values = [nested_block.back().operand_source(index) for index in indices]
                written_values.update([find_origin(value) for value in yielded_values])
            _insert_opaque_copies(nested_block, written_values, targets)
        if not _is_compute_op(op):
            continue
        result, users = op.result(0), op.result(0).all_used_ops()
        operands = [operand for operand in op.operands_source() if operand.initialized()]
        is_written_clone = (
            op.name() in ("pd_op.assign", "pd_op.dropout") and result in written_values
        )
        if is_written_clone or any(find_origin(operand) in written_values for operand in operands):
            set_insertion_point_after(op)
            copy = _append_copy(op.operand_source(0) if op.name() == "pd_op.assign" else result)
            _replace_uses(result, users, copy)
            targets[:] = [copy if value.is_same(result) else value for value in targets]


def _is_compute_op(op: Operation) -> bool:
    """Whether `op` is built into Paddle, and computes a new tensor from its operands' elements."""
    name = op.name()
    if not name.startswith("pd_op.") or name.endswith(("_", ".shape", ".shape64")):
        return False
    if is_view_op(op) or not op.num_results() or op.num_regions():
        return False
    return op.result(0).is_dense_tensor_type() and op.result(0).ndim > 0


def _append_copy(value: Value) -> Value:
    copy = ops.batch_gather(value, paddle.arange(paddle.shape(value)[0], dtype="int64"))
    copy.set_type(value.type())
    return copy


def _prevent_constant_folding(block: Block, feed: Value) -> None:
    """Makes each written tensor that comes only from parameters and constants depend on `feed`.

    The Predictor computes such tensors once, at load, so it would miss a buffer's changes, and
    would accumulate writes in a tensor that should be new on each run.
    """
    for value in filter(_is_constant, find_written_values(block.ops)):
        source_op, users = value.get_defining_op(), value.all_used_ops()
        if block.front() != feed.get_defining_op():
            feed.get_defining_op().move_before(block.front())
        set_insertion_point_after(source_op)
        # A layer's buffer keeps its memory, and any other constant is copied.
        is_buffer = source_op.name() in INPUT_OPS
        set_value = set_value_with_tensor_ if is_buffer else set_value_with_tensor
        _replace_uses(value, users, set_value(*make_dependency_arguments(feed, value)))


def _is_constant(value: Value) -> bool:
    pending_values, visited_values = [value], ValueSet()
    while pending_values:
        op = pending_values.pop().get_defining_op()
        if not op or op.name() == "pd_op.data" or op.num_regions():
            return False
        operands = [operand for operand in op.operands_source() if operand.initialized()]
        unvisited_operands = [operand for operand in operands if operand not in visited_values]
        visited_values.update(unvisited_operands)
        pending_values += unvisited_operands
    return True


def _replace_uses(old_value: Value, users: list[Operation], new_value: Value) -> None:
    for operand in (operand for user in users for operand in user.operands()):
        if operand.source().is_same(old_value):
            operand.set_source(new_value)


def _prevent_memory_reuse(block: Block) -> None:
    """Appends a dummy read of each written input or aliased value to the end of `block`.

    Paddle may overwrite a value at its last read, although an input or an alias shares it.
    """
    set_insertion_point_to_block_end(block)
    written_values = find_written_values(block.ops)
    forwarded_values = ValueSet(
        [
            find_origin(alias)
            for written_value in written_values
            for alias in find_source_aliases(written_value)
        ]
    )
    for origin in written_values:
        source_op = origin.get_defining_op()
        is_aliased = origin in forwarded_values or find_source_aliases(origin)
        if not source_op or not (source_op.name() in INPUT_OPS or is_aliased):
            continue
        for value in list(iterate_versions(origin)):
            op, users = value.get_defining_op(), value.all_used_ops()
            is_reusable = users and op.name() not in INPUT_OPS and op.get_parent_block() == block
            if is_reusable and not any(map(_is_dummy_read, users)):
                _append_dummy_read(value)


def _append_dummy_read(value: Value) -> Value:
    """Appends an op that uses `value` and computes nothing. No Paddle pass removes a custom op."""
    result = ops.populate_indices(value, 0, 0)
    result.get_defining_op().set_str_array_attr(WRITES_ATTRIBUTE, [])
    return result


def _is_dummy_read(op: Operation) -> bool:
    return op.has_attr(WRITES_ATTRIBUTE) and not op.attrs()[WRITES_ATTRIBUTE]


def _create_anchors(block: Block) -> list[Value]:
    """Returns a result of each writing op in `block`. Saving drops an op with unused results."""
    anchors = []
    for op in block.ops:
        if not op.has_attr(WRITES_ATTRIBUTE) and not any(find_writes([op])):
            continue
        for nested_block in op.blocks():
            _create_anchors(nested_block)
        if op.name() == "pd_op.if":
            # The Predictor drops a branch with unused results too.
            op = op if op.num_results() else _add_dummy_result(op)
            set_insertion_point_after(op)
            anchors.append(_append_dummy_read(op.result(0)))
        else:
            anchors.append(op.result(0))
    return anchors


def _add_dummy_result(op: Operation) -> Operation:
    """Returns the op that replaces the branch `op`."""
    branch = op.as_if_op()
    for block in (branch.true_block(), branch.false_block()):
        if block.ops and block.back().name() == "cf.yield":
            block.remove_op(block.back())
        with block:
            cf_yield([paddle.zeros([1])])
    branch.update_output()
    return branch.results()[0].get_defining_op()


def _select_computable_values(
    values: list[Value], program: Program, feeds: list[Value]
) -> list[Value]:
    """Returns the `values` that depend on no input but `feeds`, for saving part of a program."""
    feed_set, unavailable_values = ValueSet(feeds), ValueSet()
    for op in program.global_block().ops:
        if op.name() == "pd_op.data" or any(
            operand in unavailable_values for operand in get_real_op_inputs(op)
        ):
            unavailable_values.update([result for result in op.results() if result not in feed_set])
    return [value for value in values if value not in unavailable_values]
