from unittest import mock

import pytest
from vllm import envs
from vllm.model_executor.custom_op import op_registry_oot


@pytest.fixture(autouse=True)
def isolated_registries(monkeypatch):
    monkeypatch.setenv("SERVEOPS_VLLM", "1")
    with mock.patch.dict(op_registry_oot), mock.patch.dict(envs.environment_variables):
        yield
