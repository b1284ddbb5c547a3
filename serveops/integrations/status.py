"""Whether each integration would take effect in this environment. Imports none of the engines."""

import os
from importlib import metadata, util
from typing import NamedTuple

from serveops.integrations import sglang, transformers, vllm, vllm_ascend
from serveops.integrations.common.signature_check import get_package_directory
from serveops.integrations.fastdeploy.patch_targets import SAMPLE_FUNCTION
from serveops.integrations.sglang import patch_targets as sglang_targets
from serveops.integrations.vllm import patch_targets as vllm_targets
from serveops.integrations.vllm_ascend import patch_targets as ascend_targets


class Status(NamedTuple):
    name: str
    active: bool
    reason: str


def get_statuses() -> list[Status]:
    return [
        _get_transformers_status(),
        *_get_vllm_statuses("vllm"),
        *_get_vllm_statuses("vllm-ascend"),
        _get_sglang_status(),
        _get_fastdeploy_status(),
    ]


def _get_transformers_status() -> Status:
    name = "transformers"
    distribution = next(iter(metadata.distributions(name=name)), None)
    if distribution is None:
        return Status(name, False, f"{name} is not installed")
    if not transformers.is_supported_version(version := distribution.version):
        return Status(name, False, f"needs {transformers.OLDEST_VERSION} or newer, got {version}")
    return Status(name, True, f"{version} is supported, for each model given to patch(model)")


def _get_vllm_statuses(engine: str) -> list[Status]:
    """Returns the statuses of the embedding and the sampler of "vllm" or "vllm-ascend"."""
    if cause := _find_vllm_installation_error(engine):
        return [Status(engine, False, cause), Status(f"{engine} sampler", False, cause)]
    is_ascend = engine == "vllm-ascend"
    embedding = ascend_targets.get_embedding_target() if is_ascend else vllm_targets.EMBEDDING
    if is_ascend and vllm_ascend.has_v1_runner():
        sampler_cause = ascend_targets.get_v1_sampler_incompatibility()
    else:
        sampler_cause = vllm_targets.get_sampler_incompatibility()
    disabled_cause = _find_vllm_activation_error()
    embedding_cause = embedding.get_incompatibility_reason() or disabled_cause
    sampler_cause = sampler_cause or disabled_cause
    success_message = f"{vllm.ENABLE_VARIABLE}=1, and the signatures match"
    sampler_success_message = f"{success_message}; the engine's log names any fallback at start-up"
    return [
        Status(engine, not embedding_cause, embedding_cause or success_message),
        Status(f"{engine} sampler", not sampler_cause, sampler_cause or sampler_success_message),
    ]


def _find_vllm_installation_error(engine: str) -> str | None:
    for name in (engine, "vllm"):
        if get_package_directory(name.replace("-", "_")) is None:
            return f"{name} is not installed"
    if engine == "vllm" and vllm_ascend.is_installed():
        return "vllm-ascend is installed, and takes precedence"
    return None


def _find_vllm_activation_error() -> str | None:
    if not metadata.entry_points(group="vllm.general_plugins", name="serveops"):
        return "vLLM cannot find the plugin; install serveops with pip"
    if "serveops" not in os.environ.get("VLLM_PLUGINS", "serveops").split(","):
        return "VLLM_PLUGINS does not list serveops"
    return None if vllm.is_enabled() else f"set {vllm.ENABLE_VARIABLE}=1 to enable it"


def _get_sglang_status() -> Status:
    name, variable = "sglang", sglang.ENABLE_VARIABLE
    if get_package_directory(name) is None:
        return Status(name, False, f"{name} is not installed")
    if cause := sglang_targets.get_sampler_incompatibility():
        return Status(name, False, cause)
    if not metadata.entry_points(group="sglang.srt.plugins", name="serveops"):
        return Status(name, False, "SGLang cannot find the plugin; install serveops with pip")
    allowed_plugins = os.environ.get("SGLANG_PLUGINS") or "serveops"
    if "serveops" not in map(str.strip, allowed_plugins.split(",")):
        return Status(name, False, "SGLANG_PLUGINS does not list serveops")
    if not sglang.is_enabled():
        return Status(name, False, f"set {variable}=1 to enable it")
    success_message = f"{variable}=1, and the signatures match"
    return Status(name, True, f"{success_message}; the engine's log names any fallback at start-up")


def _get_fastdeploy_status() -> Status:
    name = "fastdeploy"
    if util.find_spec(name) is None:
        return Status(name, False, f"{name} is not installed")
    if not metadata.entry_points(group="fastdeploy.model_register_plugins", name="serveops"):
        return Status(name, False, "FastDeploy cannot find the plugin; install serveops with pip")
    if "serveops" not in os.environ.get("FD_PLUGINS", "").split(","):
        return Status(name, False, "add serveops to FD_PLUGINS to enable it")
    if reason := SAMPLE_FUNCTION.get_incompatibility_reason():
        return Status(name, True, f"packing only; sampling falls back: {reason}")
    return Status(name, True, "FD_PLUGINS lists serveops; FastDeploy's log names any fallback")
