"""How the values of a feature that is not declared decide its type. Files use these rules too.

Until its type is settled, a feature has the type of most of its values, and refuses none for being
of another. Variety counts as well as number: one word a thousand times, such as "pending", is a way
to write that a number is missing, whereas many different words are categories. The evidence is
stored with the model and moves one event at a time, so neither batching nor a restart changes it.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from streamnb.jit import Floats
from streamnb.model.input import times, values
from streamnb.model.input.feature import PLAIN_NUMBERS, Feature, mark_of
from streamnb.model.limits import MAX_MAGNITUDE
from streamnb.model.options import Family

WORD: Family = "categorical"
# A numeric feature will refuse words for good, so the bar is high: this many different numbers,
# and more for each word. Digits in text may be codes, and a repeated number junk: both need more.
VARIED_TO_SETTLE, NUMBERS_TO_SETTLE, NUMBERS_FOR_A_WORD = 16, 64, 8
# With this many words a feature is categorical, until numbers that vary outnumber them.
WORDS_TO_LEAD = 20
# It is so for good after this many different words, numbers that do not vary, or values in all.
VARIETY_TO_SETTLE, CODES_TO_SETTLE, VALUES_TO_SETTLE = 100, 1000, 2000
# Words among numbers stay missing for good if this many came, and each of them twice on average.
USUAL_FROM = 6
_MOST_MARKS = NUMBERS_TO_SETTLE + NUMBERS_FOR_A_WORD * VARIETY_TO_SETTLE
_HASHABLE = PLAIN_NUMBERS | {str, bool}

# Payment cards, by ISO/IEC 7812. No issuer's numbers start with 1, as times since 1970 do.
_CARD, _LEAST_CARD = re.compile(r"[2-6][0-9]{12,18}"), 2e12
# Numbers are stored exactly, so a few different cards are enough. Each has this many votes.
_NEW_CARD = 10
_SEPARATORS = re.compile(r"\A0+|[ -]|\.0+\Z")
_DOUBLED = str.maketrans("0123456789", "0246813579")


class _Traits(NamedTuple):
    family: Family | None  # A number speaks for whichever family numbers have.
    mark: int
    is_flag: bool
    may_be_code: bool = False
    card: int = 0  # As `_card_vote` gives it.


def is_evidence(value: object) -> bool:
    """Whether `value` says anything of a feature's type."""
    if isinstance(value, values.Category):
        return not values.is_missing(value)
    return not values.is_placeholder(value)


def is_news(feature: Feature, value: object) -> bool:
    """Whether `value` adds to an unsettled feature's evidence. A known word soon adds nothing."""
    has_lead = feature.family == WORD and (feature.evidence or {}).get(WORD, 0) >= WORDS_TO_LEAD
    if has_lead and not isinstance(value, values.Category):
        family, traits = _kind(feature, value, "auto")
        if family == WORD and traits.mark in feature.marks.get(WORD, ()):
            return False
    return is_evidence(value)


def weighed(feature: Feature, value: object, numeric: Family, learned: int) -> Feature:
    """An unsettled feature with `value` as further evidence. Numbers speak for `numeric`.

    `learned` is how many values it has learned under its present type.
    """
    if isinstance(value, values.Category):
        return as_categorical(feature)._replace(typed=True)
    favoured, (_, mark, is_flag, may_be_code, card) = _kind(feature, value, numeric)
    counts, marks = dict(feature.evidence or {}), dict(feature.marks)
    counts[favoured] = counts.get(favoured, 0) + 1
    if WORD in counts:  # Further words are learned in bulk, and `learned` counts them.
        counts[WORD] = min(counts[WORD], WORDS_TO_LEAD)
    if mark not in (known := marks.get(favoured, ())) and len(known) < _MOST_MARKS:
        marks[favoured], card = (*known, mark), _NEW_CARD * card
    cards, binary = feature.cards + card, feature.binary and is_flag
    feature = feature._replace(evidence=counts, marks=marks, cards=cards, binary=binary)

    total = sum(counts.values())
    if 2 * cards > total:
        is_sure = cards >= _NEW_CARD * WORDS_TO_LEAD
        return as_categorical(feature) if is_sure else feature._replace(family=WORD)
    rival = max(counts, key=lambda family: (family != WORD, counts[family], family == favoured))
    fitting = 0 if rival == WORD else counts[rival]
    strays = max(total, feature.forgotten + learned + 1) - fitting
    different = len(marks[rival]) if fitting and rival in marks else 0
    stray_variety = sum(map(len, marks.values())) - different
    bar = NUMBERS_TO_SETTLE if may_be_code else VARIED_TO_SETTLE
    if favoured == rival and _outweigh(fitting, different, strays, stray_variety, bar):
        # Words that kept coming are this source's way to say that there is no number.
        words = marks.get(WORD, ())
        usual = {WORD: words} if words and strays >= max(2 * len(words), USUAL_FROM) else {}
        return feature._replace(family=rival, evidence=None, marks=usual, forgotten=0)
    varies = different >= NUMBERS_TO_SETTLE + NUMBERS_FOR_A_WORD * stray_variety
    if stray_variety >= VARIETY_TO_SETTLE or (fitting >= CODES_TO_SETTLE and not varies):
        return as_categorical(feature)
    leader = favoured if 2 * counts[favoured] > total else feature.family
    leader = WORD if total - fitting >= WORDS_TO_LEAD else leader
    return feature if leader == feature.family else feature._replace(family=leader)


def after_learning(feature: Feature, learned: int) -> Feature:
    """An unsettled feature, once it has `learned` this many values under its present type."""
    has_categories = feature.family == WORD and len(feature.marks.get(WORD, ())) > 1
    return as_categorical(feature) if has_categories and learned >= VALUES_TO_SETTLE else feature


def are_codes(column: Iterable[object]) -> bool:
    """Whether a whole column's numbers are categories, in whatever order its values come."""
    tally = Counter(filter(is_evidence, column))
    numbers = [count for value, count in tally.items() if values.is_numeric(value)]
    strays, stray_variety = tally.total() - sum(numbers), len(tally) - len(numbers)
    evidence = sum(numbers), len(numbers), strays, stray_variety
    return strays >= WORDS_TO_LEAD and not _outweigh(*evidence, NUMBERS_TO_SETTLE)


def as_categorical(feature: Feature) -> Feature:
    return Feature(feature.name, WORD, since=feature.since)


def _outweigh(fitting: int, different: int, strays: int, stray_variety: int, bar: int) -> bool:
    """Whether numbers or times outweigh the strays among them, by their count or their variety."""
    if fitting >= NUMBERS_TO_SETTLE + NUMBERS_FOR_A_WORD * strays:
        return True
    varies = different >= bar + NUMBERS_FOR_A_WORD * stray_variety
    return varies and (fitting > strays or stray_variety == 1)


def _kind(feature: Feature, value: object, numeric: Family) -> tuple[Family, _Traits]:
    """The family that one value speaks for, and its traits."""
    traits = (_recent_traits if type(value) in _HASHABLE else _traits)(value)
    if feature.binary and feature.evidence and traits.is_flag:
        return feature.family, traits  # Flags may be spelled as words or as numbers.
    return traits.family or numeric, traits


def _traits(value: object) -> _Traits:
    amount, mark = values.as_number(value), mark_of(value)
    # An id such as "12e456" is no number that a model could hold.
    if amount is None or (isinstance(value, str) and abs(amount) > MAX_MAGNITUDE):
        family = "time" if times.is_time(value) else WORD
        return _Traits(family, mark, values.bit(value) is not None)
    is_whole = amount.is_integer()
    may_be_code = is_whole and isinstance(value, str)
    is_flag = amount in (0, 1) and values.bit(value) is not None
    vote = (is_whole and _card_vote(value)) or -_has_a_cards_size(amount)
    return _Traits(None, mark, is_flag, may_be_code, vote)


_recent_traits = lru_cache(maxsize=4096, typed=True)(_traits)


def is_card_number(value: object) -> bool:
    """Whether a number or text passes Luhn's check, as one in ten others of its length does.

    >>> [is_card_number(it) for it in ("4111 1111 1111 1111", 378282246310005.0, 4111111111111112)]
    [True, True, False]
    """
    return _card_vote(value) > 0


def without_cards(matrix: Floats, features: Sequence[Feature]) -> Floats:
    """`matrix`, with six digits of each card that has strayed into a numeric feature.

    A feature that is declared, or that began with other numbers of that size, keeps every digit.
    """
    if (is_long := matrix >= _LEAST_CARD).any():
        is_long &= [it.is_numeric and not it.declared and it.cards >= 0 for it in features]
        matrix = matrix.copy() if is_long.any() else matrix  # It may be the caller's own array.
        # A longer float has lost the digits that Luhn's check needs.
        for at, amount in zip(np.flatnonzero(is_long), matrix[is_long].tolist(), strict=True):
            if _has_a_cards_size(amount) and (amount > 2**53 or is_card_number(amount)):
                matrix.flat[at] = float(f"{amount:.5e}")
    return matrix


def _has_a_cards_size(amount: float) -> bool:
    return amount >= _LEAST_CARD and _CARD.fullmatch(f"{amount:.0f}") is not None


def _card_vote(value: object) -> int:
    """1 for a card's number, -1 for one of that form that fails the check, and 0 for any other."""
    is_vast = isinstance(value, int) and value.bit_length() > 64  # Perhaps even for `str`.
    if is_vast or not _CARD.fullmatch(digits := _SEPARATORS.sub("", str(value))):
        return 0
    return -1 if sum(map(int, digits[::-2] + digits[-2::-2].translate(_DOUBLED))) % 10 else 1
