"""What `register` decides from vLLM's source. tests/vllm/engine has the checks in a worker."""

import sys
from unittest import mock

import pytest
from vllm import envs
from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import PlatformEnum, current_platform

import ascend_ops
from serveops.integrations.status import get_statuses
from serveops.integrations.vllm import patch_targets, runner_hook
from tests.support.processes import run_python
from tests.support.snippets import read_snippet
from tests.vllm.plugin import alter_source, reload_plugin, set_vllm_version

LAYER_NAME = "VocabParallelEmbedding"


@pytest.fixture(autouse=True)
def sampler_hook():
    with mock.patch.object(runner_hook, "install_hook", wraps=runner_hook.install_hook) as hook:
        yield hook


def get_status(name):
    return next(status for status in get_statuses() if status.name == name)


def test_documented_check_logs_embedding_and_loads_no_kernels(monkeypatch):
    monkeypatch.delenv("SERVEOPS_VLLM")
    output = run_python(
        read_snippet("vllm.md", "Check the installation", "python")
        + "import sys; assert 'serveops.backends.torch.cpu' not in sys.modules",
        timeout=300,
    )
    assert "serveops handles the vocabulary-parallel embedding of vllm\n" in output


@pytest.mark.parametrize("version", [None, "0.37.0"])
def test_register_installs_once_without_importing_runner(
    version, monkeypatch, get_warnings, sampler_hook
):
    if version:
        set_vllm_version(monkeypatch, version)
    reload_plugin(monkeypatch)
    ascend_ops.register()
    assert op_registry_oot[LAYER_NAME].__module__ == "serveops.integrations.vllm.embedding"
    assert sampler_hook.call_count == 1
    assert patch_targets.RUNNER.module not in sys.modules
    assert get_warnings() == []
    assert get_status("vllm").active
    assert get_status("vllm sampler").active


@pytest.mark.parametrize("value", [None, "", "0"])
def test_register_does_nothing_unless_enabled(value, monkeypatch, get_warnings, sampler_hook):
    monkeypatch.delenv("SERVEOPS_VLLM")
    if value is not None:
        monkeypatch.setenv("SERVEOPS_VLLM", value)
    reload_plugin(monkeypatch)
    assert LAYER_NAME not in op_registry_oot
    assert not sampler_hook.called
    assert get_warnings() == []
    assert not get_status("vllm").active


def test_register_changes_compile_cache_key(monkeypatch):
    initial_factors = envs.compile_factors()
    reload_plugin(monkeypatch)
    assert envs.compile_factors().keys() - initial_factors.keys() == {"SERVEOPS_VLLM"}


def test_register_keeps_embedding_of_another_plugin(monkeypatch, get_warnings, sampler_hook):
    op_registry_oot[LAYER_NAME] = dict
    reload_plugin(monkeypatch)
    assert op_registry_oot[LAYER_NAME] is dict
    assert sampler_hook.called
    assert get_warnings() == [
        f"serveops falls back to vllm's embedding: builtins.dict has already replaced {LAYER_NAME}"
    ]


@pytest.mark.parametrize("platform", [PlatformEnum.ROCM, PlatformEnum.OOT])
def test_register_falls_back_on_platform_without_kernels(
    platform, monkeypatch, get_warnings, sampler_hook
):
    monkeypatch.setattr(current_platform, "_enum", platform)
    reload_plugin(monkeypatch)
    assert LAYER_NAME not in op_registry_oot
    assert not sampler_hook.called
    [warning] = get_warnings()
    assert "there are no kernels for" in warning


@pytest.mark.parametrize(
    ("target", "old_text", "new_text", "expected"),
    [
        ("EMBEDDING", "forward(self, input_)", "forward(self, input_, scale)", "input_, scale)"),
        ("EMBEDDING", "reduce_results: bool", "scatter_results: bool", "scatter_results"),
        ("SAMPLER", "use_fp64_gumbel: bool", "noise: str", "expected Sampler.__init__("),
        ("REJECTION_SAMPLER", "def _verify(", "def _check(", "found no such function"),
        ("RUNNER", "class GPUModelRunner", "class Runner", "expected GPUModelRunner.sample("),
        (
            "SAMPLING_PARAMS",
            "    min_p: float = 0.0\n",
            "    min_p: float = 0.0\n    typical_p: float = 1.0\n    _cache: int = 0\n",
            "SamplingParams has unknown parameters: typical_p",
        ),
        ("SAMPLING_PARAMS", "class SamplingParams(", "class Other(", "does not define the fields"),
    ],
)
def test_register_falls_back_for_altered_class_with_one_warning(
    target, old_text, new_text, expected, monkeypatch, tmp_path, get_warnings, sampler_hook
):
    set_vllm_version(monkeypatch, "0.37.0")
    alter_source(monkeypatch, tmp_path, getattr(patch_targets, target), old_text, new_text)
    reload_plugin(monkeypatch)
    is_embedding = target == "EMBEDDING"
    assert (LAYER_NAME in op_registry_oot, sampler_hook.called) == (not is_embedding, is_embedding)
    status = get_status("vllm" if is_embedding else "vllm sampler")
    assert not status.active
    assert expected in status.reason
    component = "embedding" if is_embedding else "sampler"
    assert get_warnings() == [f"serveops falls back to vllm's {component}: {status.reason}"]


def test_register_logs_one_warning_if_both_parts_fall_back(monkeypatch, get_warnings, sampler_hook):
    op_registry_oot[LAYER_NAME] = dict
    set_vllm_version(monkeypatch, "0.34.1")
    reload_plugin(monkeypatch)
    assert not sampler_hook.called
    [warning] = get_warnings()
    assert "vllm's embedding and sampler: builtins.dict" in warning
    assert warning.endswith("vLLM 0.35 or later is required, got 0.34.1")


@pytest.mark.parametrize(
    ("version", "expected"),
    [("0.35.0", True), ("0.36.2+cu130", True), ("0.36.1rc1.dev7", False), ("1.0.0", False)],
)
def test_is_tested_release_excludes_later_and_development_versions(version, expected, monkeypatch):
    set_vllm_version(monkeypatch, version)
    assert patch_targets.is_tested_release() is expected
