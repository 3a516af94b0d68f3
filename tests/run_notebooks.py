"""Every notebook runs, and with it the assertions of its claims."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
each_notebook = pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


@each_notebook
def test_notebook_runs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # scikit-learn's threads would spin while other tests hold the cores
    monkeypatch.delenv("MPLBACKEND", raising=False)  # so that pictures are drawn into the notebook
    notebook = NotebookClient(nbformat.read(path, 4), startup_timeout=600).execute(cwd=tmp_path)
    assert any("image/png" in output.get("data", ()) for output in outputs(notebook))


@each_notebook
def test_notebook_is_stored_after_one_clean_run(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert any("image/png" in output.get("data", ()) for output in outputs(notebook))
    for output in outputs(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        text = output.get("text") or output.data.get("text/plain", "")
        assert not re.search(r"(?<![\w/])/\w+/\w+", text), "an output holds a file's path"


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]
