"""SQL that SQLite runs without complaint, but not as its writer meant.

SQLite has no dates, and compares any value with any other. So where another database would give
an error, it gives no rows, or a wrong number. This looks for those cases among a statement's words.
It judges only plain operands: a column, a literal, or one call of a time function.
"""

import re
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from mcp_tools.exceptions import ToolError
from mcp_tools.protocol.errors import quoted
from mcp_tools.secrets.masking import MASK
from mcp_tools.sources.sql import CLOCKS, TIME_FUNCTIONS, Statement

MAX_CHOICES = 30
MAX_SEARCHES = 10  # For the values that a query names. Each may read a whole table.

_NUMBERS = {"integer", "real", "decimal", "seconds", "boolean"}
_TIMES = {"date", "datetime", "time"}
_TIME_TYPES = {*_TIMES, "timestamp", "timestamptz"}
_EQUALS = {"=", "==", "<>", "!=", "in"}
_COMPARISONS = {*_EQUALS, "<", "<=", ">", ">=", "between"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_ARITHMETIC = {"+", "-", "*", "/", "%", "||", "->", "->>"}
# After any other word, a name is being given to something.
_BEFORE_A_VALUE = {*_COMPARISONS, *_ARITHMETIC, *"(,.", "select", "distinct", "all", "where", "by"}
_BEFORE_A_VALUE |= {"on", "having", "and", "or", "not", "is", "case", "when", "then", "else"}

_NUMBER = re.compile(r"\s*[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?\s*", re.IGNORECASE)
_ISO = re.compile(r"\d{4}(?:-\d\d(?:-\d\d(?:[T ]\d\d.*)?)?)?")
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_MIDNIGHT = re.compile(r"\d{4}-\d\d-\d\d[T ]00:00.*")


@dataclass(frozen=True)
class Column:
    """One that the query reads."""

    name: str
    type: str
    choices: dict[Any, str]
    samples: list[Any]  # A few of its values.
    find: Callable[[str], Any]  # That value, or one that differs in case, if any row has it.
    id_name: str = ""  # For a relation's name, the column that has its id.


@dataclass(frozen=True)
class _Operand:
    kind: str = ""  # A column's type, "number", "string", "formatted", or empty if it is unknown.
    text: str = ""  # As it was written, less a string's quotes.
    column: Column | None = None


def check(statement: Statement, columns: list[Column]) -> list[str]:
    """Raises ToolError for what cannot be right, and gives a notice for what may not be."""
    return list(dict.fromkeys(_Check(statement, columns).notices()))


def codes_of(choices: dict[Any, str]) -> str:
    pairs = [f"{_literal(code)} {label}" for code, label in choices.items()]
    more = f", and {len(pairs) - MAX_CHOICES:,} more" if len(pairs) > MAX_CHOICES else ""
    return ", ".join(pairs[:MAX_CHOICES]) + more


def _literal(code: Any) -> str:
    code = getattr(code, "value", code)
    return "'{}'".format(code.replace("'", "''")) if isinstance(code, str) else str(code)


class _Check:
    def __init__(self, statement: Statement, columns: list[Column]) -> None:
        self._statement, self._words = statement, [*statement.words, "", ""]
        self._names = [each if each[:1] == "'" else each.strip('"`[]') for each in self._words]
        self._columns: dict[str, list[Column]] = {}
        for each in columns:
            self._columns.setdefault(each.name.lower(), []).append(each)
        self._searches = 0
        self._aliases: dict[str, _Operand] = {}
        if {"json_each", "json_tree"} & {*self._words}:
            self._aliases |= dict.fromkeys(["key", "value", "type", "id", "parent"], _Operand())
        for index in self._definitions():
            name = self._names[index]
            is_one = name not in self._aliases and name not in self._columns
            self._aliases[name] = self._named_at(index) if is_one else _Operand()

    def notices(self) -> Iterator[str]:
        statement, words = self._statement, self._words
        for index, word in enumerate(statement.words):
            if word in TIME_FUNCTIONS and words[index + 1] == "(":
                self._check_arguments(index)
            elif word == "cast" and words[index + 1] == "(":
                if words[statement.closing(index + 1) - 1] in _TIME_TYPES:
                    raise ToolError("That CAST keeps only the year. Use date(x) or datetime(x).")
            elif word in ("+", "-"):
                self._check_arithmetic(index)
            elif word in _COMPARISONS or word == "case":
                for left, sign, right in self._comparisons_at(index):
                    yield from self._compare(left, sign, right)
                    yield from self._compare(right, _MIRRORED.get(sign, sign), left)
            elif word in ("lower", "upper", "nocase") and self._has_other_letters():
                yield (
                    "lower(), upper() and NOCASE change only A to Z. To ignore the case of any "
                    "letter, use x LIKE 'text'."
                )

    # Operands.

    def _definitions(self) -> Iterator[int]:
        """Where the query gives a name to something, which may hide a column of that name."""
        words = self._words
        for index, word in enumerate(self._statement.words):
            is_name = word[0].isalpha() or word[0] in '_"`['
            if is_name and index and words[index - 1] not in {*_BEFORE_A_VALUE, "from", "join"}:
                yield index
            elif word == ")" and words[index + 1 : index + 3] == ["as", "("]:  # WITH t(a, b) AS
                yield from range(self._statement.opening(index) + 1, index, 2)

    def _named_at(self, index: int) -> _Operand:
        """What a result's column is, if that is just one operand."""
        words = self._words
        end = index - 1 - (words[index - 1] == "as")
        is_alone = words[self._start_of(end) - 1] in ("select", "distinct", ",")
        operand = self._ending_at(end)
        is_constant = operand.kind in ("number", "string")  # The next of a UNION has another.
        is_known = is_alone and words[index + 1] in (",", "from") and not is_constant
        return operand if is_known else _Operand()

    def _start_of(self, end: int) -> int:
        start = self._statement.opening(end) - 1 if self._words[end] == ")" else end
        while start > 1 and self._words[start - 1] == ".":
            start -= 2
        return start

    def _ending_at(self, end: int, *, is_whole: bool = True) -> _Operand:
        start = self._start_of(end)
        is_part = is_whole and self._words[start - 1] in _ARITHMETIC
        return _Operand() if is_part else self._operand(start, end)

    def _starting_at(self, start: int, *, is_whole: bool = True) -> tuple[_Operand, int]:
        end = min(start, len(self._words) - 2)
        while self._words[end + 1] == "." and self._words[end + 2]:
            end += 2
        if self._words[end + 1] == "(":
            end = self._statement.closing(end + 1)
        is_part = is_whole and self._words[end + 1] in (*_ARITHMETIC, "collate")
        return _Operand() if is_part else self._operand(start, end), end

    def _operand(self, start: int, end: int) -> _Operand:
        first, last, text = self._words[start], self._names[end], self._statement.part(start, end)
        if last == ")":
            kind = "formatted" if first == "strftime" else first if first in _TIMES else ""
            return _Operand(kind, text)
        if last[:1] == "'":
            return _Operand("string", text[1:-1].replace("''", "'"))
        if _NUMBER.fullmatch(last):
            return _Operand("number", text)
        if last in CLOCKS:
            return _Operand(CLOCKS[last], text)
        if last in self._aliases:
            return self._aliases[last]
        found = self._columns.get(last, [])
        if len({(each.type, each.id_name) for each in found}) != 1:
            return _Operand()
        column = found[0] if len(found) == 1 else _merged(found)
        # A serializer may write a date in a format of its own.
        if column.type in ("date", "datetime") and not all(
            _DAY.match(str(each)) for each in column.samples
        ):
            return _Operand()
        return _Operand(column.type or "any", text, column)

    def _comparisons_at(self, index: int) -> list[tuple[_Operand, str, _Operand]]:
        words, word = self._words, self._words[index]
        left = self._ending_at(index - 1 - (words[index - 1] == "not"))
        if word == "in":
            is_list = words[index + 1] == "(" and words[index + 2] not in ("select", "with")
            return [(left, "=", each) for each in self._arguments(index + 1)] if is_list else []
        first, end = self._starting_at(index + 1)
        after = self._starting_at(end + 2)[0]
        if word == "case":
            return [(first, "=", after)] if words[end + 1] == "when" else []
        if word == "between":
            return [(left, ">=", first), *[(left, "<=", after)] * (words[end + 1] == "and")]
        return [(left, word, first)]

    def _arguments(self, bracket: int) -> list[_Operand]:
        starts = [bracket, *self._statement.commas(bracket)]
        found = [self._starting_at(each + 1) for each in starts]
        return [each if self._words[end + 1] in ",)" else _Operand() for each, end in found]

    def _has_other_letters(self) -> bool:
        strings = "".join(b for a, b in pairwise(self._words) if b[:1] == "'" and a != "like")
        return any(not each.isascii() and each != each.upper() for each in strings)

    # Rules.

    def _check_arguments(self, index: int) -> None:
        """A time function gives NULL for a format, a time or a modifier that it does not know."""
        name, arguments = self._words[index], self._arguments(index + 1)
        roles = {"strftime": ["format", "time"], "timediff": ["time", "time"]}.get(name, ["time"])
        for place, each in enumerate(arguments):
            role = roles[place] if place < len(roles) else "modifier"
            test, advice = _TIME_ARGUMENTS[role]
            is_text = each.kind == "string" and each.text and not _NUMBER.fullmatch(each.text)
            if is_text and not _gives_a_value(test, each.text):
                raise ToolError(f"{name}() does not know the {role} {quoted(each.text)}. {advice}")

    def _check_arithmetic(self, index: int) -> None:
        left = self._ending_at(index - 1, is_whole=False)
        for each in (left, self._starting_at(index + 1, is_whole=False)[0]):
            if each.kind in _TIMES:
                raise ToolError(
                    f"{each.text} is text, so + and - would use only its first number. Use "
                    "date(x, '-30 days'), or julianday(a) - julianday(b), which is in days."
                )

    def _compare(self, one: _Operand, sign: str, other: _Operand) -> Iterator[str]:
        column, is_string = one.column, other.kind == "string" and other.text not in ("", MASK)
        if other.kind == "number" and not column and one.kind in ("formatted", *_TIMES):
            raise ToolError(
                f"{one.text} is text, which no number equals. Compare it with text, such as "
                "'2025' or '03', or use CAST(x AS INT)."
            )
        if is_string and one.kind in ("date", "datetime") and not _ISO.fullmatch(other.text):
            raise ToolError(f"{quoted(other.text)} is no date. {_TIME_ARGUMENTS['time'][1]}")
        if one.kind == "date" and is_string and _MIDNIGHT.fullmatch(other.text):
            raise ToolError(
                f"{one.text} has no time, and so sorts before {quoted(other.text)}. Compare it "
                "with a date alone."
            )
        is_day = other.kind == "date" or (is_string and _DAY.fullmatch(other.text))
        if one.kind == "datetime" and is_day and sign in (*_EQUALS, "<="):
            yield f"A date alone is the start of its day. For whole days, use date({one.text})."
        if column is None:
            return
        if is_string and one.kind in _NUMBERS and not _NUMBER.fullmatch(other.text):
            if not any(isinstance(each, str) for each in column.samples):
                raise ToolError(f"{one.text} is never {quoted(other.text)}. {_holds(column)}")
        elif is_string and sign in _EQUALS and one.kind in ("text", "any"):
            yield from self._look_for(one.text, column, other.text)
        elif column.id_name and sign in _EQUALS and _is_id(other, column):
            yield f"{one.text} is a name. Its id is in {column.id_name}."

    def _look_for(self, name: str, column: Column, text: str) -> Iterator[str]:
        self._searches += 1
        if self._searches > MAX_SEARCHES or text in map(str, column.choices):
            return
        if (found := column.find(text)) == text:
            return
        if text.casefold() in [label.casefold() for label in column.choices.values()]:
            raise ToolError(f"{name} is never {quoted(text)}. {_holds(column)}")
        if isinstance(found, str):
            yield f"No {name} is {quoted(text)}, but there is {quoted(found)}: = minds the case."
        elif column.choices:
            yield f"No {name} is {quoted(text)}. {_holds(column)}"


# For each role, SQL that gives NULL if the argument is wrong, and what to send instead.
_TIME_ARGUMENTS = {
    "format": (
        "strftime(?1, 'now')",
        "It has %Y, %m, %d, %H, %M and %S, %j for the day of the year, %W for the week, "
        "%w for the weekday from Sunday's 0, and %s for seconds since 1970.",
    ),
    "time": ("date(?1)", "Write '2025-01-31', '2025-01-31 09:30:00' or date('now', '-1 day')."),
    "modifier": (
        "coalesce(date('now', ?1), date(2451545, ?1))",
        "Give each apart, as in '-14 days', '+1 month', 'start of month' or 'weekday 1'. There "
        "are no weeks or quarters.",
    ),
}


def _gives_a_value(expression: str, argument: str) -> bool:
    """Newer releases of SQLite know more, so it is asked."""
    with closing(sqlite3.connect(":memory:")) as database:
        return database.execute(f"SELECT {expression}", [argument]).fetchone()[0] is not None


def _merged(columns: list[Column]) -> Column:
    """Several tables have the name, and any of them may be meant."""

    def find(text: str) -> Any:
        found = [value for each in columns if (value := each.find(text)) is not None]
        return text if text in found else next(iter(found), None)

    first, choices = columns[0], {k: v for each in columns for k, v in each.choices.items()}
    is_coded = all(each.choices for each in columns)
    samples = [value for each in columns for value in each.samples]
    return replace(first, choices=choices if is_coded else {}, samples=samples, find=find)


def _holds(column: Column) -> str:
    if column.choices:
        return f"It holds codes: {codes_of(column.choices)}."
    return "It holds 1 or 0." if column.type == "boolean" else "It holds numbers."


def _is_id(operand: _Operand, beside: Column) -> bool:
    """Unless the names are numbers themselves."""
    if any(_NUMBER.fullmatch(str(each)) for each in beside.samples):
        return False
    name = operand.column.name if operand.column else ""
    return operand.kind == "number" or name == "id" or name.endswith("_id")
