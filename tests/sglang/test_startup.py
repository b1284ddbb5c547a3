"""When the plugin replaces SGLang's sampler, and what it logs if it does not."""

import logging

import pytest
from sglang.srt.layers import sampler as upstream

import serveops
from serveops.integrations import sglang as plugin
from serveops.integrations import status
from serveops.integrations.sglang import patch_targets, sampler, startup


@pytest.fixture(autouse=True)
def reset_plugin(configure, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "sglang.serveops")
    monkeypatch.setattr(upstream, "_CUSTOM_SAMPLER_FACTORIES", {})
    plugin._activate_plugin.cache_clear()


def create_registered_sampler():
    plugin.register()
    return upstream.create_sampler()


def assert_sampler_falls_back(caplog, cause):
    assert type(create_registered_sampler()) is upstream.Sampler
    assert type(upstream.create_sampler()) is upstream.Sampler
    [message] = caplog.messages
    assert message.startswith("serveops falls back to sglang's sampler: ")
    assert cause in message


@pytest.mark.parametrize("backend", ["pytorch", "flashinfer"])
def test_register_replaces_builtin_backends(configure, caplog, backend):
    configure(sampling_backend=backend)
    assert type(create_registered_sampler()) is sampler.Sampler
    assert caplog.messages == ["serveops handles the sampling of sglang"]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("EAGLE", "serveops handles the verification of sglang's drafts"),
        ("UNO", "serveops falls back to sglang's verification of drafts: --speculative-algorithm"),
    ],
)
def test_register_logs_state_of_verification(configure, caplog, algorithm, message):
    configure(speculative_algorithm=algorithm)
    assert type(create_registered_sampler()) is sampler.Sampler
    assert any(logged_message.startswith(message) for logged_message in caplog.messages)


def test_register_does_nothing_without_variable(monkeypatch, caplog):
    monkeypatch.delenv("SERVEOPS_SGLANG")
    assert type(create_registered_sampler()) is upstream.Sampler
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"enable_watermark": True}, "--enable-watermark is not supported"),
        ({"rl_on_policy_target": "fsdp"}, "--rl-on-policy-target is not supported"),
        ({"device": "xpu"}, "no kernels for --device xpu"),
    ],
)
def test_sampler_falls_back_for_unsupported_option(configure, caplog, arguments, cause):
    configure(**arguments)
    assert_sampler_falls_back(caplog, cause)


def test_sampler_falls_back_if_library_does_not_load(monkeypatch, caplog):
    def raise_load_error(_):
        raise serveops.BackendError("no compiler")

    monkeypatch.setattr(serveops, "load", raise_load_error)
    assert_sampler_falls_back(caplog, "no compiler")


def test_sampler_falls_back_for_changed_signature(monkeypatch, caplog):
    monkeypatch.setitem(patch_targets.SAMPLER.signatures, "forward", ("self", "logits"))
    assert_sampler_falls_back(caplog, "expected Sampler.forward(self, logits)")


def test_sampler_falls_back_for_unknown_request_field(monkeypatch, caplog):
    known_fields = patch_targets._KNOWN_SAMPLING_FIELDS - {"min_ps"}
    monkeypatch.setattr(patch_targets, "_KNOWN_SAMPLING_FIELDS", known_fields)
    assert_sampler_falls_back(caplog, "the fields min_ps")


def test_untested_release_is_used_if_samplers_agree(monkeypatch):
    monkeypatch.setattr(patch_targets, "get_version", lambda: "1.1.0")
    assert type(create_registered_sampler()) is sampler.Sampler


@pytest.mark.parametrize("filter_order", ["min_p_first", "min_p_last"])
def test_untested_release_falls_back_if_filter_order_differs(monkeypatch, caplog, filter_order):
    get_filters = sampler.get_filters
    monkeypatch.setattr(patch_targets, "get_version", lambda: "1.1.0")
    monkeypatch.setattr(
        sampler,
        "get_filters",
        lambda sampling_info: get_filters(sampling_info) | {"filter_order": filter_order},
    )
    assert_sampler_falls_back(caplog, "SGLang 1.1.0 is untested")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, None),
        ({"speculative_algorithm": "DFLASH"}, "--speculative-algorithm DFLASH"),
        ({"speculative_use_rejection_sampling": True}, "--speculative-use-rejection-sampling"),
        ({"speculative_accept_threshold_acc": 0.5}, "--speculative-accept-threshold-acc"),
    ],
)
def test_verification_falls_back_for_unsupported_option(configure, arguments, cause):
    configure(**{"speculative_algorithm": "EAGLE3"} | arguments)
    assert startup.find_verification_fallback_cause() == (cause and f"{cause} is not supported")


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({}, "the signatures match"),
        ({"SERVEOPS_SGLANG": "0"}, "set SERVEOPS_SGLANG=1"),
        ({"SGLANG_PLUGINS": "other"}, "SGLANG_PLUGINS does not list serveops"),
    ],
)
def test_get_statuses_reports_plugin(monkeypatch, variables, reason):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    [entry] = (entry for entry in status.get_statuses() if entry.name == "sglang")
    assert entry.active == (not variables)
    assert reason in entry.reason
