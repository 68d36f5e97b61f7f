"""Which parts of a value may differ from one run of a call to the next.

A pattern is a value's text with blanks in it. It is made from two runs on the same rows, and has a
blank only for what came from the run itself: a key that it generated, its clock, or chance.
Everything else is held, to the letter.
"""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from difflib import SequenceMatcher
from itertools import groupby
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from django.utils import timezone

DAY = 86_400
DRIFT = 1  # Seconds by which a database's clock may wander from ours.
MAX_ALIGNED = 2_000  # Tokens. Aligning takes quadratic time, and what is not aligned is held.

_HOUR = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
# As in a file's name or a reference, where a colon cannot stand.
_STAMP = r"2\d{3}[_.-]?\d\d[_.-]?\d\d[T_.-]?\d\d[_.-]?\d\d[_.-]?\d\dZ?"
_TIME = (
    rf"{_STAMP}|\d{{4}}-\d\d-\d\d(?:[T ]{_HOUR}(?:Z|[+-]\d\d:?\d\d)?)?"
    rf"|{_HOUR}(?: ?[ap]\.?m\b\.?)?|[12]\d{{9}}(?:\.\d+)?"
)
_PREFIX = rf"[^\W\d_]+(?=(?:{_STAMP}|[12]\d{{9}})(?![^\W_]))"  # The R of R20270105102010.
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# The end of what Django signs with a time. In pieces, one might be the same twice by chance.
_SIGNED = r"(?<=:[12][a-z\d]{5}:)[\w-]{43}(?![\w-])"
_TOKEN = re.compile(
    rf"{_SIGNED}|{_UUID}|(?:{_TIME})(?![^\W_])|{_PREFIX}|[^\W_]+|.", re.DOTALL | re.IGNORECASE
)
_IS_TIME = re.compile(_TIME, re.IGNORECASE)
# Unlike a long word, it has a digit, or capitals side by side among its small letters.
_SIGNATURE = re.compile(r"(?=[\w-]{0,40}(?:\d|[a-z][A-Z]{2}))[\w-]{27}", re.ASCII)
_JOINERS = "-_+/"  # A random code may have any number of these, or none.
_BREAKS = ' \t\r\n"<>,'


class Run(NamedTuple):
    """What one run had that another would not."""

    began: float
    ended: float
    keys: dict[str, list[str]]  # By each generated key, the places of the new rows that got it.


class Blank(TypedDict):
    kind: Literal["key", "clock", "chance"]
    was: str  # In the first run.
    rows: NotRequired[list[str]]  # The places of the new rows whose key it may be.
    ahead: NotRequired[list[float]]  # The least and the most seconds that it is ahead of the clock.
    signs: NotRequired[str]  # What a random part had besides letters and digits.


Pattern = list[str | Blank]


def text_of(value: Any) -> str:
    """JSON is compared as text too. No blank reaches from one of its members into the next."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def pattern_of(
    one: str, other: str, first: Run, second: Run, earlier: tuple[str, Run] | None = None
) -> Pattern:
    """Held text and blanks by turns. It begins and ends with held text, which may be empty.

    An `earlier` run may show that a time follows the clock, though it is too coarse to have moved
    between these two.
    """
    parts: list[Any] = [[]]
    tokens, start = _TOKEN.findall(one), 0
    moved = _moved_with_the_clock(tokens, first, *earlier) if earlier else {}
    for ours, theirs in _aligned(tokens, _TOKEN.findall(other)):
        blank = _blank(ours, theirs, first, second) or moved.get((start, ours))
        start += len(ours)
        if blank is None:
            parts[-1].append(ours)
        elif (
            len(parts) > 1
            and parts[-2]["kind"] == blank["kind"] == "chance"
            and all(token in _JOINERS for token in parts[-1])
        ):
            parts[-2]["was"] += "".join(parts[-1]) + ours
            parts[-2]["signs"] += blank["signs"]
            parts[-1] = []
        else:
            parts += [blank, []]
    return ["".join(part) if isinstance(part, list) else part for part in parts]


def blanks_in(pattern: Pattern) -> list[Blank]:
    return [part for part in pattern if not isinstance(part, str)]


def matches(pattern: Pattern, text: str, run: Run) -> bool:
    head, *held = (re.escape(part) for part in pattern if isinstance(part, str))
    held[-1] += r"\Z"
    blanks = blanks_in(pattern)
    # Atomic groups, so that a text which does not match is not tried in every way.
    rest = (f"(?>({_shape(blank)}){after})" for blank, after in zip(blanks, held, strict=True))
    found = re.match(head + "".join(rest), text)
    return found is not None and all(map(_fits, blanks, found.groups(), [run] * len(blanks)))


def essence(pattern: Pattern) -> list[Any]:
    """The same for the patterns of two pairs of runs that do the same."""

    def of(blank: Blank) -> list[Any]:
        numbers = (int(place.rpartition(" ")[2]) for place in blank.get("rows", ()))
        return [blank["kind"], min(numbers, default=0), blank.get("ahead", [0, 0])[1] // 60]

    return [part if isinstance(part, str) else of(part) for part in pattern]


def may_count_seconds(text: str, run: Run) -> bool:
    """Whether only a run in another second can tell if a part of this comes from the clock.

    That is a time to the second, or what may be a signature of one, as in a link that expires.
    """
    for moment in filter(None, map(_moment, _TOKEN.findall(text))):
        # Most times that people choose are whole minutes, as the clock is only once in sixty.
        is_on_the_minute = moment.precision == 60 and run.began // 60 != (run.ended - 2) // 60
        if (moment.precision == 1 or is_on_the_minute) and moment.zone_if_now(run) is None:
            return True
    return bool(_SIGNATURE.search(re.sub(_UUID, " ", text)))


def _aligned(one: list[str], other: list[str]) -> Iterator[tuple[str, str]]:
    """Each stretch of the one, with what stands in its place in the other."""
    pairs = zip(one, other, strict=False)
    if len(one) == len(other) and all(a == b or (a[0] + b[0]).isalnum() for a, b in pairs):
        yield from zip(one, other, strict=True)
    elif len(ours := _words(one)) == len(theirs := _words(other)) > 1:
        for word, counterpart in zip(ours, theirs, strict=True):
            yield from _aligned(word, counterpart)
    elif len(one) + len(other) > MAX_ALIGNED:
        yield from zip(one, one, strict=True)
    else:
        steps: list[Any] = SequenceMatcher(None, one, other, autojunk=False).get_opcodes()
        spans = [step[1:] for step in steps if step[0] != "equal"]
        differing = "".join("".join(one[a:b] + other[c:d]) for a, b, c, d in spans)
        if _signs(differing) and len(ours) == len(theirs) == 1:
            # A word with random punctuation, in which whatever is the same is so by chance.
            (a, _, c, _), (_, b, _, d) = spans[0], spans[-1]
            same = [("equal", 0, a, 0, c), ("equal", b, len(one), d, len(other))]
            steps = [same[0], ("replace", a, b, c, d), same[1]]
        for tag, a, b, c, d in steps:
            if tag == "equal":
                yield from zip(one[a:b], other[c:d], strict=True)
            else:
                yield "".join(one[a:b]), "".join(other[c:d])


def _words(tokens: list[str]) -> list[list[str]]:
    return [list(group) for _, group in groupby(tokens, lambda token: token in _BREAKS)]


def _blank(ours: str, theirs: str, first: Run, second: Run) -> Blank | None:
    if ours == theirs and not (len(ours) > 3 and ours[0].isdigit()):  # As most are.
        return None
    one, other = _moment(ours), _moment(theirs)
    zone = one.zone_if_now(first) if one else None
    if other and zone is not None and other.is_ahead(second, zone, zone):
        return {"kind": "clock", "was": ours, "ahead": [zone, zone]}
    if ours == theirs:
        return None
    if rows := {*first.keys.get(_as_key(ours), ())} & {*second.keys.get(_as_key(theirs), ())}:
        return {"kind": "key", "was": ours, "rows": sorted(rows)}
    if one and other and other.is_ahead(second, *one.ahead_of(first), drift=DRIFT):
        return {"kind": "clock", "was": ours, "ahead": list(one.ahead_of(first))}
    return {"kind": "chance", "was": ours, "signs": _signs(ours + theirs)}


def _signs(text: str) -> str:
    return "".join(sorted({sign for sign in text if not sign.isalnum() and sign not in _JOINERS}))


def _moved_with_the_clock(
    tokens: list[str], run: Run, earlier: str, then: Run
) -> dict[tuple[int, str], Blank]:
    moved, start = {}, 0
    for ours, theirs in _aligned(tokens, _TOKEN.findall(earlier)):
        if ours != theirs and (blank := _blank(ours, theirs, run, then)) and "ahead" in blank:
            moved[start, ours] = blank
        start += len(ours)
    return moved


def _shape(blank: Blank) -> str:
    if blank["kind"] == "clock":
        return f"(?i:{_TIME})"
    if signs := blank.get("signs"):
        return f"[^\\0{''.join(each for each in _BREAKS if each not in signs)}]*?"
    return rf"[\w{re.escape(_JOINERS)}]+?"


def _fits(blank: Blank, text: str, run: Run) -> bool:
    if blank["kind"] == "key":
        return not {*blank["rows"]}.isdisjoint(run.keys.get(_as_key(text), ()))
    if blank["kind"] == "clock" and text != blank["was"]:
        moment, (least, most) = _moment(text), blank["ahead"]
        return moment is not None and moment.is_ahead(run, least, most, drift=DRIFT)
    return True


def _as_key(text: str) -> str:
    """As in "INV-0017"."""
    with suppress(ValueError):
        return str(int(text)) if text.isdecimal() else str(uuid.UUID(text))
    return text


class _Moment(NamedTuple):
    seconds: float  # Since 1970, or since midnight. With no zone, as if it were in UTC.
    precision: float
    has_zone: bool
    has_date: bool = True

    def ahead_of(self, run: Run) -> tuple[float, float]:
        """The least and the most that may have been added to the clock to make it."""
        least = self.seconds - run.ended
        if not self.has_date:
            least = (least + DAY / 2) % DAY - DAY / 2
        return least, least + run.ended - run.began + self.precision

    def is_ahead(self, run: Run, least: float, most: float, drift: float = 0) -> bool:
        low, high = self.ahead_of(run)
        days = (0,) if self.has_date else (-DAY, 0, DAY)
        return any(low + day - drift <= most and least <= high + day + drift for day in days)

    def zone_if_now(self, run: Run) -> float | None:
        """The offset from UTC, in seconds, in which it is the time of the run."""
        local = datetime.fromtimestamp(run.began, timezone.get_default_timezone()).utcoffset()
        zones = [0.0] if self.has_zone or not local else [local.total_seconds(), 0.0]
        return next((zone for zone in zones if self.is_ahead(run, zone, zone)), None)


def _moment(token: str) -> _Moment | None:
    if not (token[:1].isdigit() and _IS_TIME.fullmatch(token)):
        return None
    with suppress(ValueError):
        if re.fullmatch(r"\d{10}(\.\d+)?", token):
            return _Moment(float(token), 0.1 if "." in token else 1, has_zone=True)
        if has_date := ":" not in token[:3]:
            if re.fullmatch(_STAMP, token):
                token = re.sub(r"^\d{8}", r"\g<0>T", re.sub(r"[T_.-]", "", token))
            moment = datetime.fromisoformat(token)
        else:
            digits, half = re.findall(r"([\d:.]*\d) ?([ap]?)", token.lower())[0]
            hour, rest = digits.split(":", 1)
            hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
            moment = datetime.fromisoformat(f"1970-01-01T{hours:02}:{rest}")
        precision = 0.1 if moment.microsecond else 1 if moment.second else 60
        seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        is_a_day = has_date and len(token) == len("2000-01-01")
        return _Moment(seconds, DAY if is_a_day else precision, bool(moment.tzinfo), has_date)
    return None
