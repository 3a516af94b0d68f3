"""Telling text that stands for amounts or dates from names and codes, by its form rather than by its spelling.

Nothing here converts text: "1.234" and "01/02/03" have several readings, so a column that needs one is refused.
"""

import collections
import heapq
import re
import statistics
import unicodedata
import zlib
from collections.abc import Callable, Collection

_SAMPLE_SIZE = 1000
_LONGEST = 64  # characters in an amount or a date
_MOST_WORDINGS = 5  # units in a column of amounts. Codes such as the seat "12C" have more
_MOST_DATE_WORDS = 40  # months, weekdays, zones and the like. Titles such as "Alien 3 (1992)" have more
_LONG_NUMBER = 8  # digits. People write amounts of this size with separators, and identifiers without

_WORD = re.compile(r"[^\W\d_]+")
_DIGITS = re.compile(r"\d+")
_GROUPED = r"\d{1,3}(?:[.,'\u2019\s]\d{2,3})*[.,'\u2019\s]\d{3}(?!\d)"
_NUMBER = re.compile(rf"(?:(?:{_GROUPED}|\d+)(?:[.,]\d+)?|(?<![\w.,])[.,]\d+)(?:[eE][-+]?\d+)?")
_PROPER_NAME = re.compile(r"[A-Z][a-z]{2,}\s[A-Z]")
_CLOCK = re.compile(r"(?<![\d:])\d\d?:[0-5]\d(:[0-6]\d)?([.,]\d+)?(\s?[-+]\d\d:?(\d\d)?)?(?![\d:])")
_PACKED_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)(?:[T_ ]?[0-2]\d[0-5]\d(?:[0-5]\d)?)?(?!\d)")
_MONTH = re.compile(
    r"jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sept?|oct(ober)?|nov|dec|(sept|nov|dec)ember"
)


class Texts:
    """A column's distinct values, judged by a sample that does not depend on their order."""

    def __init__(self, distinct: Collection[str]) -> None:
        self.count = len(distinct)
        sample = heapq.nsmallest(_SAMPLE_SIZE, distinct, key=lambda text: (zlib.crc32(ascii(text).encode()), text))
        self.sample = sorted(sample)
        self._short = [text.strip() for text in self.sample if len(text) <= _LONGEST]

    def are_digits(self) -> bool:
        """Whether all are digits alone, as codes, telephone numbers and counts may all be."""
        return all(text.strip().removeprefix("+").isdecimal() for text in self.sample)

    def are_numbers(self) -> bool:
        """Whether nearly all are one number, with only signs, brackets or symbols around it."""
        return not self._are_padded() and self._nearly_all(sum(map(_is_number, self._short)))

    def are_counts(self) -> bool:
        """Whether texts of digits alone vary as quantities do, and not as serial numbers or codes of one length."""
        lengths = [len(text) for text in self._short]
        if len(set(lengths)) < 2 or self._are_padded() or statistics.median(lengths) >= _LONG_NUMBER:
            return False
        values = [int(text) for text in self._short]
        return max(values) - min(values) > 1.2 * self.count

    def are_amounts(self) -> bool:
        """Whether nearly all are numbers with one of a few units or currencies."""
        by_wording = collections.defaultdict(list)
        for text in self._short:
            by_wording[tuple(_WORD.findall(_NUMBER.sub(" ", text).casefold()))].append(text)
        commonest = sorted(by_wording.values(), key=len, reverse=True)[:_MOST_WORDINGS]
        return not self._are_padded() and self._nearly_all(sum(map(_count_amounts, commonest)))

    def are_dates(self) -> bool:
        """Whether nearly all are dates or times of day, in any order of fields and any language."""
        dates = [text for text in self._short if _is_date(text)]
        words = {word for text in dates for word in _WORD.findall(text.casefold())}
        return len(words) <= _MOST_DATE_WORDS and self._nearly_all(len(dates))

    def example(self) -> str:
        """A value to show: a stray word if there is one, and else one that Python does not take for a number."""
        tests: list[Callable[[str], object]] = [lambda text: not _DIGITS.search(text), lambda text: not _parses(text)]
        return next((text for test in tests for text in self.sample if test(text)), self.sample[0])

    def _nearly_all(self, count: int) -> bool:
        """There is room for a few stray words such as "n/a"."""
        return len(self.sample) - count <= max(2, len(self.sample) / 10)

    def _are_padded(self) -> bool:
        """Whether many begin with a zero that no amount would have."""
        return sum(bool(re.match(r"0\d+(?![\d.,])", text)) for text in self._short) > len(self.sample) / 20


def _parses(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _is_symbol(character: str) -> bool:
    """Whether it marks a number as an amount: a currency's sign, a percentage or degrees."""
    return unicodedata.category(character) == "Sc" or character in "%‰°"


def _is_number(text: str) -> bool:
    pieces = _NUMBER.split(text)
    signs = ("Sm", "Pd", "Ps", "Pe", "Zs")  # Unicode's mathematical signs, dashes, brackets and spaces
    around = "".join(pieces).strip("'\"").removesuffix(".")
    return len(pieces) == 2 and all(_is_symbol(each) or unicodedata.category(each) in signs for each in around)


def _count_amounts(texts: list[str]) -> int:
    """How many are amounts, among texts that have the same words.

    A word before a whole number, as in "shop 12", makes a name. It is a currency only if many numbers have fractions.
    """
    formed = [text for text in texts if _has_form_of_amount(text)]
    with_fraction = sum(bool(re.search(r"\d[.,]\d", text)) for text in formed)
    if with_fraction > len(texts) / 4:
        return len(formed)
    return sum(_is_number(text) or any(map(_is_symbol, text)) or _ends_in_unit(text) for text in formed)


def _has_form_of_amount(text: str) -> bool:
    before, *after = _NUMBER.split(text)
    if not after:
        return False
    is_code = len(before) == 1 and before.isalpha()  # "E11.9"
    is_dotted = any(re.fullmatch(r"\.\w*", piece) for piece in after[:-1]) or re.match(r"\.\w", after[-1])  # "1.2.3"
    return not (is_code or is_dotted or "@" in text)


def _ends_in_unit(text: str) -> bool:
    before, *_, after = _NUMBER.split(text)
    unit = re.fullmatch(r"\s?([^\W\d_]|['\"\u2032\u2033]).*", after) or re.search(r"\d\s?[^\W\d_]+[23]$", text)  # "m2"
    return bool(unit) and not _WORD.search(before) and not _PROPER_NAME.search(after)


def _is_date(text: str) -> bool:
    """Whether its numbers all fit a calendar, and are enough to make a date or a time."""
    rest, n_clocks = _CLOCK.subn(" ", _PACKED_DATE.sub(r"\1-\2-\3", text))
    fields = _DIGITS.findall(rest)
    years = [field for field in fields if len(field) == 4 and 1600 <= int(field) <= 2200]
    small = [field for field in fields if len(field) <= 2]
    if len(years) > 1 or len(years) + len(small) < len(fields):
        return False
    if n_clocks:
        return len(fields) <= 3
    if any(_MONTH.fullmatch(word) for word in _WORD.findall(rest.casefold())):
        return 1 <= len(fields) <= 2
    if years:  # with a day, month, week or quarter, and perhaps a time that has no colons
        return bool(small) and 1 <= int(small[0]) <= 53 and all(int(field) < 60 for field in small)
    if month_and_year := re.fullmatch(r"(\d\d?)/\d\d", rest):
        return 1 <= int(month_and_year[1]) <= 12
    if named := re.fullmatch(r"(\d\d?)\W*[^\W\d_]{3,}\W*\d\d", rest):
        return 1 <= int(named[1]) <= 31
    if numbered := re.fullmatch(r"(\d\d?)(\W)(\d\d?)\2(\d\d)", rest):
        first, middle, last = (int(numbered[group]) for group in (1, 3, 4))
        return any(
            1 <= day <= 31 and 1 <= month <= 12 for day, month in [(first, middle), (middle, first), (last, middle)]
        )
    return False
