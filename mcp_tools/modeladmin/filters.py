"""A list's filters as arguments, and arguments as the query that the filters' links have."""

import datetime
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib import admin
from django.contrib.admin.utils import get_fields_from_path
from django.db import models
from django.http import QueryDict
from django.utils import dateparse, timezone

from mcp_tools.database.watcher import without_queries
from mcp_tools.modeladmin.describing import Outline, superuser_request
from mcp_tools.protocol import JSON
from mcp_tools.protocol.schemas import described
from mcp_tools.schemas.choices import Related, choice_for
from mcp_tools.schemas.errors import FORMS, Misfit
from mcp_tools.schemas.forms import MAX_CHOICES, text_of
from mcp_tools.schemas.json_schema import describe_choices, plain_schema, row_schema
from mcp_tools.secrets.policy import is_secret_path

Query = dict[str, str | list[str]]

MAX_VALUES = 100  # For one filter.

_TEXT: JSON = {"type": "string"}


@dataclass(frozen=True)
class Filter:
    name: str
    schema: JSON
    query_for: Callable[[Any], Query]  # Raises Misfit.


def filters_on(changelist: Any) -> Iterator[Filter]:
    """Those that one user's list has."""
    for spec in changelist.filter_specs:
        if not is_secret_path(changelist.model, _path_of(spec)):
            yield from _filters(spec, changelist)
    yield from _hierarchy(changelist.model, changelist.date_hierarchy)


def described_filters(outline: Outline) -> Iterator[Filter]:
    """Without the choices that the database gives, which differ by user and over time."""
    model_admin, model = outline.admin, outline.admin.model
    for entry in outline.ask("get_list_filter", model_admin.list_filter):
        if callable(entry):
            if is_secret_path(model, _path_of(entry)):
                continue
            spec = without_queries(partial(entry, superuser_request(), {}, model, model_admin))
            if spec is not None:
                yield from _filters(spec)
            elif name := getattr(entry, "parameter_name", None):
                yield _typed_in(name, name, entry.title)
            continue
        if isinstance(entry, list | tuple):
            path, kind = entry
        else:
            path, kind = entry, admin.FieldListFilter.create
        path = str(getattr(path, "name", path))
        if is_secret_path(model, path):
            continue
        field = get_fields_from_path(model, path)[-1]
        spec = without_queries(
            partial(kind, field, superuser_request(), {}, model, model_admin, field_path=path)
        )
        if spec is not None:
            yield from _filters(spec)
        elif field.is_relation:
            one, *others = _relation(field, path, path, {})
            yield from (_any_of(one), *others)
        else:
            yield _any_of(_typed_in(path, path))
    yield from _hierarchy(model, model_admin.date_hierarchy)


def _path_of(spec: Any) -> Any:
    return getattr(spec, "field_path", None) or getattr(spec, "parameter_name", None)


def _filters(spec: Any, changelist: Any = None) -> Iterator[Filter]:
    expected = spec.expected_parameters()
    field: Any = getattr(spec, "field", None)
    path = getattr(spec, "field_path", "")
    if isinstance(spec, admin.SimpleListFilter):
        yield _choice(expected[0], expected[0], _offered(spec, changelist), spec.title)
    elif isinstance(spec, admin.RelatedFieldListFilter):
        names = {choice[0]: text_of(choice[1]) for choice in spec.lookup_choices}
        one, *others = _relation(field, path, expected[0], names)
        yield from (_any_of(one, spec), *others)
    elif isinstance(spec, admin.DateFieldListFilter) and f"{path}__gte" in expected:
        yield from _dates(field, path)
        yield from _emptiness(field, path)
    elif isinstance(spec, admin.BooleanFieldListFilter):
        yield _flag(path, expected[0], "")
        yield from _emptiness(field, path)
    elif isinstance(spec, admin.ChoicesFieldListFilter):
        yield _any_of(_choice(path, expected[0], _labels(field), spec.title), spec)
        yield from _emptiness(field, path)
    elif isinstance(spec, admin.AllValuesFieldListFilter):
        yield _any_of(_typed_in(path, expected[0], spec.title), spec)
        yield from _emptiness(field, path)
    elif isinstance(spec, admin.EmptyFieldListFilter):
        yield _flag(expected[0], expected[0], "Whether it is empty.")
    else:
        # With no queryset() of its own, a value that is not a choice could only match nothing.
        is_plain = type(spec).queryset is admin.FieldListFilter.queryset
        for name in expected:
            is_choice = is_plain and name in (path, f"{path}__exact", f"{path}__contains")
            yield _choice(name, name, _labels(field) if is_choice else {}, spec.title)


def _labels(field: Any) -> dict[str, str]:
    choices = getattr(field, "flatchoices", ())
    return {str(key): text_of(name) for key, name in choices if key is not None}


def _any_of(one: Filter, spec: Any = None) -> Filter:
    """Django's own filters take a parameter more than once, and keep the rows that match any."""
    if spec is not None and type(spec).queryset is not admin.FieldListFilter.queryset:
        return one

    def query_for(value: Any) -> Query:
        if not isinstance(value, list):
            return one.query_for(value)
        if not 0 < len(value) <= MAX_VALUES or any(each in (None, "") for each in value):
            raise Misfit(f"Send from 1 to {MAX_VALUES} values, and no empty one.")
        queries = [one.query_for(each) for each in value]
        return {name: [str(each[name]) for each in queries] for name in queries[0]}

    single = {"type": one.schema["type"]}
    schema = {key: value for key, value in one.schema.items() if key != "type"}
    schema["anyOf"] = [single, {"type": "array", "items": single}]
    return Filter(one.name, schema, query_for)


def _offered(spec: Any, changelist: Any) -> dict[str, str]:
    pairs = [choice for choice in spec.lookup_choices if choice and choice[0] not in (None, "")]
    names = {str(value): text_of(name) for value, name in pairs}
    if changelist is None or not names:
        return names
    # Its links may offer more than its lookups do, such as "all" beside a default.
    for link in spec.choices(changelist):
        query = QueryDict(link.get("query_string", "").lstrip("?"))
        if value := query.get(spec.parameter_name):
            names.setdefault(value, text_of(link.get("display", value)))
    return names


def _typed_in(name: str, parameter: str, title: Any = "") -> Filter:
    return _choice(name, parameter, {}, title)


def _choice(name: str, parameter: str, names: dict[str, str], title: Any) -> Filter:
    def query_for(value: Any) -> Query:
        text = _text(value)
        if text in names or not names:  # With no choices it is a box to type in.
            return {parameter: text}
        return {parameter: choice_for(text, names)}

    schema = _text_schema(name, title)
    if 0 < len(names) <= MAX_CHOICES:
        schema = described(schema, f"Such as: {', '.join(names)}.", describe_choices(names))
    return Filter(name, schema, query_for)


def _relation(field: Any, path: str, parameter: str, names: dict[Any, str]) -> Iterator[Filter]:
    def query_for(value: Any) -> Query:
        key = field.target_field

        def load(condition: models.Q) -> tuple[dict[Any, str], bool]:
            wanted: Any = dict(condition.children)  # type: ignore[arg-type]
            return {k: name for k, name in names.items() if wanted.get(key.name, k) == k}, True

        return {parameter: str(Related(key, load, names.__contains__).id_for(value))}

    yield Filter(path, plain_schema(row_schema(field.related_model)), query_for)
    yield from _emptiness(field, path)


def _emptiness(field: Any, path: str) -> Iterator[Filter]:
    if field.null or field.many_to_many:
        yield _flag(f"{path}__isnull", f"{path}__isnull", "Whether it has no value.")


def _flag(name: str, parameter: str, note: str) -> Filter:
    def query_for(value: Any) -> Query:
        if value not in (True, False):
            raise Misfit("Input should be true or false.")
        return {parameter: str(int(value))}

    return Filter(name, described({"type": "boolean"}, note), query_for)


def _hierarchy(model: Any, path: str | None) -> Iterator[Filter]:
    if path:
        yield from _dates(get_fields_from_path(model, path)[-1], path)


def _dates(field: Any, path: str) -> Iterator[Filter]:
    has_time = isinstance(field, models.DateTimeField)
    since, until = f"{path}__gte", f"{path}__lt"

    def bound(value: Any) -> str:
        text = _text(value).strip()
        with suppress(ValueError, OverflowError):
            if not has_time and (day := dateparse.parse_date(text)):
                return day.isoformat()
            if has_time and (moment := dateparse.parse_datetime(text)):
                if timezone.is_aware(moment) == settings.USE_TZ:
                    return moment.isoformat()
                convert = timezone.make_aware if settings.USE_TZ else timezone.make_naive
                return convert(moment).isoformat()
        raise Misfit(f"Use {FORMS['datetime' if has_time else 'date']}.")

    def period(value: Any) -> Query:
        start, end = _period(_text(value))
        return {since: bound(start.isoformat()), until: bound(end.isoformat())}

    kind = "date or date-time" if has_time else "date"
    yield Filter(path, described(_TEXT, "In this period: YYYY, YYYY-MM or YYYY-MM-DD."), period)
    yield Filter(since, described(_TEXT, f"From this ISO {kind}."), lambda v: {since: bound(v)})
    yield Filter(until, described(_TEXT, f"Before this ISO {kind}."), lambda v: {until: bound(v)})


def _period(text: str) -> tuple[datetime.date, datetime.date]:
    with suppress(ValueError, OverflowError):
        if found := re.fullmatch(r"(\d{4})(?:-(\d\d?))?(?:-(\d\d?))?", text.strip()):
            year, month, day = found.groups()
            start = datetime.date(int(year), int(month or 1), int(day or 1))
            if day:
                return start, start + datetime.timedelta(days=1)
            return start, (start + datetime.timedelta(days=31 if month else 366)).replace(day=1)
    raise Misfit("Use YYYY, YYYY-MM or YYYY-MM-DD.")


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise Misfit("Input should be a single value, not an object or an array.")
    return str(value)


def _text_schema(name: str, title: Any) -> JSON:
    """Described by the filter's title, unless that only repeats its name."""
    text = text_of(title).strip(" .:")
    says_more = text and text.casefold() != name.replace("_", " ").casefold()
    return described(_TEXT, f"{text}." if says_more else "")
