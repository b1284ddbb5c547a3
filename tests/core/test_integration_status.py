"""`get_statuses` on stub installations. tests/vllm covers the real engines."""

import sys
from pathlib import Path

import pytest

from serveops.integrations.status import get_statuses
from serveops.integrations.vllm import patch_targets as vllm_targets
from serveops.integrations.vllm_ascend import patch_targets as ascend_targets


@pytest.fixture(autouse=True)
def site_directory(tmp_path, monkeypatch):
    """Makes the working directory the only entry of `sys.path`."""
    get_statuses()  # Completes the standard library's lazy imports.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setenv("SERVEOPS_VLLM", "1")
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def install_package(name, version="1"):
    write_file(f"{name}/__init__.py", "raise AssertionError('an engine was imported')")
    write_file(f"{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}")


def install_target(target, **overrides):
    install_package(target.module.partition(".")[0])
    signatures = {**target.signatures, **overrides}
    body = "".join(f"\n def {name}({', '.join(names)}): ..." for name, names in signatures.items())
    write_file(target.module.replace(".", "/") + ".py", f"class {target.class_name}:{body}")


def install_entry_point(group="vllm.general_plugins"):
    install_package("serveops")
    write_file("serveops-1.dist-info/entry_points.txt", f"[{group}]\nserveops = a:b")


def get_status(name):
    return next((status.active, status.reason) for status in get_statuses() if status.name == name)


def test_statuses_are_inactive_if_nothing_is_installed():
    names = ["transformers", "vllm", "vllm sampler", "vllm-ascend", "vllm-ascend sampler"]
    names += ["sglang", "fastdeploy"]
    expected = [(name, False, f"{name.split()[0]} is not installed") for name in names]
    assert get_statuses() == expected


@pytest.mark.parametrize(
    ("version", "is_active"),
    [("4.57.1", False), ("5.2.0", False), ("5.3.0rc1", True), ("5.27", True)],
)
def test_transformers_status_depends_on_version(version, is_active):
    install_package("transformers", version)
    assert get_status("transformers")[0] is is_active
    assert version in get_status("transformers")[1]


@pytest.mark.parametrize(
    ("variable", "value", "is_active", "reason"),
    [
        ("SERVEOPS_VLLM", "0", False, "set SERVEOPS_VLLM=1"),
        ("VLLM_PLUGINS", "", False, "VLLM_PLUGINS does not list serveops"),
        ("VLLM_PLUGINS", "other,serveops", True, "the signatures match"),
    ],
)
def test_vllm_status_depends_on_environment(variable, value, is_active, reason, monkeypatch):
    install_target(vllm_targets.EMBEDDING)
    install_entry_point()
    monkeypatch.setenv(variable, value)
    assert get_status("vllm")[0] is is_active
    assert reason in get_status("vllm")[1]


def test_vllm_status_requires_entry_point():
    install_target(vllm_targets.EMBEDDING)
    assert get_status("vllm") == (False, "vLLM cannot find the plugin; install serveops with pip")


def test_vllm_status_names_changed_signature_and_missing_module():
    install_target(vllm_targets.EMBEDDING, forward=("self", "input_", "*", "scale"))
    assert get_status("vllm") == (
        False,
        "expected VocabParallelEmbedding.forward(self, input_), found (self, input_, scale)",
    )
    missing_module = f"the module {vllm_targets.RUNNER.module} does not exist"
    assert get_status("vllm sampler") == (False, missing_module)


@pytest.mark.parametrize("target", ascend_targets.EMBEDDINGS, ids=["0.26", "0.23"])
def test_vllm_ascend_takes_precedence_over_vllm(target):
    install_target(vllm_targets.EMBEDDING)
    install_target(target)
    install_entry_point()
    assert get_status("vllm") == (False, "vllm-ascend is installed, and takes precedence")
    assert get_status("vllm-ascend")[0]


def test_ascend_v1_sampler_status_checks_both_classes():
    install_entry_point()
    install_target(ascend_targets.V1_SAMPLER)
    install_target(ascend_targets.V1_BASE_SAMPLER, sample=("self", "logits"))
    assert "expected Sampler.sample(" in get_status("vllm-ascend sampler")[1]
    install_target(ascend_targets.V1_BASE_SAMPLER)
    assert get_status("vllm-ascend sampler")[0]
    assert not get_status("vllm-ascend")[0]


def test_fastdeploy_status_requires_entry_point_and_fd_plugins(monkeypatch):
    monkeypatch.delenv("FD_PLUGINS", raising=False)
    install_package("fastdeploy")
    install_package("serveops")
    assert "install serveops with pip" in get_status("fastdeploy")[1]
    install_entry_point("fastdeploy.model_register_plugins")
    assert get_status("fastdeploy") == (False, "add serveops to FD_PLUGINS to enable it")
    monkeypatch.setenv("FD_PLUGINS", "other,serveops")
    is_active, reason = get_status("fastdeploy")
    assert is_active
    assert "sampling falls back: the module fastdeploy.model_executor" in reason
