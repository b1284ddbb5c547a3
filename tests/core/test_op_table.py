import inspect

import pytest

from serveops import VocabShard, reference
from serveops.core.op_table import OPS, SIGNATURES
from serveops.testing.cases import SUITES


@pytest.mark.parametrize("name", [name for name in SIGNATURES if SIGNATURES[name].op in OPS])
def test_reference_parameters_match_op_table(name):
    signature = SIGNATURES[name]
    if signature.overload == "tensor":  # NumPy's facade reads the count itself.
        assert signature.names == OPS[signature.op].names
    else:
        names = list(inspect.signature(reference.FUNCTIONS[name]).parameters)
        if names[-1] == "shard":
            names[-1:] = VocabShard._fields
        assert names == signature.names


def test_op_table_parses_every_field():
    signature = OPS["apply_penalties_"]
    assert (signature.written, signature.results) == (["logits"], ())
    assert SIGNATURES["remove_padding_tight"].devices == ("cpu", "cuda", "npu")
    assert OPS["shuffle_rows"].results == ("out", "indices")


@pytest.mark.parametrize("op", OPS)
def test_suite_names_only_arguments_of_its_cases(op):
    suite = SUITES[op]
    argument_names = {name for case in suite.cases() for name in case.arguments}
    assert {*suite.per_row, *suite.from_host} <= argument_names
