import dataclasses

import jax
import pytest

from jaxboost import kernels
from jaxboost.devices import __main__ as command
from jaxboost.devices.checks import CHECKS
from jaxboost.kernels import Kernels


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Broken(Kernels):
    def partition(self, table, leaf, column, left_bins, right_leaf):
        return super().partition(table, leaf, column, left_bins, right_leaf).at[-1].add(1)


@pytest.fixture(autouse=True)
def few_checks(monkeypatch):
    monkeypatch.setattr(command, "CHECKS", {name: CHECKS[name] for name in ("partition", "row sums")})


@pytest.mark.skipif(kernels.library() is None or jax.default_backend() != "cpu", reason="needs the CPU kernels")
def test_it_checks_then_times(capsys):
    assert command.main(["--kernels", "cpu", "--rows", "500", "--columns", "3", "--depth", "2", "--trees", "2"]) == 0
    printed = capsys.readouterr().out
    assert printed.index("partition        ok") < printed.index("growing a tree") < printed.index('kernels="cpu"')
    assert "DIFFERS" not in printed


def test_one_wrong_row_fails_the_command(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "select", lambda *_: Broken())
    assert command.main(["--only", "checks", "--kernels", "xla"]) == 1
    printed = capsys.readouterr().out
    assert "partition        FAILED" in printed
    assert "row sums         ok" in printed


def test_a_bad_size_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["--rows", "0"])
    assert "at least 1" in capsys.readouterr().err
