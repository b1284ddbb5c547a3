"""Loads the plugin as a new process would, and simulates altered releases of an engine."""

import vllm.plugins

from serveops.integrations import vllm as plugin
from serveops.integrations.common.signature_check import PatchTarget


def reload_plugin(monkeypatch):
    """Loads the plugin again through its entry point, with vLLM's plugin loader."""
    plugin._install_plugin.cache_clear()
    monkeypatch.setattr(vllm.plugins, "plugins_loaded", False)
    monkeypatch.setenv("VLLM_PLUGINS", "serveops")
    vllm.plugins.load_general_plugins()


def read_altered_source(target, old_text, new_text):
    source = target.get_source_path().read_text()
    assert old_text in source
    return source.replace(old_text, new_text)


def alter_source(monkeypatch, tmp_path, target, old_text, new_text):
    """Makes the signature checks read `target`'s module with `old_text` replaced by `new_text`."""
    path = tmp_path / f"{target.module}.py"
    path.write_text(read_altered_source(target, old_text, new_text))
    get_path = PatchTarget.get_source_path
    monkeypatch.setattr(
        PatchTarget,
        "get_source_path",
        lambda self: path if self.module == target.module else get_path(self),
    )


def set_vllm_version(monkeypatch, version):
    monkeypatch.setattr(plugin.patch_targets, "get_version", lambda: version)
