"""Marks the tests that need Flax's `nnx`, and leaves them out on a JAX that it cannot import."""

import importlib
import re
from pathlib import Path

import jax

ROOT = Path(__file__).parent
IMPORTS_NNX = re.compile(r"^(from|import) (flax\b.*\bnnx|refimpl\b.*\bnn)\b", re.MULTILINE)
NEED_NNX = {
    *ROOT.glob("refimpl/nn/**/*.py"),
    *(path for path in ROOT.glob("tests/**/test_*.py") if IMPORTS_NNX.search(path.read_text())),
}


def is_ahead_of_flax():
    """Flax 0.12.12's `nnx` imports a private name that JAX 0.12.2 has dropped."""
    try:
        importlib.import_module("flax.nnx")
    except ImportError as error:
        return error.name == "jax._src.tree_util"
    return False


WITHOUT_NNX = jax.__version_info__ >= (0, 12, 2) and is_ahead_of_flax()
collect_ignore = [ROOT / "refimpl/nn", *NEED_NNX] if WITHOUT_NNX else []


def pytest_itemcollected(item):
    if item.path in NEED_NNX:
        item.add_marker("nnx")


def pytest_report_header():
    return ["WITHOUT refimpl.nn: this Flax cannot import this JAX"] if WITHOUT_NNX else []
