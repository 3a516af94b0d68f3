"""A forked child predicts, or says why it cannot. Each test forks a new interpreter, so that pytest's is not copied."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxboost.kernels.native import library

pytestmark = pytest.mark.skipif(not hasattr(os, "fork") or library() is None, reason="needs fork and the library")

PREAMBLE = """
import json, os, signal, sys
import jax, jax.numpy as jnp, numpy as np

def attempt(job):
    try:
        return job()
    except RuntimeError as error:
        return str(error)

def in_child(jobs):
    if os.fork() == 0:
        signal.alarm(60)
        print(json.dumps({name: attempt(job) for name, job in jobs.items()}), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
SERVER = """
import jaxboost as jb
from tests import links
from tests.forests import WRAPPERS, Linked, random_model, with_domain

X, path, models = np.random.default_rng(0).normal(size=(50, 2)), sys.argv[1], {}
for name in sorted(set(jb.losses.__all__) - WRAPPERS):
    loss = getattr(jb.losses, name)()
    loss = loss.prepare(np.arange(4)) if name in ("Softmax", "Ordinal") else loss
    models[name] = random_model(X, getattr(loss, "n_outputs", None) or 1, n_rounds=2, loss=loss)
models |= {link.__name__: random_model(X, 3, 3, n_rounds=2, loss=Linked(link)) for link in links.IN_NUMPY}
rich = with_domain(random_model(X, 3, 3, directed=True)).replace(bounds=np.array([[0.0, 0, 3], [9, 4, 6]]))
models["on a device"] = rich = jax.block_until_ready(jax.device_put(rich))
data = jb.Dataset(X, X[:, 0])

def total(result):
    return [float(np.nansum(leaf)) for leaf in jax.tree.leaves(result)]

def reloaded(model):
    model.save(path)
    return jb.load(path)

works = {name: lambda model=model: total(model.predict(X)) for name, model in models.items()} | {
    "load": lambda: total(reloaded(models["Ordinal"]).predict(X)),
    "first_rounds": lambda: total(rich.first_rounds(2).predict(X, offset=X[:, 0])),
    "staged": lambda: total(list(rich.staged_predict(X))),
    "inspect": lambda: total([rich.apply(X), rich.explain(X).values, rich.partial_dependence(0, X).values, rich.start]),
}
in_child(works)
print(json.dumps({name: job() for name, job in works.items()}), flush=True)
in_child({
    "fit": lambda: jb.fit(X, X[:, 0]),
    "Dataset": lambda: jb.Dataset(X, X[:, 0]),
    "boost": lambda: jb.boost(data, jb.losses.Squared(), jb.Config(n_estimators=1)),
    "smooth": lambda: rich.predict(X, smooth=0.1),
    "jit": lambda: jax.jit(rich.predict)(X),
    "link": lambda: random_model(X, loss=Linked(links.needs_xla)).predict(X),
})
"""


def run(script, *arguments):
    command = [sys.executable, "-W", "ignore", "-c", PREAMBLE + script, *arguments]
    output = subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True, timeout=200)
    return list(map(json.loads, output.splitlines()))


def test_a_child_predicts_before_its_parent_has_and_refuses_what_needs_xla(tmp_path):
    in_child, in_parent, refusals = run(SERVER, tmp_path / "model")
    assert in_child == in_parent and all(isinstance(result, list) for result in in_child.values())
    assert len(refusals) == 6 and all('"spawn"' in message for message in refusals.values())


def test_a_child_may_start_jax_itself():
    script = "import jaxboost as jb\nin_child({'rows': lambda: jb.Dataset(np.eye(3), np.arange(3.0)).n_rows})"
    assert run(script) == [{"rows": 3}]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's threads")
def test_a_fork_is_noticed_if_only_the_child_imports_jaxboost():
    script = """
jnp.ones(3).block_until_ready()
def job():
    import jaxboost as jb
    return jb.Dataset(np.eye(3), np.arange(3.0)).n_rows
in_child({"rows": job})
print(json.dumps({"rows": job()}))
"""
    in_child, in_parent = run(script)
    assert '"spawn"' in in_child["rows"] and in_parent == {"rows": 3}
