"""A list tool's rows as tables: what a source offers, and how it is read.

Calling the caller's own tools, page by page and row by row, is always right, and is all that a
source has to offer. Where it can show that no code of the site's stands between its queryset and
its result, it also offers that queryset, which is far quicker to read.

A source's list has a `table` attribute, which is a Source or None.
"""

import datetime
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import reduce
from itertools import islice
from operator import iadd
from typing import Any, Protocol

from django.conf import settings
from django.contrib.auth.base_user import AbstractBaseUser
from django.core.exceptions import FieldDoesNotExist
from django.db import connections, models
from django.db.models import Func, Model, QuerySet, prefetch_related_objects
from django.db.models.fields.related_descriptors import ForeignKeyDeferredAttribute
from django.db.models.functions import Cast, Round
from django.db.models.query import ModelIterable
from django.db.models.query_utils import DeferredAttribute
from django.utils.dateparse import parse_duration
from django.utils.duration import duration_iso_string
from pydantic_core import from_json

from mcp_tools.calls.secrets import CallMask, is_watched_by_others
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.schemas.errors import refuse
from mcp_tools.schemas.forms import text_of
from mcp_tools.schemas.results import json_text
from mcp_tools.secrets.masking import MASK
from mcp_tools.secrets.policy import is_secret_field, is_secret_key, secret_fields, setting_fields
from mcp_tools.stock import is_stock

CHUNK = 1_000  # Rows that are read, masked and loaded at a time.
NAMES = ("name", "value", "display", "title")  # The parts that may stand for a nested object.

TYPES: dict[type, str] = {  # A subclass comes before its base.
    models.BooleanField: "boolean",
    models.IntegerField: "integer",
    models.FloatField: "real",
    models.DecimalField: "decimal",
    models.DateTimeField: "datetime",
    models.DateField: "date",
    models.TimeField: "time",
    models.DurationField: "seconds",
    models.JSONField: "json",
    models.UUIDField: "uuid",
    models.CharField: "text",
    models.TextField: "text",
    models.GenericIPAddressField: "text",
    models.FileField: "text",
}

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?")
_MOMENT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:[\d.]+(?:Z|[+-][\d:]+)?")
_SIMPLE_OBJECTS = ({"name", "url"}, {"value", "label"})  # A file, and a choice.
# PostgreSQL's bool, int8, int2, int4, text, float8 and varchar. Django or a site may load others
# in a way of its own, which it sets up only for text.
_ALIKE_IN_BINARY = {16, 20, 21, 23, 25, 701, 1043}


@dataclass
class Field:
    """One key of the rows that a tool shows."""

    key: str
    type: str = ""  # One of TYPES, or empty if only the values can tell.
    choices: dict[Any, str] = field(default_factory=dict)
    related: Any = None  # The model that it leads to.
    has_id: bool = False  # It gives <key>_id.
    has_value: bool = True  # It gives <key>. If not, a bare value is the id.
    name: str = ""  # Its column's, if that is not the key.
    is_nested: bool = False  # It is an object, whose parts give the other columns.
    has_name: bool = False  # One of those parts is known to give <key>.
    is_in_view: bool = False  # Only the row's own view shows it.
    is_streamed: bool = False  # The layout's show() gives it.
    stored: Any = None  # The model's field, if the value, or a relation's id, is just that.
    rows: "Layout | None" = None  # It is a list, and so a table of its own.

    @classmethod
    def of(cls, key: str, model_field: Any, **more: Any) -> "Field":
        """With the type, choices and relation of a model's field, if there is one."""
        target = model_field
        while isinstance(target, models.ForeignKey):
            target = target.target_field
        target = getattr(target, "output_field", target)
        kind = next((name for base, name in TYPES.items() if isinstance(target, base)), "")
        if isinstance(model_field, models.ForeignKey):
            return cls(key, kind, related=model_field.related_model, **{"has_id": True, **more})
        choices = getattr(model_field, "flatchoices", ())
        return cls(key, kind, {code: text_of(label) for code, label in choices}, **more)

    @property
    def id_name(self) -> str:
        return self.key if self.key.endswith("_id") and not self.has_value else f"{self.key}_id"

    @property
    def columns(self) -> dict[str, str]:
        """Those that it is known to give, with their types."""
        columns = {self.id_name: self.type} if self.has_id else {}
        if self.has_value and (self.has_name or not (self.is_nested and self.has_id)):
            columns[self.name or self.key] = "text" if self.has_id else self.type
        return columns

    def as_shown(self, value: Any, zone: datetime.tzinfo) -> Any:
        """A cell's value, in a form that the tools take back."""
        if value is None or value == MASK:
            return value
        with suppress(ValueError, TypeError):
            match self.type:
                case "boolean":
                    return bool(value)
                case "json":
                    return from_json(value)
                case "datetime":
                    moment = datetime.datetime.fromisoformat(value)
                    return moment.replace(tzinfo=zone if settings.USE_TZ else None).isoformat()
                case "seconds":
                    return duration_iso_string(datetime.timedelta(seconds=value))
        return value

    def cells(self, value: Any, zone: datetime.tzinfo) -> JSON:
        """What a tool shows under the key, by column."""
        name = self.name or self.key
        if self.type == "json":
            return {name: None if value is None else json_text(value)}
        if not isinstance(value, dict):
            kind = "text" if self.has_id and self.has_value else self.type
            return {name if self.has_value else self.id_name: _cell(value, kind, zone)}
        if "id" not in value and value.keys() not in _SIMPLE_OBJECTS:
            return {name: json_text(value)}
        if self.has_id and not self.has_value:  # Its class says so, but it shows something else.
            return {self.id_name: _cell(value.get("id"), self.type, zone)}
        main = next((each for each in NAMES if each in value), "")
        names = {"id": self.id_name, main: name}
        return {
            names.get(part, f"{name}__{part}"): _cell(item, "text" if part in names else "", zone)
            for part, item in value.items()
        }


@dataclass
class Layout:
    """The rows of one table."""

    model: Any
    fields: dict[str, Field]
    # Some keys of some rows, exactly as the tool would show them.
    show: Callable[[list[Any], Collection[str]], list[JSON]] | None = None
    is_complete: bool = False  # No row has any other key.
    field_for: Callable[[str, Any], Field] = lambda key, value: Field(key)  # For any other key.
    # For a table that is a list in another's rows:
    parent: str = ""  # The key under which it gets its parent's id.
    item: str = ""  # The key for each item, if they are related rows and not rows of its own.
    below: Callable[[QuerySet[Any]], QuerySet[Any]] | None = None  # Its rows, given its parents'.

    @property
    def secret_keys(self) -> set[str]:
        """Those of show()'s that are named as secrets, which their model's fields may not be."""
        texts = (each for each in self.fields.values() if each.type in ("", "text", "uuid", "json"))
        return {each.key for each in texts if each.is_streamed and is_secret_key(each.key)}


@dataclass
class Listing:
    """One caller's list, under one set of arguments."""

    layout: Layout
    pages: Callable[[], Iterable[list[JSON]]]
    count: int | None
    samples: list[JSON] = field(default_factory=list)  # Some rows, for the columns that they have.
    key: str = "id"  # What stands for a row in the tables below it.
    view: Callable[[JSON], JSON | None] | None = None  # None for a row that they may not view.
    view_keys: Collection[str] = ()  # Those of a listed row that view() needs, besides `key`.
    # Runs some work inside the list's own request, and gives it the list's queryset.
    # It raises GoesByPage afterwards, if what the work saw cannot stand for every page.
    stream: Callable[[Callable[[QuerySet[Any]], None]], None] | None = None


class Failed(ToolError):
    """One of the caller's tools gave an error. A refusal would be the same if it were retried."""

    def __init__(self, message: str, *, is_refusal: bool, is_invalid: bool = False) -> None:
        super().__init__(message)
        self.is_refusal, self.is_invalid = is_refusal, is_invalid


class GoesByPage(Exception):
    """The site's code looked at which page it was on, for a row that was not among the first."""


class Reader(Protocol):
    """The caller's own tools, as a source may use them."""

    @property
    def may_stream(self) -> bool:
        """False if the project has code around its tools, which must see each of their results."""

    def find(self, matches: Callable[[Any], bool]) -> Tool | None:
        """A read with such a handler that the caller may call as often as they like."""

    def call(self, tool: Tool, arguments: JSON) -> Any:
        """Its result, masked. Raises ToolError."""

    def view(self, tool: Tool, arguments: JSON) -> JSON | None:
        """As call(), but None if the row is refused or not found."""

    def masked(self, data: Any) -> Any:
        """Inside run(): by the secrets that the work has loaded."""

    def run(self, tool: Tool, work: Callable[[Context], Any]) -> Any:
        """Run some work where the tool's handler would run."""


class Source(Protocol):
    @property
    def model(self) -> Any: ...
    def open(self, reader: Reader, tool: Tool, arguments: JSON) -> Listing:
        """Raises ToolError, also for an argument that chooses a page."""


class Sink(Protocol):
    """Where the rows of one table go."""

    zone: datetime.tzinfo

    def mask(self) -> CallMask: ...
    def add_records(self, records: list[JSON]) -> None: ...
    def add_values(self, columns: list[str], values: list[Any]) -> None: ...
    def note_rounding(self, column: str) -> None: ...
    def note_numbers(self, column: str) -> None: ...


# Telling whether the site's code has a say.


def can_stream(rows: Any) -> bool:
    """Whether it is a queryset that gives the same rows however they are fetched."""
    if not is_stock(type(rows), QuerySet, "__iter__", "__getitem__", "_fetch_all", "iterator"):
        return False
    query = rows.query
    has_windows = any(each.contains_over_clause for each in query.annotations.values())
    is_cut = query.is_sliced or query.combinator or query.distinct_fields
    hides_a_field = any(model_field(rows.model, name) for name in query.extra)
    return rows._iterable_class is ModelIterable and not (is_cut or has_windows or hides_a_field)


def model_field(model: Any, name: Any) -> Any:
    with suppress(FieldDoesNotExist, TypeError):
        return model._meta.pk if name == "pk" else model._meta.get_field(name)
    return None


def as_stored(model: Any, column: Any) -> Any:
    """The model's field, if an instance has its value just as the database does."""
    target = column
    while isinstance(target, models.ForeignKey):
        target = target.target_field
    if type(target).__module__ != models.Field.__module__ or not isinstance(target, tuple(TYPES)):
        return None
    descriptor = type(getattr(model, column.attname, None))
    is_plain = (
        descriptor in (DeferredAttribute, ForeignKeyDeferredAttribute)
        and is_stock(model, Model, "__init__", "from_db", "__getattribute__", "__setattr__")
        and not is_watched_by_others(model)
    )
    return column if is_plain and not is_secret_field(column) else None


def refuse_paging(arguments: JSON, names: Iterable[str]) -> None:
    if sent := arguments.keys() & {*names, "only"}:
        raise refuse([f"filters: Leave {min(sent)} out. The SQL chooses the rows and columns."])


# Reading a queryset.


def copy_rows(rows: QuerySet[Any], layout: Layout, wanted: dict[str, Field], sink: Sink) -> None:
    """`wanted` has the field that gives each column."""
    # A queryset's own, such as django-modeltranslation's, may select other columns than it gives.
    has_stock_values = is_stock(type(rows), QuerySet, "values_list", "_values")
    if has_stock_values and all(_is_bare(name, each, layout) for name, each in wanted.items()):
        _copy_values(rows, wanted, sink)
    else:
        for records in shown_rows(rows, layout, {each.key for each in wanted.values()}, sink):
            sink.add_records(records)


def shown_rows(
    rows: QuerySet[Any], layout: Layout, keys: Collection[str], sink: Sink
) -> Iterator[list[JSON]]:
    """Each chunk is masked as a page would be, by the secrets that its own rows have."""
    assert layout.show is not None
    holders, keys = _secret_holders(layout.model), {*keys, *layout.secret_keys}
    with closing(_chunks(rows.order_by())) as chunks:
        while True:
            mask = sink.mask()
            with mask:
                if not (chunk := next(chunks, None)):
                    return
                prefetch_related_objects(chunk, *holders)
                records = mask.data(layout.show(chunk, keys))
            yield records


def _is_bare(name: str, each: Field, layout: Layout) -> bool:
    """Whether the column can be copied from the database with no instance, and no other column."""
    model = layout.model
    if each.stored is None or is_secret_key(each.key) or (each.has_id and name != each.id_name):
        return False
    if each.type not in ("text", "uuid", "integer") or each.choices:
        return True
    if each.type == "integer":
        return each.has_id or each.stored.primary_key or not secret_fields(model)
    # Text may repeat a secret from elsewhere in its row, or from a row that it points to.
    has_secrets = _may_have_secrets(model) or secret_fields(model) or layout.secret_keys
    return not (has_secrets or _secret_holders(model))


def has_real_secrets(model: Any) -> bool:
    """A user's password is stored as a hash, which nothing repeats."""
    hashes = {"password"} if issubclass(model, AbstractBaseUser) else set()
    return any(each.name not in hashes for each in secret_fields(model))


def _may_have_secrets(model: Any) -> bool:
    has_json = any(isinstance(each, models.JSONField) for each in model._meta.concrete_fields)
    return has_json or has_real_secrets(model) or bool(setting_fields(model))


def _secret_holders(model: Any) -> list[str]:
    keys = (each for each in model._meta.concrete_fields if isinstance(each, models.ForeignKey))
    return [each.name for each in keys if _may_have_secrets(each.related_model)]


def _copy_values(rows: QuerySet[Any], wanted: dict[str, Field], sink: Sink) -> None:
    names, paths = list(wanted), [_path_of(each, rows.db) for each in wanted.values()]
    # Without its key, rows that are alike in these columns would count as one.
    extra = ["pk"] if rows.query.distinct else []
    width, values = len(names), rows.prefetch_related(None).order_by().values_list(*paths, *extra)
    for name, each in wanted.items():
        if _has_plain_numbers(each, rows.db):
            sink.note_numbers(name)
    is_simple = all(each.type == "text" or _is_ready(each) for each in wanted.values())
    with closing(_chunks(values, in_binary=is_simple)) as chunks:
        for number, chunk in enumerate(chunks):
            if number % 20 == 0:  # It keeps each secret that it meets, and is slow to make.
                with (mask := sink.mask()):
                    pass
            flat: list[Any] = reduce(iadd, chunk, [])  # Twice as quick as chain().
            if extra:
                del flat[width :: width + 1]
            for place, (name, each) in enumerate(wanted.items()):
                if each.type == "text":
                    if masked := mask.texts(flat[place::width]):
                        flat[place::width] = masked
                elif not _is_ready(each):
                    flat[place::width] = _converted(flat[place::width], name, each, sink)
            sink.add_values(names, flat)


def _path_of(each: Field, database: str) -> Any:
    """Django is slow to make a Decimal, or a time from SQLite's text, and neither is needed."""
    column, connection = each.stored, connections[database]
    vendor = connection.vendor
    is_in_utc = settings.USE_TZ and connection.timezone_name == "UTC"
    if each.type == "datetime" and vendor == "sqlite" and is_in_utc:
        return Cast(column.attname, models.TextField())
    if each.type != "decimal" or each.has_id or not _fits_a_float(column):
        return column.attname
    # SQLite keeps any further digits that an update gave it, which Django then rounds away.
    value = Round(column.attname, column.decimal_places) if vendor == "sqlite" else column.attname
    number = Cast(value, models.FloatField())
    # With a plain Field as its output, Django converts nothing. MySQL's cast is still a decimal.
    # An ExpressionWrapper would make that Field the cast's own type in a GROUP BY.
    bare = Func(number, template="%(expressions)s", output_field=models.Field())
    return number if vendor == "mysql" else bare


def _is_ready(each: Field) -> bool:
    """Whether it is a number that is loaded just as it is fetched."""
    is_float = each.type == "decimal" and _fits_a_float(each.stored)
    return is_float or each.type in ("integer", "real", "boolean")


def _has_plain_numbers(each: Field, database: str) -> bool:
    """Whether the database holds it to integers, or to decimals of at most four places."""
    column = each.stored
    is_short = each.type == "decimal" and _is_ready(each) and column.decimal_places <= 4
    is_whole = each.type == "integer" and connections[database].vendor != "sqlite"
    return column.model._meta.managed and (is_short or is_whole)


def _fits_a_float(column: Any) -> bool:
    return (getattr(column, "max_digits", None) or math.inf) <= 15


def _converted(values: list[Any], name: str, each: Field, sink: Sink) -> list[Any]:
    """As _cell() makes them from a tool's result, but a column at a time."""
    zone = sink.zone
    match each.type:
        case "decimal":
            if any(map(is_too_exact, values)):
                sink.note_rounding(name)
            return [None if v is None else float(v) for v in values]
        case "datetime" if settings.USE_TZ:
            # Its offset is cut off, or SQLite's date() would give the day in UTC.
            moments = [v and (_in_utc(v) if type(v) is str else v).astimezone(zone) for v in values]
            return [v and f"{v.date().isoformat()} {v.time().isoformat()}" for v in moments]
        case "seconds":
            return [None if v is None else v.total_seconds() for v in values]
    return [None if v is None else str(v) for v in values]


def _in_utc(text: str) -> datetime.datetime:
    if len(text) in (19, 26) and text[-1].isdigit():  # As Django writes it.
        return datetime.datetime.fromisoformat(f"{text}+00:00")
    moment = datetime.datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


def is_too_exact(value: Any) -> bool:
    """Whether SQLite's numbers have too few digits for this decimal."""
    with suppress(ArithmeticError, ValueError, TypeError):
        return Decimal(repr(float(value))) != Decimal(str(value))
    return False


def _chunks(rows: Any, *, in_binary: bool = False) -> Any:
    connection = connections[rows.db]
    if connection.vendor == "sqlite" and len(rows.model._meta.pk_fields) == 1:
        with connection.cursor() as cursor:
            cursor.execute("SELECT journal_mode FROM pragma_journal_mode")
            blocks_writers = cursor.fetchone()[0] != "wal"
        if blocks_writers:
            yield from _ranges(rows)
            return
    if rows._iterable_class is ModelIterable:
        with closing(rows.iterator(CHUNK)) as every:
            yield from iter(lambda: list(islice(every, CHUNK)), [])
        return
    # As iterator() does, but that hands on one row at a time, which adds a quarter to a fetch.
    compiler = rows.query.get_compiler(rows.db)
    is_chunked = not connection.settings_dict.get("DISABLE_SERVER_SIDE_CURSORS")
    with connection.execute_wrapper(_in_binary) if in_binary else nullcontext():
        chunks = compiler.execute_sql(chunked_fetch=is_chunked, chunk_size=2 * CHUNK)
    for chunk in chunks:
        yield compiler.results_iter([chunk])


def _in_binary(execute: Any, sql: str, params: Any, many: bool, context: JSON) -> Any:
    """Have PostgreSQL send numbers as they are. To parse them takes two fifths of a fetch."""
    cursor = context["cursor"].cursor
    if hasattr(cursor, "withhold") and hasattr(cursor, "format"):  # A server-side one of psycopg 3.
        with context["connection"].wrap_database_errors:
            cursor.execute(sql, params, binary=True)
        if {each.type_code for each in cursor.description} <= _ALIKE_IN_BINARY:
            return cursor
    return execute(sql, params, many, context)


def _ranges(rows: Any) -> Iterator[list[Any]]:
    """An open cursor would keep the site from writing, so each range of keys is fetched whole."""
    keys: Any = QuerySet(rows.model, using=rows.db).order_by("pk").values_list("pk", flat=True)
    size = CHUNK if rows._iterable_class is ModelIterable else 10 * CHUNK
    after: JSON = {}
    while True:
        last = list(keys.filter(**after)[size - 1 : size])
        if chunk := list(rows.filter(**after, **({"pk__lte": last[0]} if last else {}))):
            yield chunk
        if not last:
            return
        after = {"pk__gt": last[0]}


def _cell(value: Any, kind: str, zone: datetime.tzinfo) -> Any:
    if isinstance(value, dict | list):
        return json_text(value)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return float(value)
    if not isinstance(value, str) or value == MASK:
        return value
    with suppress(ValueError, OverflowError):
        if kind in ("", "datetime") and _MOMENT.fullmatch(value):
            moment = datetime.datetime.fromisoformat(value)
            return str((moment.astimezone(zone) if moment.tzinfo else moment).replace(tzinfo=None))
        if kind == "decimal" or (not kind and "." in value and _NUMBER.fullmatch(value)):
            return float(value)
        if kind == "seconds" and (duration := parse_duration(value)) is not None:
            return duration.total_seconds()
    return value
