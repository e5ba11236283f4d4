import importlib.util
import os
import platform

import jax
import pytest

# Before torch is imported: the in-process oracles must run the kernels that match="cpu" names.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
os.environ["FBGEMM_ENABLE_INSTRUCTIONS"] = "AVX2"

jax.config.update("jax_num_cpu_devices", 8)


def pytest_ignore_collect(collection_path):
    if collection_path.name != "live":
        return None
    missing = [name for name in ("torch", "fbgemm_gpu") if not importlib.util.find_spec(name)]
    # In CI on x86 the live tests are collected all the same, and fail on their imports.
    required = os.environ.get("CI") and platform.machine() == "x86_64"
    return True if missing and not required else None


def pytest_report_header():
    oracles = all(importlib.util.find_spec(name) for name in ("torch", "fbgemm_gpu"))
    return f"jax {jax.__version__}; " + ("with" if oracles else "WITHOUT") + " torch and FBGEMM"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def shared_programs(monkeypatch):
    """Subprocesses find what this process has compiled only if they have as many devices."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(jax.config.jax_num_cpu_devices))


@pytest.fixture
def everything_native(monkeypatch):
    """Small leaves take the hardware's instructions too."""
    jax.clear_caches()
    monkeypatch.setattr("refimpl.arith.dispatch.NATIVE_FROM_SIZE", 0)
    yield
    jax.clear_caches()
