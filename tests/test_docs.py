"""The examples in the README, the docs and the docstrings run, and the docs leave nothing out."""

import doctest
import importlib
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxboost

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
NEEDS_OWN_PROCESS = re.compile(r"jax\.config\.update|os\.environ|Mesh\(|make_mesh")

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf8"))]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("jaxboost/**/*.py"))
    if ">>> " in path.read_text("utf8")
]


def script_of(text):
    """A page's Python blocks, each on the lines that it has in the page, so that a traceback's numbers hold."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + textwrap.dedent(block[2])
    return script


def test_blocks_keep_their_lines():
    page = "Text\n```python\na = 1\n```\n```py\nskipped\n```\n- Item\n  ```python\n  b = a\n  ```\n"
    assert script_of(page) == "\n\na = 1\n" + "\n" * 6 + "b = a\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    code, script = script_of(page.read_text("utf8")), tmp_path / f"{page.stem}_page.py"
    script.write_text(code, "utf8")
    monkeypatch.chdir(tmp_path)
    if NEEDS_OWN_PROCESS.search(code):
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        settings = {"JAX_NUM_CPU_DEVICES": "4", "MPLBACKEND": "agg"}
        subprocess.run([sys.executable, script], env=os.environ | settings, check=True)
    else:
        plt.switch_backend("agg")
        runpy.run_path(str(script))
        plt.close("all")


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "jnp": jnp, "jax": jax, "jaxboost": jaxboost}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names, verbose=False)
    assert result.attempted and not result.failed


def test_reference_has_every_public_name():
    documented = set(re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf8"), re.MULTILINE))
    for module in jaxboost, jaxboost.losses, jaxboost.metrics, jaxboost.plot:
        if module.__name__ not in documented:  # a module's own entry shows all of its names
            assert {f"{module.__name__}.{name}" for name in module.__all__} <= documented
