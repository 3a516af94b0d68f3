"""Imports point one way: those inside functions and those for type checkers too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "jaxboost"
ORDER = [  # each may import only itself and those before it
    "limits",
    "compiler",
    "kernels",
    "parallel",
    "data",
    "trees",
    "loss",
    "objective",
    "losses",
    "metrics",
    "prediction",
    "inspection",
    "io",
    "model",
    "boosting",
    "training",
    "plot",
    "estimators",
    "__init__",
    "devices",
]
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE.rglob("*.py"))
}


def layer(module):
    return [*module.split("."), "__init__"][1]


def imports(source):
    """The package's modules that some source names in an import, at any depth."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Write imports in full."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found & FILES.keys()


IMPORTS = {module: imports(path.read_text(encoding="utf-8")) for module, path in FILES.items()}


def test_hidden_imports_are_found():
    source = "if TYPE_CHECKING:\n  import jaxboost.loss\ndef f():\n  from jaxboost import limits, fit\n  import os"
    assert imports(source) == {"jaxboost.loss", "jaxboost.limits", "jaxboost"}


def test_every_part_has_its_place():
    assert set(map(layer, FILES)) == set(ORDER)


def test_imports_follow_the_order():
    against = [
        f"{module} imports {imported}"
        for module in FILES
        for imported in sorted(IMPORTS[module])
        if ORDER.index(layer(imported)) > ORDER.index(layer(module))
    ]
    assert not against, "\n".join(against)


def test_no_modules_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == FILES.keys()  # a CycleError names the circle


def test_importing_the_package_loads_no_optional_library():
    script = "import sys, jaxboost; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    optional = {"sklearn", "matplotlib", "optax", "pandas", "polars", "pyarrow", "onnx", "treelite", "shap", "numpyro"}
    assert "jaxboost" in loaded and not loaded & optional
