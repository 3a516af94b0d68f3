import dataclasses

import jax
import pytest

from jaxboost import kernels
from jaxboost.devices import __main__ as command
from jaxboost.devices import timings
from jaxboost.devices.checks import CHECKS
from jaxboost.kernels import Kernels


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Broken(Kernels):
    def partition(self, table, leaf, column, left_bins, right_leaf):
        return super().partition(table, leaf, column, left_bins, right_leaf).at[-1].add(1)


@pytest.fixture(autouse=True)
def few_checks(monkeypatch):
    jax.config.update("jax_disable_most_optimizations", True)  # conftest.py puts it back
    monkeypatch.setattr(command, "CHECKS", {name: CHECKS[name] for name in ("partition", "row sums")})


@pytest.mark.skipif(kernels.library() is None or jax.default_backend() != "cpu", reason="needs the CPU kernels")
def test_it_prints_one_block_of_checks_then_timings(capsys, monkeypatch):
    monkeypatch.setattr(timings, "FEW_ROWS", 400)
    assert command.main(["--kernels", "cpu", "--rows", "500", "--columns", "3", "--depth", "2", "--trees", "2"]) == 0
    before, block, after = capsys.readouterr().out.split("```")
    assert not before and not after.strip() and "FAILED" not in block and "DIFFERS" not in block
    lines = "2 of 2 checks", "default tree", "compiling", "predict 1 ", "predict 500", "depth 2", "400 rows", "kinked"
    assert sorted(lines, key=block.index) == list(lines)


def test_one_wrong_row_fails_the_command(capsys, monkeypatch):
    monkeypatch.setattr(kernels, "select", lambda *_: Broken())
    assert command.main(["--only", "checks", "--kernels", "xla"]) == 1
    printed = capsys.readouterr().out
    assert "xla partition: FAILED" in printed
    assert "1 of 2 checks passed" in printed


def test_a_bad_size_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["--rows", "0"])
    assert "at least 1" in capsys.readouterr().err
