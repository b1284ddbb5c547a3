import pytest

from serveops import BackendError
from serveops.backends.torch.compile.graph_capture import make_capture_predicate


def test_capture_predicate_is_true_only_under_module():
    is_capturing = make_capture_predicate("torch._inductor.cudagraph_trees")
    from torch._inductor import cudagraph_trees

    assert not is_capturing()
    assert eval("call()", vars(cudagraph_trees), {"call": lambda: is_capturing()})


def test_make_capture_predicate_raises_for_missing_module():
    with pytest.raises(BackendError, match=r"torch 2\.\S+ has no module torch\._inductor\.moved"):
        make_capture_predicate("torch._inductor.moved")
