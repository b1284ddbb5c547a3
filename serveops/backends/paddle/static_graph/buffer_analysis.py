"""Traces a finished graph, to find where its copies differ from eager mode's views."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from paddle.pir import Block, Operation, Value

from serveops.backends.paddle.static_graph.activation import WRITES_ATTRIBUTE
from serveops.backends.paddle.static_graph.alias_analysis import (
    are_slices_disjoint,
    get_written_operands,
    is_empty_write,
    is_view_op,
)
from serveops.backends.paddle.tracing_attributes import make_value_error

# Ops that do not read their operands' elements.
_NON_READING_OPS = (
    "cf.yield",
    "pd_op.numel",
    "pd_op.shape",
    "pd_op.shape64",
    "pd_op.share_data_",
    "pd_op.while",
)


@dataclass(eq=False)
class _Buffer:
    """An allocation of the graph. A buffer with `bases` is a view of one of them in eager mode."""

    view_op: Operation | None = None
    bases: frozenset["_Buffer"] = frozenset()
    # The label of a write that eager mode would show in this buffer.
    missed_write: str | None = None
    # Whether one of Paddle's in-place ops has changed the base since this copy was taken.
    is_outdated: bool = False
    roots: frozenset["_Buffer"] = field(init=False)

    def __post_init__(self) -> None:
        self.roots = frozenset([root for base in self.bases for root in base.roots] or [self])

    def iterate_ancestry(self) -> Iterator["_Buffer"]:
        """Yields this buffer and its bases, for as long as the base is certain."""
        yield self
        if len(self.bases) == 1:
            yield from next(iter(self.bases)).iterate_ancestry()

    def is_aliased_with(self, other: "_Buffer") -> bool:
        """Whether `self` and `other` may have a common element in eager mode."""
        return not self.roots.isdisjoint(other.roots) and not any(
            # Two views with the same `view_op` are results of unbind.
            ancestor.view_op == other_ancestor.view_op
            or are_slices_disjoint(ancestor.view_op, other_ancestor.view_op)
            for ancestor in self.iterate_ancestry()
            for other_ancestor in other.iterate_ancestry()
            if ancestor is not other_ancestor
            and ancestor.bases
            and ancestor.bases == other_ancestor.bases
        )


class _BufferTracer:
    """Visits ops in program order. A value has several buffers after a branch or a loop."""

    def __init__(self, block: Block) -> None:
        self._buffers: dict[int, frozenset[_Buffer]] = {}
        self._views: list[_Buffer] = []
        # The label of each write to a view that has not been copied to the view's base.
        self.lost_writes: dict[_Buffer, str] = {}
        self.outdated_writes: list[str] = []
        self.stale_reads: list[_Buffer] = []
        self._visit_block(block)

    def get_buffers(self, value: Value) -> frozenset[_Buffer]:
        if value.hash() not in self._buffers:
            self._buffers[value.hash()] = frozenset([_Buffer()])
        return self._buffers[value.hash()]

    def record_reads(self, values: Iterable[Value]) -> None:
        for value in values:
            if value.initialized():
                self.stale_reads += [
                    buffer for buffer in self.get_buffers(value) if buffer.missed_write
                ]

    def _visit_block(self, block: Block) -> list[Value]:
        """Returns the values that `block` yields."""
        ops = block.ops
        for op in ops:
            if op.name() not in _NON_READING_OPS:
                self.record_reads(op.operands_source())
            for result, buffers in zip(op.results(), self._trace_results(op), strict=False):
                self._buffers[result.hash()] = buffers
            if op.has_attr(WRITES_ATTRIBUTE):
                self._record_writes(op)
            elif not is_empty_write(op):
                for operand in get_written_operands(op).values():
                    for view in self._find_missed_views(self.get_buffers(operand)):
                        view.is_outdated = True
        return ops[-1].operands_source() if ops and ops[-1].name() == "cf.yield" else []

    def _trace_results(self, op: Operation) -> list[frozenset[_Buffer]]:
        """Returns the buffers of `op`'s results, or an empty list if all are new allocations."""
        name = op.name()
        if name == "pd_op.if":
            branches = [self._visit_block(block) for block in op.blocks()]
            return [self._merge_buffers(values) for values in zip(*branches, strict=False)]
        if name == "pd_op.while":
            return self._trace_loop(op)
        if name == "pd_op.share_data_":
            return [self.get_buffers(op.operand_source(0))]
        if is_view_op(op):
            return [self._create_view(op, op.operand_source(0))]
        if name == "builtin.split":
            source_op = op.operand_source(0).get_defining_op()
            if source_op and is_view_op(source_op):
                base = source_op.operand_source(0)
                return [self._create_view(source_op, base) for _ in op.results()]
        if written_operands := get_written_operands(op):
            return [
                self.get_buffers(written_operands.get(index, result))
                for index, result in enumerate(op.results())
            ]
        return []

    def _trace_loop(self, op: Operation) -> list[frozenset[_Buffer]]:
        [body] = op.blocks()
        # The first operand, and the first yielded value, is the condition.
        variables = [self.get_buffers(value) for value in op.operands_source()[1:]]
        for _ in range(2):  # Iteration 2 reads the writes of iteration 1.
            for argument, buffers in zip(body.args(), variables, strict=True):
                self._buffers[argument.hash()] = buffers
            updates = map(self.get_buffers, self._visit_block(body)[1:])
            variables = [
                initial_buffers | yielded_buffers
                for initial_buffers, yielded_buffers in zip(variables, updates, strict=True)
            ]
        return variables

    def _merge_buffers(self, values: Sequence[Value]) -> frozenset[_Buffer]:
        return frozenset(buffer for value in values for buffer in self.get_buffers(value))

    def _create_view(self, op: Operation, base: Value) -> frozenset[_Buffer]:
        self._views.append(_Buffer(op, self.get_buffers(base)))
        return frozenset(self._views[-1:])

    def _record_writes(self, op: Operation) -> None:
        operands = get_written_operands(op).values()
        for label, operand in zip(op.attrs()[WRITES_ATTRIBUTE], operands, strict=True):
            for target in self.get_buffers(operand):
                if op.name().startswith("custom_op."):
                    for view in self._find_missed_views([target]):
                        view.missed_write = label
                    if any(buffer.is_outdated for buffer in target.iterate_ancestry()):
                        self.outdated_writes.append(label)
                    if target.bases:
                        self.lost_writes[target] = label
                # Any other op copies a written view back to `target`, or writes no element.
                for view in [view for view in self.lost_writes if target in view.bases]:
                    del self.lost_writes[view]
                    if target.bases:
                        self.lost_writes[target] = label

    def _find_missed_views(self, targets: Iterable[_Buffer]) -> Iterator[_Buffer]:
        """Yields the views that show a write to any of `targets` in eager mode only."""
        for target in targets:
            updated_buffers = list(target.iterate_ancestry())
            for view in self._views:
                if view not in updated_buffers and view.is_aliased_with(target):
                    yield view


def check_views(block: Block, outputs: Sequence[Value]) -> None:
    """Raises if a write in `block` misses a view that is read later, or the base of a view."""
    tracer = _BufferTracer(block)
    tracer.record_reads(outputs)
    for label in tracer.lost_writes.values():
        raise make_value_error(
            f"{label} is a view that this Paddle graph cannot write back; pass the whole tensor"
        )
    for label in tracer.outdated_writes:
        raise make_value_error(
            f"{label} is a view whose base was assigned to after the view was taken, which a "
            "Paddle graph would overwrite with the old values; take the view after the assignment"
        )
    for view in tracer.stale_reads:
        raise make_value_error(
            f"{view.missed_write} has an earlier view that is read after the write, which a "
            "Paddle graph would not update; take the view after the write, or from a clone()"
        )


def find_aliased_outputs(layer: Any) -> list[tuple[int, int]]:
    """Finds each output of a `PartialProgramLayer` that aliases another tensor in eager mode.

    Returns pairs (output, other tensor) of indices into its inputs, parameters and outputs, joined.
    """
    tracer = _BufferTracer(layer._origin_main_program.global_block())
    inputs = [*layer._inputs.var_list, *layer._param_values]
    entries_by_root: dict[frozenset[_Buffer], list[tuple[int, frozenset[_Buffer]]]] = {}
    for index, value in enumerate([*inputs, *layer._outputs.var_list]):
        buffers = tracer.get_buffers(value)
        roots = frozenset(root for buffer in buffers for root in buffer.roots)
        if len(roots) == 1:  # Otherwise the aliasing depends on a branch.
            entries_by_root.setdefault(roots, []).append((index, buffers))
    return [
        (later_index, earlier_index)
        for group in entries_by_root.values()
        for (earlier_index, earlier_buffers), (later_index, later_buffers) in combinations(group, 2)
        if any(
            buffer.is_aliased_with(later_buffer)
            for buffer in earlier_buffers
            for later_buffer in later_buffers
        )
    ]
