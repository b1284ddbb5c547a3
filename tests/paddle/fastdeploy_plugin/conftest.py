"""FastDeploy is not on PyPI, so these tests load the plugin into stubs of its modules."""

import importlib
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from serveops.integrations import fastdeploy as plugin
from serveops.integrations.fastdeploy import readiness
from serveops.integrations.fastdeploy.patch_targets import OPS_MODULE, PACKING_OPS, SAMPLER_MODULE

STEP_MODULE = "fastdeploy.model_executor.pre_and_post_process"
STUB_SOURCES = {
    "fastdeploy.__init__": "",
    "fastdeploy.platforms": "class current_platform:\n    is_cuda = lambda: True",
    OPS_MODULE: "\n".join(
        f"{name} = lambda *arguments: 'upstream'" for name in (*PACKING_OPS, "get_position_ids")
    ),
    STEP_MODULE: f"from {OPS_MODULE} import get_padding_offset, speculate_pre_process",
    SAMPLER_MODULE: Path(__file__).with_name("sampler_stub.py").read_text(),
}


@pytest.fixture
def start_engine(tmp_path, monkeypatch):
    """Loads the plugin through its entry point, after replacing `edit[0]` with `edit[1]`."""

    def import_modules():
        names = {"ops": OPS_MODULE, "step": STEP_MODULE, "sampler": SAMPLER_MODULE}
        return SimpleNamespace(**{key: importlib.import_module(names[key]) for key in names})

    def load_plugin(edit=("", ""), is_imported_first=False):
        assert any(edit[0] in source for source in STUB_SOURCES.values())
        for name, source in STUB_SOURCES.items():
            path = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source.replace(*edit))
        monkeypatch.syspath_prepend(tmp_path)
        if is_imported_first:
            import_modules()
        [entry] = metadata.entry_points(group="fastdeploy.model_register_plugins", name="serveops")
        entry.load()()
        return import_modules()

    yield load_plugin
    plugin.register.cache_clear()
    readiness._log_message_once.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "fastdeploy"]:
        del sys.modules[name]
