import hashlib
import re

import numpy as np
import paddle
import pytest

import serveops
from serveops.testing.cases import get_example_cases, get_valid_cases
from tests.paddle import graphs
from tests.paddle.saved_graphs.freeze import FIXTURE_DIRECTORY, import_release
from tests.support.processes import run_interpreter
from tests.support.snippets import ROOT, read_python_blocks

GRAPH_DIGESTS = {"0.1.0": "53783eb0fd3004e0", "0.2.0": "eef60694d2e68460"}


def find_op_names(text):
    names = re.findall(r"static_op_serveops_\w*[^\W_]", text)
    return {name for name in names if not name.endswith("_grad")}


def find_saved_op_names(versions):
    graphs = [(FIXTURE_DIRECTORY / f"{version}.json").read_text() for version in versions]
    return find_op_names(" ".join(graphs))


@pytest.mark.parametrize("version", GRAPH_DIGESTS)
def test_released_graph_matches_numpy_at_any_size(version, device, server):
    release = import_release(version)
    batches = [release.make_inputs(*shape) for shape in [(2, 4), (7, 9), (1, 3), (40, 5)]]
    batch_results = server.serve_batches(FIXTURE_DIRECTORY / version, device, *batches)
    for batch, results in zip(batches, batch_results, strict=True):
        for actual, expected in zip(results, release.run_step(batch), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if actual.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)
            else:
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("version", GRAPH_DIGESTS)
def test_released_graphs_are_unchanged_and_cover_every_released_registration(version):
    graph = (FIXTURE_DIRECTORY / f"{version}.json").read_bytes()
    assert hashlib.sha256(graph).hexdigest().startswith(GRAPH_DIGESTS[version])
    released_op_names = find_op_names(
        (FIXTURE_DIRECTORY / f"{version}.registrations.txt").read_text()
    )
    # A superseded op revision occurs only in the graph of the release that used the revision.
    versions = list(GRAPH_DIGESTS)
    assert (
        find_saved_op_names(versions[: versions.index(version) + 1]) == released_op_names != set()
    )


def test_shared_cases_save_every_current_registration(device, tmp_path):
    """test_cases.py serves the shared cases' graphs, and so tests each current registration.

    An earlier op revision is tested by its release's saved graph.
    """
    data_dependent_cases = {case.op: case for case in get_valid_cases() if case.reads_device}
    saved_op_names = find_saved_op_names(GRAPH_DIGESTS)
    for case in (*get_example_cases(), *data_dependent_cases.values()):
        arguments = {
            name: device.to_tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in case.arguments.items()
        }
        graphs.save_graph(*graphs.bind_constants(case.function, arguments), tmp_path / "step")
        saved_op_names |= find_op_names((tmp_path / "step.json").read_text())
    assert saved_op_names == find_op_names(" ".join(paddle.base.core.get_all_op_names()))


def test_sample_keeps_distribution_when_predictor_flushes_denormals(device, server, tmp_path):
    def sample_from_log_softmax(logits):
        return serveops.sample(paddle.nn.functional.log_softmax(logits), 0, 0, top_p=0.9)

    def sample_with_half_mass(logits):
        return serveops.sample(logits, 0, 0, top_p=0.5)

    serve_graph = server.make_mode(tmp_path / "step", device)
    peaked_logits = np.zeros((1, 32000), np.float32)
    peaked_logits[0, 0] = 30
    assert serve_graph(sample_from_log_softmax, {"logits": device.to_tensor(peaked_logits)})[
        0
    ].tolist() == [0]
    (tokens,) = serve_graph(sample_with_half_mass, {"logits": paddle.zeros([4000, 4])})
    assert np.bincount(tokens.numpy()).tolist() == pytest.approx([2000, 2000], abs=130)


def test_serving_example_matches_eager_mode():
    assert (
        run_interpreter(ROOT / "examples" / "paddle_serving.py").count("the same as eager mode")
        == 4
    )


def test_documented_paddle_examples_run(tmp_path):
    [quick_start] = [block for block in read_python_blocks("README.md") if "paddle" in block]
    blocks = [quick_start, *read_python_blocks("docs/paddle.md")]
    # `to_static` reads a function's source, so the examples must be in a file.
    (tmp_path / "manual.py").write_text("\n".join(blocks))
    run_interpreter(tmp_path / "manual.py")
