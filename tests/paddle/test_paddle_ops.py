"""`paddle_ops` as FastDeploy loads it, and the library beside other libraries."""

import inspect
from pathlib import Path

import pytest

import paddle_ops
from serveops.core.op_table import OPS
from serveops.exports import FUNCTIONS
from tests.paddle.libraries import compile_library
from tests.support.processes import run_script


def test_paddle_ops_exports_only_each_op_under_both_names():
    members = {name: op for name, op in inspect.getmembers(paddle_ops) if name[:2] != "__"}
    assert set(FUNCTIONS) == set(OPS)
    assert members == {**FUNCTIONS, **{f"static_op_{op}": FUNCTIONS[op] for op in OPS}}


@pytest.fixture(scope="module")
def engine_library(tmp_path_factory):
    source = Path(__file__).with_name("engine_ops.cpp")
    return compile_library(source, tmp_path_factory.mktemp("engine") / "libengine.so")


@pytest.mark.parametrize("first_library", ["serveops", "engine"])
def test_paddle_ops_coexists_with_engine_library_in_either_order(engine_library, first_library):
    output = run_script(
        """
        import importlib, inspect, sys
        import paddle, pytest
        from paddle.utils.cpp_extension import load_op_meta_info_and_register_op
        from tests.paddle import graphs

        paddle.base.framework.OpProtoHolder.instance()
        if sys.argv[2] == "serveops":
            import paddle_ops
        engine_ops = load_op_meta_info_and_register_op(sys.argv[1])
        assert sorted(engine_ops) == ["static_op_get_padding_offset", "static_op_rebuild_padding"]
        members = dict(inspect.getmembers(importlib.import_module("paddle_ops")))

        # FastDeploy combines the two names of an op in this way.
        def bind_op(name):
            @paddle.jit.marker.unified
            def call_op(*arguments):
                prefix = "" if paddle.in_dynamic_mode() else "static_op_"
                return members[prefix + name](*arguments)
            return call_op

        get_padding_offset = bind_op("get_padding_offset")
        rebuild_padding = bind_op("rebuild_padding")

        def run_step(ids, lens):
            packed, _, bounds, _ = get_padding_offset(ids, lens, None, None, 3)
            six = get_padding_offset(ids, lens, lens, lens, None, 3)
            unset = (None, None, None, False)
            return rebuild_padding(packed[:, None], bounds, lens, lens, lens, *unset), six[3]

        ids, lens = paddle.to_tensor([[5, 6], [7, 0]]), paddle.to_tensor([[2], [1]], "int32")
        for run in (run_step, graphs.trace_with_sot(run_step)):
            print([result.tolist() for result in run(ids, lens)])
        print(paddle._C_ops._run_custom_op("static_op_rebuild_padding", lens)[0].tolist())

        # Each op in the table that Paddle copies on an eager call would slow the engine's.
        for name in paddle.base.core.get_all_op_names():
            if "serveops" in name:
                with pytest.raises(RuntimeError, match="Can't find .* in Eager OpMetaInfoMap"):
                    paddle._C_ops._run_custom_op(name)
        """,
        engine_library,
        first_library,
    )
    assert output.splitlines() == ["[[[6], [7]], [0, 4, 6]]"] * 2 + ["[[2], [1]]"]


def test_native_reloads_same_library_and_rejects_second_copy(tmp_path):
    output = run_script(
        """
        import importlib, os, shutil, sys
        import paddle, serveops
        from serveops.backends.paddle import native

        importlib.reload(native)
        print(serveops.batch_gather(paddle.to_tensor([4, 5]), [1]).tolist())
        shutil.copy(native.extension.__file__, sys.argv[1])
        os.environ["SERVEOPS_CACHE_DIR"] = sys.argv[1]
        try:
            importlib.reload(native)
        except serveops.BackendError as error:
            print(error)
        """,
        tmp_path,
    )
    assert output.startswith("[5]\nPaddle already has the ops of another serveops library")
