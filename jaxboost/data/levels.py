"""Finding a category's known level for a value that may have been typed, or read from a file, in another way."""

import collections
import functools
import re
import unicodedata
from collections.abc import Sequence

from jaxboost.data.columns import Level
from jaxboost.data.messages import warn

UNSEEN = -1
_TRUTH = {"false": 0, "true": 1}
_INTEGER, _DECIMAL = re.compile(r"0|-?[1-9]\d{0,18}"), re.compile(r"-?\d+\.\d+")
_WHOLE_INTERVAL = re.compile(r"^([(\[]-?\d+)\.0(, -?\d+)\.0([)\]])$")


def fold(text: str) -> str:
    """Text without its case, outer spaces, kinds of inner space, or Unicode's variants of a character."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def with_whole_ends(text: str) -> str:
    """An interval such as "(0.0, 1.0]" as "(0, 1]". pandas gives either, depending on whether values are missing."""
    return _WHOLE_INTERVAL.sub(r"\1\2\3", text)


class LevelFinder:
    """A value is the level that it equals, or else the only one that differs from it just in spelling.

    Spelling is what `fold` removes, and whether a number or a boolean is held as text.
    """

    def __init__(self, levels: Sequence[Level]) -> None:
        self._levels = levels
        self._positions = {level: position for position, level in enumerate(levels)}
        self._texts = [level for level in levels if isinstance(level, str)]
        self._n_numbers = sum(level is not None for level in levels) - len(self._texts)

    @functools.cached_property
    def _alike(self) -> dict[Level, list[int]]:
        alike = collections.defaultdict(list)
        for position, level in enumerate(self._levels):
            alike[_key(level)].append(position)
        return alike

    @functools.cached_property
    def _read_as(self) -> dict[float, list[str]]:
        read_as = collections.defaultdict(list)
        for text in self._texts:
            if (number := _as_a_reader_would(text)) is not None:
                read_as[number].append(text)
        return read_as

    def find(self, value: Level) -> int:
        """The level's position, or `UNSEEN`."""
        return self._positions[value] if value in self._positions else self.find_alike(value)

    def find_alike(self, value: Level) -> int:
        """The position of the only level that is `value` but for its spelling, or `UNSEEN`."""
        if not (self._texts or self._n_numbers):  # spares a column of identifiers the folding of every row
            return UNSEEN
        alike = self._alike.get(_key(value), [])
        if not alike and isinstance(value, bool):
            alike = self._alike.get(int(value), [])
        return alike[0] if len(alike) == 1 else UNSEEN

    def check_types(self, values: Sequence[Level]) -> None:
        """Refuse values whose change of type has lost which level they are."""
        for value in values:
            if value is None or value in self._positions:
                continue
            if isinstance(value, str):
                self._check_text(value)
            else:
                self._check_number(value)

    def _check_text(self, text: str) -> None:
        if self._texts or not self._n_numbers or not text.strip():
            return
        if isinstance(_key(text), str) and self.find_alike(text) == UNSEEN:
            raise ValueError(_change_of_type(text))

    def _check_number(self, number: float) -> None:
        sources = self._read_as.get(number, [])
        found = self.find_alike(number) != UNSEEN
        if len(sources) > 1 or (sources and not found):
            spellings = " or ".join(map(repr, sources[:3]))
            raise ValueError(f"{_change_of_type(number)} That may be {spellings} after a reader guessed its type.")
        mostly_words = 2 * len(self._read_as) < len(self._texts) and not self._n_numbers
        if mostly_words and not found:
            raise ValueError(_change_of_type(number))


class LegacyLevelFinder:
    """The matching of a model from a version 1 file, which must keep its predictions: only 7 and "7" are alike."""

    def __init__(self, levels: Sequence[Level]) -> None:
        self._levels = [level for level in levels if level is not None]
        exact = {level: position for position, level in enumerate(levels)}
        self._positions = {_other_type(level): exact[level] for level in self._levels} | exact

    def find(self, value: Level) -> int:
        """The level's position, or `UNSEEN`."""
        if isinstance(value, int) and value not in self._positions and value.bit_length() <= 64:
            value = float(value)  # long decimals were read as floats
        return self._positions.get(value, UNSEEN)

    def check_types(self, values: Sequence[Level]) -> None:
        """Refuse unknown values of the other type, unless all the text is the plain spelling of numbers."""
        were_text = {isinstance(level, str) for level in self._levels}
        unknown = [value for value in values if value is not None and self.find(value) == UNSEEN]
        changed = [value for value in unknown if were_text == {not isinstance(value, str)}]
        texts = self._levels if were_text == {True} else values
        if not changed or all(_other_type(text) != text for text in texts if isinstance(text, str)):
            return
        if refused := next(filter(None, changed), None):
            raise ValueError(_change_of_type(refused))
        warn(f"A column of X holds {changed[0]!r}, which is taken as an unseen level. {_change_of_type(changed[0])}")


def _change_of_type(value: Level) -> str:
    then, now = ("numbers", "text") if isinstance(value, str) else ("text", "numbers")
    return f"Its categories were {then} when the model was fitted, but now are {now} ({value!r}). Read it as {then}."


def _key(level: Level) -> Level:
    """What all spellings of a level have in common."""
    if isinstance(level, str | bool):
        return _other_type(with_whole_ends(fold(str(level))))
    return level


def _other_type(level: Level) -> Level:
    """A number as text, or text as the number that prints as it. Other text is unchanged."""
    if not isinstance(level, str):
        return str(int(level) if isinstance(level, float) and level.is_integer() else level)
    if _INTEGER.fullmatch(level):
        return int(level)
    return float(level) if _DECIMAL.fullmatch(level) and str(float(level)) == level else level


def _as_a_reader_would(text: str) -> float | None:
    """The number that a reader of files which guesses types could make of `text`."""
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return _TRUTH.get(fold(text))
