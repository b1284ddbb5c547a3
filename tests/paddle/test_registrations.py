"""Op registrations, which saved graphs depend on. Eager registrations slow other libraries."""

import paddle
import pytest

import serveops
from serveops.core.op_table import OPS
from tests.paddle.saved_graphs.freeze import FIXTURE_DIRECTORY, list_registrations


def test_released_registrations_are_unchanged(tmp_path):
    current_registrations = set(list_registrations(tmp_path))
    for version, expected_count in {"0.1.0": 31, "0.2.0": 45}.items():
        released_lines = (
            (FIXTURE_DIRECTORY / f"{version}.registrations.txt").read_text().splitlines()
        )
        assert len(released_lines) == expected_count
        assert set(released_lines) - current_registrations == set()


@pytest.mark.parametrize("op", OPS)
def test_op_is_absent_from_eager_custom_op_table(op):
    # A call that tracks gradients loads the only op that is registered in the eager table.
    serveops.batch_gather(paddle.to_tensor([1.0], stop_gradient=False), [0])
    with pytest.raises(RuntimeError, match=r"Can't find .* in Eager OpMetaInfoMap"):
        paddle._C_ops._run_custom_op(f"static_op_serveops_{op.rstrip('_')}")
