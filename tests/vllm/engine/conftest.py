"""Whole engines on the CPU. They patch torch and vLLM, so they need their own pytest process."""

import os

os.environ.update(
    SERVEOPS_VLLM="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TRITON_INTERPRET="1",
    # With no visible device, vLLM accepts a Triton that has no driver.
    CUDA_VISIBLE_DEVICES="",
)

import pytest
import transformers

from tests.vllm.engine.engines import MODEL


@pytest.fixture(scope="session")
def reference_model():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A model directory for tests that start many engines or interpret vLLM's sampler."""
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    directory = tmp_path_factory.mktemp("tiny")
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    return str(directory)
