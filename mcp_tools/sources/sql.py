"""A private, temporary SQLite database, in which one query of a model's is run.

It holds only what was loaded for that query, so the SQL has nothing to leak. Nothing here calls
Python once for each row: beside a busy thread, each such call would wait 5 ms for the GIL.
"""

import datetime
import math
import os
import re
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any, NoReturn

from mcp_tools.conf import get_settings
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol.errors import quoted

MAX_SECONDS = 10
MAX_SPACE = 2**30  # Bytes, for the tables, and again for what the query sorts.
MAX_SQL = 20_000  # Characters.
MAX_PATTERN = 500  # Bytes, of what is searched for in a text.

NARROW = "Narrow the rows with filters, or name fewer columns."

_PAGE = 16_384  # Bytes.
_TOKEN = re.compile(
    r"""\s+ | --[^\n]* | /\*.*?(?:\*/|\Z) | '(?:[^']|'')*+' | "(?:[^"]|"")*+" | `(?:[^`]|``)*+`
    | \[[^\]]*\] | \d*\.\d+ | [\w$]+ | [<>!=]= | <> | \|\| | ->>? | .""",
    re.VERBOSE | re.DOTALL,
)
_MOMENT = re.compile(r"'\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::[\d.]+)?(?:Z|[+-]\d\d:\d\d)?'")
CLOCKS = {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}
TIME_FUNCTIONS = {*CLOCKS.values(), "julianday", "strftime", "unixepoch", "timediff"}
_SUMS = {"sum", "total", "avg"}
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_RECURSIVE, sqlite3.SQLITE_FUNCTION}
# One call of these takes time in the product of two lengths, and nothing can interrupt it.
_SEARCHES = {"instr", "replace", "trim", "ltrim", "rtrim"}
_FORBIDDEN = {"load_extension", "fts3_tokenizer", "json_patch", "jsonb_patch", "unhex"}

# What other dialects have, and SQLite's way to do it.
_DIALECTS = {
    "date_trunc date_format to_char format_date datetrunc": "strftime('%Y-%m', x) or date(x)",
    "extract date_part datepart year month day hour dayofweek": "CAST(strftime('%Y', x) AS INT)",
    "quarter": "(CAST(strftime('%m', x) AS INT) + 2) / 3",
    "now getdate curdate sysdate": "datetime('now') or date('now')",
    "interval dateadd date_add date_sub": "date(x, '-30 days') or datetime(x, '+1 month')",
    "datediff date_diff timestampdiff age": "julianday(a) - julianday(b), which is in days",
    "to_date to_timestamp str_to_date": "text such as '2025-01-31'",
    "ilike": "LIKE, which ignores case",
    "regexp rlike regexp_like similar": "LIKE or GLOB",
    "concat concat_ws": "a || b",
    "string_agg listagg array_agg separator": "group_concat(x, ', ') or json_group_array(x)",
    "greatest least": "max(a, b) or min(a, b)",
    "nvl isnull": "coalesce(a, b)",
    "if": "iif(condition, a, b)",
    "len char_length": "length(x)",
    "left right split_part": "substr(x, start, length), with instr(x, part)",
    "position strpos charindex locate": "instr(x, part)",
    "bool_or bool_and": "max(x) or min(x)",
    "count_if countif": "count(*) FILTER (WHERE ...)",
    "median percentile_cont percentile_disc": "row_number() OVER (ORDER BY x), with count(*)",
    "stddev stddev_pop stddev_samp variance": "avg(x * x) - avg(x) * avg(x) for the variance",
    "unnest jsonb_array_elements": "json_each(x)",
    "generate_series": "WITH RECURSIVE",
    "top fetch": "LIMIT n",
    ":": "date(x) for a date, and otherwise CAST(x AS type)",
}
_WAYS = {word: way for words, way in _DIALECTS.items() for word in words.split()}
_KEYWORDS = {"extract", "interval", "ilike", "rlike", "similar", "separator", "top", "fetch", ":"}


class Unknown(Exception):
    """The query names a table or a column that the database does not have, so far."""

    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name


class Statement:
    """One SELECT, and the text that is run for it."""

    def __init__(self, sql: str) -> None:
        if "\0" in sql or len(sql) > MAX_SQL:
            raise ToolError(f"sql: Send at most {MAX_SQL:,} characters, and no NUL.")
        self.sql = sql
        self._tokens: list[str] = _TOKEN.findall(sql)
        # Where each token is that is no space or comment, and its text in lower case.
        self._places = [n for n, each in enumerate(self._tokens) if not _is_blank(each)]
        self.words = [self._tokens[n].lower() for n in self._places]
        if self.words[:1] not in (["select"], ["with"], ["values"]):
            raise ToolError("Only a SELECT can be run. describe_data gives the tables.")
        self._originals: dict[str, str] = {}

    @property
    def names(self) -> set[str]:
        return {word.strip("\"`[]'") for word in self.words}

    @property
    def likely_tables(self) -> set[str]:
        """The names in its FROM clauses, for a decision that cannot wait until SQLite is asked."""
        found, in_from = set(), [False]  # For each open bracket.
        for before, word in pairwise(self.words):
            if before == "(":
                in_from.append(False)
            elif before == ")" and len(in_from) > 1:
                in_from.pop()
            elif before in ("from", "select", "where", "group", "order", "window", "limit"):
                in_from[-1] = before == "from"
            if before in ("from", "join") or (before == "," and in_from[-1]):
                found.add(word.strip("\"`[]'"))
        return found

    @property
    def has_star(self) -> bool:
        pairs = pairwise(self.words)
        return any(b == "*" and a in ("select", "distinct", "all", ",", ".") for a, b in pairs)

    def part(self, start: int, end: int) -> str:
        """From one word to another, as they were written."""
        places = self._places[max(start, 0) : end + 1]
        return "".join(self._tokens[places[0] : places[-1] + 1]) if places else ""

    def has_in_double_quotes(self, name: str) -> bool:
        return f'"{name.lower()}"' in self.words

    def text(
        self,
        now: datetime.datetime,
        types: Collection[str] = (),
        numbers: Mapping[str, str] | None = None,
    ) -> str:
        """As SQLite is to run it, where it reads columns of these types.

        `numbers` gives the type of each column that has only integers, or only short decimals.
        """
        tokens = list(self._tokens)
        # An inner query, or json_each(), may give such a name to anything.
        sources = [w for w in self.words if w in ("select", "values") or "json" in w]
        numbers = numbers if numbers and len(sources) == 1 else {}
        # From the right, so that what stands inside a sum has been rewritten before the sum is.
        for index, place in reversed(list(enumerate(self._places))):
            word, token, end = self.words[index], tokens[place], place
            is_call = self.words[index + 1 : index + 2] == ["("]
            if is_call and word.strip("\"`[]'") in _SEARCHES:
                new, end = self._search(index, tokens)
            elif word[0] == '"' and len(word) > 1:  # Or an unknown name would pass for a string.
                new = "`" + token[1:-1].replace('""', '"').replace("`", "``") + "`"
            elif is_call and word in _SUMS:
                new, end = self._sum(index, tokens, types, numbers)
            elif word == "like":
                new, end = self._like(index)
            else:
                new = self._in_local_time(index, now, "datetime" in types) or token
            if new != token:
                self._originals[new] = "".join(self._tokens[place : end + 1])
                tokens[place : end + 1] = [new, *[""] * (end - place)]
            if len(new) > 50 * MAX_SQL:
                raise ToolError("The functions are nested too deeply. Use WITH for the inner ones.")
        return "".join(tokens)

    def as_written(self, text: str) -> str:
        """The name of a result's column is the text of its expression."""
        for new in sorted(self._originals, key=len, reverse=True):
            text = text.replace(new, self._originals[new])
        return text

    def advice(self, message: str) -> str:
        function = re.match(r"no such (?:function|table): (\w+)", message)
        words = [function[1].lower()] if function else [*_KEYWORDS.intersection(self.words)]
        words += [a for a, b in pairwise(self.words) if a in ("left", "right") and b == "("]
        ways = dict.fromkeys(_WAYS[word] for word in sorted(words) if word in _WAYS)
        return "".join(f" In SQLite, use {way}." for way in ways)

    def _in_local_time(self, index: int, now: datetime.datetime, reads_times: bool) -> str:
        """Stored times are the user's own, and SQLite's clock is UTC."""
        word, clock = self.words[index], f"'{now:%Y-%m-%d %H:%M:%S}'"
        if word in CLOCKS and self.words[index - 1] not in (".", "as"):
            return f"{CLOCKS[word]}( {clock})"  # The space tells it from date('now')'s.
        if word in ("'now'", "'localtime'") and self._function_around(index) in TIME_FUNCTIONS:
            return clock if word == "'now'" else "'+0 seconds'"
        if reads_times and _MOMENT.fullmatch(word.upper()):
            with suppress(ValueError, OverflowError):
                moment = datetime.datetime.fromisoformat(word[1:-1].upper())
                if moment.tzinfo:
                    return f"'{moment.astimezone(now.tzinfo).replace(tzinfo=None)}'"
                return word.replace("t", " ")
        return ""

    def _function_around(self, index: int) -> str:
        return self.words[at - 1] if (at := self.opening(index)) else ""

    def opening(self, index: int) -> int:
        """The bracket that is still open just before this index, or else the first word."""
        depth = 0
        for at in range(index - 1, 0, -1):
            depth += (self.words[at] == ")") - (self.words[at] == "(")
            if depth < 0:
                return at
        return 0

    def closing(self, index: int) -> int:
        """The bracket that closes the one at this index, or else the last word."""
        depth = 0
        for at in range(index, len(self.words)):
            if not (depth := depth + (self.words[at] == "(") - (self.words[at] == ")")):
                break
        return at

    def commas(self, index: int) -> list[int]:
        """Those between the items of the bracket at this index."""
        found, at, close = list[int](), index + 1, self.closing(index)
        while at < close:
            found += [at] * (self.words[at] == ",")
            at = (self.closing(at) if self.words[at] == "(" else at) + 1
        return found

    def _like(self, index: int) -> tuple[str, int]:
        """SQLite's own ignores the case of A to Z alone, so it would not find É by é."""
        pattern, after = self.part(index + 1, index + 1), self.words[index + 2 : index + 3]
        if pattern[:1] != "'" or pattern.isascii() or after in (["escape"], ["||"]):
            return self.part(index, index), self._places[index]

        def as_glob(letter: str) -> str:
            cases = sorted(c for c in {letter, letter.lower(), letter.upper()} if len(c) == 1)
            is_set = len(cases) > 1 or letter in "*?["
            return f"[{''.join(cases)}]" if is_set else {"%": "*", "_": "?"}.get(letter, letter)

        return f"GLOB {''.join(map(as_glob, pattern))}", self._places[index + 1]

    def _search(self, index: int, tokens: list[str]) -> tuple[str, int]:
        """The call, with a limit on its second argument."""
        places, close, ends = self._places, self.closing(index + 1), self.commas(index + 1)
        if not ends:
            return tokens[places[index]], places[index]
        start, end = places[ends[0]] + 1, places[[*ends, close][1]]
        y = f"({''.join(tokens[start:end])})"
        is_long = f"length(CAST({y} AS BLOB)) > {MAX_PATTERN}"
        # It is cut as well, since a random value may be short only when it is checked.
        limited = f"substr(CASE WHEN {is_long} THEN too_long() ELSE {y} END, 1, {MAX_PATTERN})"
        before, after = tokens[places[index] : start], tokens[end : places[close] + 1]
        return "".join([*before, limited, *after]), places[close]

    def _sum(
        self, index: int, tokens: list[str], types: Collection[str], numbers: Mapping[str, str]
    ) -> tuple[str, int]:
        """SQLite's own counts text as 0, and adds 0.1 to 0.2 as floats do."""
        words, places, name = [*self.words, "", ""], self._places, self.words[index]
        if not types or words[index - 1] in ("with", "recursive"):
            return tokens[places[index]], places[index]
        last = close = self.closing(index + 1)
        if words[close + 1 : close + 3] == ["as", "("]:  # A WITH table that is called "total".
            return tokens[places[index]], places[index]
        if words[last + 1 : last + 3] == ["filter", "("]:
            last = self.closing(last + 2)
        if words[last + 1] == "over":
            last = self.closing(last + 2) if words[last + 2] == "(" else last + 2
        is_distinct = words[index + 2] == "distinct"
        start = index + 1 + (words[index + 2] in ("distinct", "all"))
        x = f"({''.join(tokens[places[start] + 1 : places[close]])})"
        rest = "".join(tokens[places[close] + 1 : places[last] + 1])
        inside = words[start + 1 : close]
        is_column = len(inside) == 1 or (len(inside) == 3 and inside[1] == ".")
        known = numbers.get(inside[-1]) if is_column else None
        is_text = f"typeof({x}) = 'text' AND {x} GLOB '*[^0-9.eE+ -]*'"
        checked = x if known else f"CASE WHEN {is_text} THEN not_a_number({x}) ELSE {x} END"
        plain = f"{name}({'DISTINCT ' * is_distinct}{checked}){rest}"
        if "decimal" not in types or known == "integer" or name == "avg" or is_distinct:
            return plain, places[last]
        # Whole ten-thousandths add up exactly. What is finer is added apart, unless it is noise.
        whole = f"round({x} * 1e4)"
        if known:
            return f"({name}({whole}){rest} / 1e4)", places[last]
        finer = f"{x} - {whole} / 1e4"
        finer = f"CASE WHEN abs({finer}) > abs({x} * 1e-14) THEN {finer} END"
        exact = f"{name}({whole}){rest} / 1e4 + total({finer}){rest}"
        return f"(CASE typeof({plain}) WHEN 'real' THEN {exact} ELSE {plain} END)", places[last]


class Database:
    """SQLite deletes its file when it is closed, or if the process dies."""

    def __init__(self) -> None:
        self._db = db = sqlite3.connect("", isolation_level=None)
        self._problem = ""
        db.text_factory = lambda data: data.decode(errors="replace")
        db.create_function("not_a_number", 1, self._refuse_text)
        db.create_function("too_long", 0, self._refuse_pattern)
        db.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        db.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, MAX_PATTERN)
        pragmas = [f"page_size = {_PAGE}", f"max_page_count = {MAX_SPACE // _PAGE}"]
        for pragma in (*pragmas, "journal_mode = OFF", "cache_size = -4000", "temp_store = FILE"):
            db.execute(f"PRAGMA {pragma}")
        # Their first use writes to the schema, which the authorizer would refuse.
        with suppress(sqlite3.OperationalError):
            db.execute("SELECT * FROM json_each('[]'), json_tree('[]')").fetchall()
        db.execute("BEGIN")

    def close(self) -> None:
        self._db.close()

    def create(self, table: str, columns: dict[str, str]) -> None:
        """`columns` gives the affinity of each. This replaces any table of that name."""
        declared = ", ".join(f"{_name(name)} {affinity}" for name, affinity in columns.items())
        self._change(f"DROP TABLE IF EXISTS {_name(table)}")
        self._change(f"CREATE TABLE {_name(table)} ({declared})")

    def add_column(self, table: str, column: str, affinity: str) -> None:
        self._change(f"ALTER TABLE {_name(table)} ADD {_name(column)} {affinity}")

    def index(self, table: str, column: str) -> None:
        self._change(
            f"CREATE INDEX {_name(f'{table} {column}')} ON {_name(table)} ({_name(column)})"
        )

    def insert(self, table: str, columns: Sequence[str], values: list[Any]) -> None:
        """`values` has one row after another. A statement for many rows is the fastest way in."""
        width = len(columns)
        most = min(self._db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER), 750)
        step = max(1, most // width) * width
        for start in range(0, len(values), step):
            part = values[start : start + step]
            self._change(_insertion(table, tuple(columns), len(part) // width), part)

    def rows(self, table: str, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        return self._db.execute(f"SELECT {', '.join(map(_name, columns))} FROM {_name(table)}")

    def first(self, table: str, column: str, count: int) -> list[Any]:
        sql = f"SELECT {_name(column)} FROM {_name(table)} WHERE {_name(column)} <> '' LIMIT ?"
        return [value for (value,) in self._db.execute(sql, [count])]

    def find(self, table: str, column: str, text: str) -> Any:
        """This value if a row has it, or else one that differs only in case, or else None."""
        name = _name(column)
        for collation in ("BINARY", "NOCASE"):
            sql = f"SELECT {name} FROM {_name(table)} WHERE {name} = ? COLLATE {collation} LIMIT 1"
            if row := self._db.execute(sql, [text]).fetchone():
                return row[0]
        return None

    def reads(self, statement: Statement, now: datetime.datetime) -> set[tuple[str, str]]:
        """The tables and columns that SQLite reports, without running it. Raises Unknown."""
        with self._reading(statement) as read:
            self._db.execute(f"EXPLAIN {statement.text(now)}").close()
        return read

    @contextmanager
    def running(
        self, statement: Statement, text: str, give_up: Callable[[], bool]
    ) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
        """The names of the result's columns, and its rows, which must be read in here."""
        self._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 4 * get_settings().MAX_TEXT_LENGTH)
        with self._reading(statement), self._watched(give_up):
            cursor = self._db.execute(text)
            names = [statement.as_written(name) for name, *_ in cursor.description]
            yield names, ([_shown(value) for value in row] for row in cursor)

    def _change(self, sql: str, values: Sequence[Any] = ()) -> None:
        try:
            self._db.execute(sql, values)
        except sqlite3.Error as error:
            if _code_of(error) == sqlite3.SQLITE_FULL:
                raise ToolError(f"The rows take too much space. {NARROW}") from None
            raise

    @contextmanager
    def _reading(self, statement: Statement) -> Iterator[set[tuple[str, str]]]:
        read: set[tuple[str, str]] = set()

        def authorize(action: int, first: Any, second: Any, *where: Any) -> int:
            if action == sqlite3.SQLITE_READ and not first.startswith(("sqlite_", "pragma_")):
                read.add((first, second))
                return sqlite3.SQLITE_OK
            is_allowed = action in _READING and second not in _FORBIDDEN
            return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY

        self._db.set_authorizer(authorize)
        try:
            yield read
        except (sqlite3.Error, UnicodeError, MemoryError) as error:
            self._explain(error, statement)
        finally:
            self._db.set_authorizer(None)

    @contextmanager
    def _watched(self, give_up: Callable[[], bool]) -> Iterator[None]:
        """From another thread, as a progress handler would need the GIL again and again."""
        ended, deadline, free = threading.Event(), time.monotonic() + MAX_SECONDS, _free_space()

        def watch() -> None:
            while not ended.wait(0.05):
                if time.monotonic() > deadline:
                    self._problem = (
                        f"The SQL ran for over {MAX_SECONDS} seconds. Check that each join has a "
                        "condition, and group before you join."
                    )
                elif free - _free_space() > MAX_SPACE:  # SQLite has no limit for what it sorts.
                    self._problem = "The SQL needs too much space. Sort or group fewer rows."
                if self._problem or give_up():
                    self._db.interrupt()

        thread = threading.Thread(target=watch, name="mcp-query", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _refuse_text(self, value: str) -> NoReturn:
        self._problem = (
            f"The query adds up text, such as {quoted(value)}, which would count as 0. Use a "
            "column of numbers, or take the rest out first, as in sum(replace(x, '$', ''))."
        )
        raise ValueError

    def _refuse_pattern(self) -> NoReturn:
        self._problem = f"A text can be searched for at most {MAX_PATTERN} bytes at a time."
        raise ValueError

    def _explain(self, error: Exception, statement: Statement) -> NoReturn:
        message, code = statement.as_written(str(error)), _code_of(error)
        advice = statement.advice(message)
        if self._problem:
            raise ToolError(self._problem) from None
        if code == sqlite3.SQLITE_AUTH or "not authorized" in message:
            raise ToolError("A query can only read the tables that describe_data gives.") from None
        if code in (sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_FULL) or isinstance(error, MemoryError):
            raise ToolError("A value is too large. Use substr(), or smaller groups.") from None
        found = re.fullmatch(r"no such (table|column): (.*)", message, re.DOTALL)
        found = found or re.match(r"cannot join using (column) (\S+)", message)
        if found and not (advice and found[1] == "table"):
            raise Unknown(found[1], found[2]) from None
        raise ToolError(f"SQLite: {message[:300].rstrip('.')}.{advice}") from None


def _is_blank(token: str) -> bool:
    return token.isspace() or token.startswith(("--", "/*"))


def _name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@lru_cache(16)
def _insertion(table: str, columns: tuple[str, ...], count: int) -> str:
    rows = ",".join([f"({','.join('?' * len(columns))})"] * count)
    return f"INSERT INTO {_name(table)} ({', '.join(map(_name, columns))}) VALUES {rows}"


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0)


def _free_space() -> int:
    """Where SQLite keeps its temporary files."""
    folders = [os.environ.get("SQLITE_TMPDIR"), os.environ.get("TMPDIR"), "/var/tmp"]
    usable = (each for each in folders if each and os.access(each, os.W_OK))
    return shutil.disk_usage(next(usable, None) or tempfile.gettempdir()).free


def _shown(value: Any) -> Any:
    if type(value) is float:
        if math.isinf(value):  # JSON has no such number.
            return "Infinity" if value > 0 else "-Infinity"
        # 3 * 0.1 is 0.3. A number that uses all of its digits is left as it is.
        short = float(f"{value:.13g}")
        return short if short == float(f"{value:.15g}") else value
    return value.hex() if type(value) is bytes else value
