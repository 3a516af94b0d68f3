"""Text that stands for amounts or dates is refused, names are left out with a warning, and categories are kept."""

import contextlib
import datetime
import pickle
import types
import uuid
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxboost as jb
from jaxboost.data.binner import Binner
from jaxboost.data.opening import open_table
from jaxboost.data.parts import Part, Values
from jaxboost.data.survey import survey

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRENCH = "janvier février mars avril mai juin juillet août septembre octobre novembre décembre".split()  # noqa: SIM905


def word(random, length=6):
    return "".join(random.choice(list("abcdefghijklmnopqrstuvwxyz"), length)).title()


def european(x):
    return f"{x:,.2f}".translate(str.maketrans(",.", ".,"))


AMOUNTS = {
    "brackets": lambda x: f"({-x:.2f})" if x < 0 else f"{x:.2f}",
    "trailing minus": lambda x: f"{-x:.2f}-" if x < 0 else f"{x:.2f}",
    "true minus": lambda x: f"{x:.0f}".replace("-", "\u2212"),
    "credit": lambda x: f"{abs(x):,.2f} {'CR' if x < 0 else 'DR'}",
    "unit": lambda x: f"{x / 10:.1f} kg",
    "whole unit": lambda x: f"{abs(x):.0f}km/h",
    "area": lambda x: f"{abs(x):.0f} m2",
    "words": lambda x: f"{abs(x):.0f} Sq. Ft.",
    "magnitude": lambda x: f"{abs(x):.0f}{'K' if x < 0 else 'M'}",
    "currency code": lambda x: f"USD {x:.2f}",
    "currency sign": lambda x: f"R$ {abs(x):.0f}",
    "rupees": lambda x: f"₹{abs(x):.0f}",
    "yen": lambda x: f"{abs(x):.0f}円",
    "european": lambda x: f"{european(x)}\u00a0€",
    "swiss": lambda x: f"CHF {abs(x):,.2f}".replace(",", "'"),
    "percent": lambda x: f"{x / 100:.2f} %",
    "limit": lambda x: f"<{-x:.0f}" if x < 0 else f"{x:.0f}",
    "scientific": lambda x: f"{x:.3e} mol/L",
    "two units": lambda x: f"{abs(x) // 60:.0f}h {abs(x) % 60:.0f}m",
    "range": lambda x: f"${abs(x):.0f}-${2 * abs(x):.0f}",
    "counts": lambda x: f"{abs(x):.0f}",
    "stray word": lambda x: "not weighed" if x < 0 else f"{x:.1f} lb",
}
DATES = {
    **{
        spelling: lambda time, spelling=spelling: time.strftime(spelling)
        for spelling in [
            *(
                "%d %b %Y",
                "%m/%d/%y",
                "%y-%m-%d",
                "%d.%m.%Y",
                "%B %d, %Y",
                "%d-%b-%y",
                "%d%b%Y",
                "%b %d",
                "%Y%m%d",
            ),
            *("%Y-%m-%dT%H:%M:%S.%f+01:00", "%a, %d %b %Y %H:%M:%S GMT", "%I:%M %p", "%Y%m%dT%H%M%SZ", "%G-W%V-%u"),
        ]
    },
    "french": lambda time: f"{time.day} {FRENCH[time.month - 1]} {time.year}",
    "short french": lambda time: f"{time.day} {FRENCH[time.month - 1]} {time:%y}",
    "japanese": lambda time: f"{time.year}年{time.month}月{time.day}日",
}
IDENTIFIERS = {
    "name": lambda random, row: f"{word(random)} {word(random)}",
    "uuid": lambda random, row: str(uuid.UUID(bytes=random.bytes(16))),
    "hash": lambda random, row: random.bytes(4).hex(),
    "prefixed": lambda random, row: f"user_{row}",
    "spaced": lambda random, row: f"order {random.integers(10**6)}",
    "numbered": lambda random, row: f"#{random.integers(10**6)}",
    "invoice": lambda random, row: f"INV-2021-{row:05}",
    "serial": lambda random, row: str(row),
    "padded": lambda random, row: f"{random.integers(10**5):05}" if row else "unknown",
    "one length": lambda random, row: str(random.integers(10**5, 10**6)),
    "long": lambda random, row: str(random.integers(10**10)),
    "check letter": lambda random, row: f"{random.integers(10**6)}{word(random, 1)}",
    "telephone": lambda random, row: "({}) {}-{}".format(*random.integers(200, 999, 2), random.integers(1000, 9999)),
    "international": lambda random, row: f"+44{random.integers(10**9, 10**10)}",
    "sort code": lambda random, row: "{}-{}-{}".format(*random.integers(10, 100, 3)),
    "email": lambda random, row: f"{row}.{row}@example.com",
    "address": lambda random, row: f"{random.integers(1, 9999)} {random.choice(['High Street', 'Mill Lane'])}",
    "dotted": lambda random, row: "{}.{}.{}.{}".format(*random.integers(256, size=4)),
    "file": lambda random, row: f"{row}.jpg",
    "title": lambda random, row: f"{word(random)} {random.integers(2, 5)} ({random.integers(1950, 2020)})",
    "sentence": lambda random, row: f"{word(random, 60)} cost {row}.50",
}
CATEGORIES = {
    "terms": [f"{months} months" for months in range(6, 120, 6)],
    "months": [f"2021-{month:02}" for month in range(1, 13)],
    "shops": [f"shop {number}" for number in range(400)],
    "codes": [str(7 * number) for number in range(400)],
    "seats": [f"{row}{letter}" for row in range(1, 60) for letter in "ABCDEF"],
    "diagnoses": [f"{letter}{number / 10}" for letter in "EV" for number in range(100, 300)],
    "shelves": [f"A-{row}-{place}" for row in range(1, 30) for place in range(1, 13)],
}
TABLES = {
    "pandas": lambda values: pd.DataFrame({"c": values}),
    "polars": lambda values: pl.DataFrame({"c": values}),
    "arrow": lambda values: pa.table({"c": values}),
    "objects": lambda values: np.array(values, object)[:, None],
}


def feature_of(values, categorical=()):
    return Binner.fit(open_table(pd.DataFrame({"c": values})), None, 255, categorical).features[0]


def amounts(name, size):
    return [AMOUNTS[name](x) for x in np.random.default_rng(size).normal(0, 3000, size)]


def identifiers(name, size):
    random = np.random.default_rng(size)
    return [IDENTIFIERS[name](random, row) for row in range(size)]


@pytest.mark.parametrize("name", AMOUNTS)
def test_amounts_are_refused(name):
    for size in (60, 1200):
        with pytest.raises(ValueError, match=r"Column 'c' .* look like (numbers|amounts).* Convert .* categorical_f"):
            feature_of(amounts(name, size))


@pytest.mark.parametrize("name", DATES)
def test_dates_are_refused(name):
    for size in (60, 1200):
        minutes = np.random.default_rng(size).integers(10**7, size=size).tolist()
        times = [datetime.datetime(2005, 1, 1) + datetime.timedelta(minutes=each) for each in minutes]
        with pytest.raises(ValueError, match=r"Column 'c' .* look like dates.* Parse it.* categorical_features"):
            feature_of(list(map(DATES[name], times)))


def test_months_are_refused_if_each_occurs_once():
    months = list(pd.period_range("1986-01", periods=60, freq="M").strftime("%m/%y"))
    with pytest.raises(ValueError, match="look like dates"):
        feature_of(months)
    assert len(feature_of(2 * months).levels) == 60


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_identifiers_are_left_out_with_a_warning(name):
    for size in (60, 1200):
        with pytest.warns(UserWarning, match="column 'c' of X .* left out"):
            feature = feature_of(identifiers(name, size))
        assert len(feature.levels) < size / 10


@pytest.mark.parametrize("name", CATEGORIES)
def test_levels_that_repeat_are_categories(name):
    assert set(feature_of(3 * CATEGORIES[name]).levels) == set(CATEGORIES[name])


def test_hundreds_of_amounts_or_dates_are_refused_though_they_repeat():
    for values in (amounts("unit", 400), list(pd.date_range("2020", periods=400).strftime("%d %b %Y"))):
        with pytest.raises(ValueError, match="look like"):
            feature_of(3 * values)
        assert set(feature_of(3 * values, ["c"]).levels) == set(values)
        assert set(feature_of(pd.Categorical(3 * values)).levels) == set(values)


def test_a_declared_category_does_not_lose_its_rows_in_silence():
    assert len(feature_of(identifiers("name", 60), ["c"]).levels) == 60
    with pytest.warns(UserWarning, match="left out"):
        feature_of(np.arange(300), ["c"])


def test_frequent_levels_and_missing_values_among_names_are_kept():
    with pytest.warns(UserWarning, match="left out"):
        assert feature_of([*identifiers("name", 60), *20 * ["guest"], *200 * [None]]).levels == (None, "guest")


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("kind", TABLES)
def test_any_table_is_judged_whole_and_warns_once(kind, batched):
    def dataset(values):
        y, make = np.zeros(len(values)), TABLES[kind]
        if not batched:
            return jb.Dataset(make(values), y, eval_set=(make(values[::-1]), y))
        return jb.Dataset.from_batches((make(values[row : row + 6]) for row in range(0, len(values), 6)), y)

    with pytest.raises(ValueError, match="look like amounts"):
        dataset(amounts("unit", 60))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        binner = dataset([*identifiers("name", 60), "guest", "guest"]).binner
        assert not binner.transform(TABLES[kind](identifiers("serial", 9))).any()
        assert not binner.transform(TABLES[kind]([1, 2])).any()
    assert [(each.filename, "left out" in str(each.message)) for each in caught] == [(__file__, True)]
    assert len(dataset(2 * CATEGORIES["terms"] + identifiers("name", 12)).binner.features[0].levels) == 31


def surveyed(*shares):
    """The binner that the last of several processes learns, each holding one share of a column."""
    sent = []

    def share(value):
        sent.append(pickle.loads(pickle.dumps(value)))
        if len(sent) < len(shares):
            raise InterruptedError  # it would wait here for the others
        return sent

    for rank, values in enumerate(shares):
        part = Part(lambda values=values: [open_table(pd.DataFrame({"c": values}))], tuple(map(len, shares)), Values())
        processes = types.SimpleNamespace(rank=rank, share=share, together=contextlib.nullcontext)
        with contextlib.suppress(InterruptedError):
            return survey(part, processes, None, 255, ())


def test_the_rows_of_all_processes_are_judged_together():
    names = identifiers("name", 30)
    assert set(surveyed(names, names).features[0].levels) == set(names)
    with pytest.warns(UserWarning, match="left out"):
        assert not surveyed(names[:10], names[10:20], names[20:]).features[0].levels
    with pytest.raises(ValueError, match=r"Column 'c' .* look like amounts"):
        surveyed(amounts("unit", 9), amounts("unit", 10))


def test_one_warning_names_all_the_columns():
    X = pd.DataFrame({"who": identifiers("name", 60), "x": np.arange(60), "key": identifiers("uuid", 60)})
    with pytest.warns(UserWarning, match="columns 'who', 'key' of X") as caught:
        jb.Dataset(X, np.zeros(60))
    assert len(caught) == 1
