import logging
from unittest import mock

import pytest

from serveops import BackendError
from serveops.integrations.common import vllm_worker


@pytest.fixture
def get_warnings(caplog, monkeypatch):
    """Returns a function that lists the plugin's logged warnings.

    The handler is attached directly, since vLLM's logger does not propagate records to pytest.
    """
    vllm_worker.warn_of_fallback.cache_clear()
    monkeypatch.setattr(vllm_worker.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(vllm_worker.logger, "propagate", False)
    return lambda: [
        text
        for name, level, text in caplog.record_tuples
        if name == vllm_worker.logger.name and level >= logging.WARNING
    ]


@pytest.fixture
def build_failure_warning():
    """Makes the library fail to load, and yields the expected warning."""
    with (
        mock.patch.dict(vllm_worker.load_failures, clear=True),
        mock.patch("serveops.load", side_effect=BackendError("no compiler\nwas found")),
    ):
        yield "serveops falls back to the engine's own kernels: BackendError: no compiler was found"
