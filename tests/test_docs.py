"""The code in the docs runs, or comes from an example that does."""

import re
import textwrap
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import refimpl
from tests.helpers import assert_same_bits, random

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_porting_guide_quotes_its_examples():
    examples = "".join(path.read_text() for path in ROOT.glob("examples/port_*.py"))
    assert len(blocks("porting.md")) > 3
    for block in blocks("porting.md"):
        assert any(textwrap.indent(block, " " * depth) in examples for depth in (0, 4, 8)), block


def test_the_sharded_tables_are_saved_and_restored(tmp_path):
    names = {"jax": jax, "ocp": ocp, "refimpl": refimpl, "folder": tmp_path, "step": 1}
    names["tables"] = [np.zeros((1_000_000, 8), np.float32), random(0, (20, 8))]
    names["indices"], names["offsets"] = np.full((4, 2), 5), np.tile(np.arange(3), (4, 1))
    names["grad_out"] = random(0, (4, 16))
    _, train, move = blocks("sharding.md")
    exec(train, names)
    saved = names["state"]
    exec(move, names)
    assert names["state"].weights[0].sharding.num_devices == 2
    assert_same_bits(names["state"], saved)


def test_the_readme_takes_a_step():
    names = {}
    exec(blocks("../README.md")[0], names)
    np.testing.assert_allclose(names["params"]["w"], 1 - 1e-3 - 1e-5, rtol=1e-6)


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "notebooks/README.md"]
    for page in pages:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{page.name}: {name}#{anchor}"


def test_the_api_reference_has_every_public_subpackage():
    pages = "".join(path.read_text() for path in ROOT.glob("docs/api/*.md"))
    public = [name for name in refimpl.__all__ if (ROOT / "refimpl" / name).is_dir()]
    assert len(public) >= 3
    assert {f"refimpl.{name}" for name in public} <= set(re.findall(r"::: (\S+)", pages))
