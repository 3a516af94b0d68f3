"""Models that jaxboost 0.1.0 saved give the bins and predictions that it recorded, in version_1_results.npz."""

from pathlib import Path

import numpy as np
import pytest

import jaxboost as jb
from tests.data import tables
from tests.forests import reloaded

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def results():
    with np.load(HERE / "version_1_results.npz") as file:
        return dict(file)


@pytest.fixture(params=["as released", "saved again"])
def model(request, tmp_path):
    model = jb.load(HERE / "version_1_every_kind.jaxboost")
    return model if request.param == "as released" else reloaded(model, tmp_path)


def test_every_kind_of_column_is_read_as_it_was(model, results):
    X = tables.every_kind()
    np.testing.assert_array_equal(model.bin(X), results["bins"])
    np.testing.assert_array_equal(model.bin(model.encode(X)), results["bins"])
    np.testing.assert_allclose(model.predict(X), results["predicted"], rtol=1e-12)


def test_levels_that_were_unseen_stay_so_with_a_warning(model, results):
    with pytest.warns(UserWarning) as caught:
        bins = model.bin(tables.retyped(tables.every_kind()))
    np.testing.assert_array_equal(bins, results["retyped_bins"])
    said = " ".join(str(each.message) for each in caught)
    assert "No value in columns 'text', 'text of booleans', 'text of digits'" in said and "holds 0, which" in said


def test_a_change_of_type_is_refused_as_it_was(model):
    with pytest.raises(ValueError, match=r"'text of digits' .* were text"):
        model.predict(tables.every_kind().assign(**{"text of digits": 1}))


def test_batches_are_binned_for_it_as_they_were(model, results):
    X = tables.every_kind()
    data = jb.Dataset.from_batches(iter([X[:-4], X[-4:]]), np.zeros(len(X)), binner=model.binner)
    np.testing.assert_array_equal(np.asarray(data.rows.table.bins)[: len(X), : X.shape[1]], results["bins"])


@pytest.mark.parametrize("order", [[2, 0, 1], [0, 1, 2], [1, 2, 0]])
def test_integer_labels_are_still_its_names(order, results):
    model = jb.load(HERE / "version_1_numbered.jaxboost")
    assert model.feature_names == ["2", "0", "1"]
    np.testing.assert_allclose(model.predict(tables.numbered()[order]), results["numbered"], rtol=1e-12)
