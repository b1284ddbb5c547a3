import doctest
import inspect

import numpy as np
import pytest

import serveops
from serveops.exports import FUNCTIONS

DOCUMENTED = [
    *FUNCTIONS.values(),
    serveops.MRopeConfig.from_hf,
    serveops.VocabShard.of_rank,
]


@pytest.mark.parametrize("function", DOCUMENTED, ids=lambda function: function.__name__)
def test_docstring_example_passes(function):
    namespace = {"np": np, **vars(inspect.getmodule(function))}
    example = doctest.DocTestParser().get_doctest(
        function.__doc__, namespace, function.__name__, None, 0
    )
    failure_count, attempt_count = doctest.DocTestRunner().run(example)
    assert (failure_count, attempt_count > 0) == (0, True)
