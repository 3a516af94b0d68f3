"""Each worked loss in the top-level losses/ folder runs, and does what its file says that it does."""

import functools
import runpy
from pathlib import Path

import pytest

import jaxboost

FOLDER = Path(__file__).parents[2] / "losses"
CLAIMS = {
    "adaptive_robust": lambda shape, error, squared_error: shape < 1 and error < squared_error / 2,
    "concordance": lambda ours, our_spread, theirs, their_spread: ours > 0.55 and our_spread > their_spread,
    "decision_costs": lambda profit, classifier, single_action: profit > max(classifier, single_action) + 10,
    "discrete_choice": lambda accuracy, commonest: accuracy > 2 * commonest,
    "fairness": lambda gap, auc, fair_gap, fair_auc: fair_gap < gap / 4 and fair_auc > auc - 0.03,
    "zero_inflated": lambda loss, poisson, zeros, ours, theirs: (
        loss < poisson - 0.2 and abs(ours - zeros) < abs(theirs - zeros) / 4
    ),
}


def test_every_file_has_a_claim():
    assert {path.stem for path in FOLDER.glob("*.py")} == CLAIMS.keys()


@pytest.mark.parametrize("name", CLAIMS)
def test_a_worked_loss_earns_its_place(name, monkeypatch):
    quick = functools.partial(jaxboost.fit, n_estimators=40, learning_rate=0.1, max_leaves=6)
    monkeypatch.setattr(jaxboost, "fit", quick)
    results = runpy.run_path(str(FOLDER / f"{name}.py"))["main"]()
    assert CLAIMS[name](*results.values()), results
