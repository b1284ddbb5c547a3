"""Finds the writes of serveops ops in a finished graph."""

from collections.abc import Iterator, Sequence

from paddle.autograd.backward_utils import ValueDict, ValueSet
from paddle.pir import Operation, Value

from serveops.backends.paddle.static_graph.activation import WRITES_ATTRIBUTE
from serveops.backends.paddle.static_graph.alias_analysis import find_origin, get_written_operands


def find_writes(ops: Sequence[Operation], only_unused: bool = False) -> Iterator[tuple[str, Value]]:
    """Yields the label and the written value's origin for each write in or nested in `ops`.

    With `only_unused`, skips a write if another op uses the writing op's output for it.
    """
    for op in ops:
        if op.has_attr(WRITES_ATTRIBUTE) and (not only_unused or op.results()[-1].use_empty()):
            origins = map(find_origin, get_written_operands(op).values())
            yield from zip(op.attrs()[WRITES_ATTRIBUTE], origins, strict=True)
        for block in op.blocks():
            initializers = ValueDict()
            if op.name() == "pd_op.while":
                for variable, operand in zip(block.args(), op.operands_source()[1:], strict=True):
                    initializers[variable] = find_origin(operand)
            for label, value in find_writes(block.ops, only_unused):
                yield label, initializers[value] if value in initializers else value


def find_written_values(ops: Sequence[Operation]) -> ValueSet:
    return ValueSet([value for _, value in find_writes(ops)])
