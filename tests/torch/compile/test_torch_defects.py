"""The torch defects that serveops/backends/torch/compile/ works around, reproduced without it.

A test fails once torch is fixed. Delete its workaround when no supported torch has the defect.
"""

import torch


@torch.library.custom_op("serveops_test::add_one_", mutates_args=["x"])
def add_one_(x: torch.Tensor) -> None:
    x.add_(1)


def test_inductor_mutates_wrong_elements_of_offset_view():
    """Inductor writes the wrong elements of a view of `actual[1:]`, which has a storage offset.

    inplace_writes.py works around this defect.
    """

    def write_row(x):
        add_one_(x[1])

    actual, expected = torch.zeros(4, 3), torch.zeros(4, 3)
    torch.compiler.reset()
    torch.compile(write_row, fullgraph=True, dynamic=True)(actual[1:])
    write_row(expected[1:])
    assert actual.tolist() != expected.tolist()


def test_compile_truncates_int_list_that_changes():
    """A compiled `torch.as_tensor` truncates 2**40 + 1 in a list that changes between calls.

    host_values.py works around this defect.
    """

    def convert_list(values):
        return torch.as_tensor(values, dtype=torch.int64)

    torch.compiler.reset()
    compiled_function = torch.compile(convert_list, fullgraph=True, backend="aot_eager")
    lists = [[5, 2], [6, 2**40 + 1]]
    assert [compiled_function(values).tolist() for values in lists] != lists
