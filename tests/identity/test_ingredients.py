"""The ingredients that both engines spell alike."""

import os

import pytest

from ucm.identity.ingredients import from_engine, from_environment


def service_variables(service):
    """What Kubernetes gives a pod for a Service with one named port."""
    address = "tcp://10.96.0.17:8000"
    values = {"SERVICE_HOST": "10.96.0.17", "SERVICE_PORT": "8000", "SERVICE_PORT_HTTP": "8000"}
    values |= {"PORT": address, "PORT_8000_TCP": address, "PORT_8000_TCP_PROTO": "tcp"}
    values |= {"PORT_8000_TCP_PORT": "8000", "PORT_8000_TCP_ADDR": "10.96.0.17"}
    return {f"{service}_{name}": value for name, value in values.items()}


def test_a_service_is_no_ingredient_and_a_similar_variable_is(monkeypatch):
    monkeypatch.setattr(os, "environ", service_variables("VLLM_LLAMA_FP8"))
    assert from_environment(lambda name: True) == {}
    for name in ("VLLM_FP8_SUPPORT", "VLLM_PORTABLE_FP8", "VLLM_SERVICE_DTYPE"):
        monkeypatch.setattr(os, "environ", {name: "1"})
        assert from_environment(lambda name: True)["environment"].startswith(f"{name}#")


@pytest.mark.parametrize(
    ("name", "version", "old_pages_engine", "expected"),
    [
        ("sglang", "1.0.1", None, "sglang-1.0.1"),
        ("sglang", "1.0.1", "1.0.1", None),
        ("sglang", "1.0.1+cu129", "1.0.1", None),
        ("sglang", "1.0.1.post1", "1.0.1", "sglang-1.0.1.post1"),
        ("sglang", "1.0.10", "1.0.1", "sglang-1.0.10"),
        ("vllm", "0.35.0", None, "vllm-0.35"),
        ("vllm", "0.35.0+cu129", "0.35.0", "vllm-0.35"),
        ("vllm", "0.35.0+fix1", None, "vllm-0.35.0+fix1"),
        ("vllm", "0.35.1", "0.35.1", "vllm-0.35.1"),
    ],
)
def test_only_the_version_that_computed_old_pages_keeps_their_name(
    name, version, old_pages_engine, expected
):
    assert from_engine(name, version, old_pages_engine).get("engine") == expected
