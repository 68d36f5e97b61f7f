"""Which rows an action is about, and which related rows a caller may find by name or attach.

Related rows are those that `related` gives, or else those that the caller's own tools reach.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from django import db
from django.db import models
from django.db.models import Model, Q, QuerySet
from pydantic_core import from_json, to_json
from rest_framework import exceptions, serializers
from rest_framework.renderers import JSONRenderer
from rest_framework.request import override_method

from mcp_tools.declarations.context import Context
from mcp_tools.declarations.handlers import Target
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.drf.actions import STANDARD_ACTIONS, Action
from mcp_tools.drf.dispatch import Payload, Send, dispatch, keeping_nothing
from mcp_tools.drf.introspection import is_drfs
from mcp_tools.drf.overrides import object_of
from mcp_tools.exceptions import ToolError
from mcp_tools.protocol import JSON
from mcp_tools.schemas.choices import Related, as_key, names_of
from mcp_tools.secrets.results import masked
from mcp_tools.sources.relations import caller_of, keys_reached, related_by_tools, tools_for

T = TypeVar("T")
_WORD = re.compile(r"\w+")

Rows = Callable[[Context], models.QuerySet[Any]]


@dataclass(eq=False)
class Relation:
    """A listed relation, in either direction."""

    column: Any
    rows: Rows | None  # From `related`.
    is_scoped: bool  # Whether the registered model has a `queryset`.
    registry: Registry

    @property
    def name(self) -> str:
        return attribute_of(self.column)

    @property
    def is_many(self) -> bool:
        return bool(self.column.many_to_many or self.column.one_to_many)

    @property
    def label(self) -> str:
        return f"{self.name}_{'names' if self.is_many else 'name'}"

    @cached_property
    def key(self) -> Any:
        """The field of the related model that stands for a row."""
        is_foreign_key = isinstance(self.column, models.ForeignKey)
        return self.column.target_field if is_foreign_key else self.column.related_model._meta.pk

    @cached_property
    def tools(self) -> list[Tool]:
        return tools_for(self.column.related_model, self.registry)

    @property
    def is_parent(self) -> bool:
        """Under inheritance, the related row is the row itself."""
        return bool(getattr(self.column.remote_field, "parent_link", False))

    @property
    def is_open(self) -> bool:
        """Whether nothing suggests that a row may be out of anyone's reach."""
        return self.is_parent or not (self.rows or self.is_scoped or self.tools)

    @property
    def needs_related(self) -> bool:
        return not (self.is_open or self.rows or self.tools)

    def keys_in(self, value: Any) -> set[Any]:
        """Those among what was sent that a row could have."""
        items = value if isinstance(value, list | dict) else [value]
        return {as_key(self.key, item) for item in items} - {None}

    def keys_of(self, rows: Iterable[Any]) -> set[Any]:
        return {getattr(row, self.key.attname) for row in rows if row is not None}

    def present_keys(self, row: Any) -> set[Any]:
        if row is None:
            return set()
        if self.is_many:
            return self.keys_of(getattr(row, self.name).all())
        return {getattr(row, self.column.attname)} - {None}

    def among(self, keys: set[Any]) -> models.Q:
        return models.Q(**{f"{self.key.attname}__in": keys})

    def reached(self, keys: set[Any], context: Context) -> set[Any] | None:
        return keys_reached(self.tools, self.key, keys, context, shows_names=False)

    def related(self, context: Context) -> Related:
        """Its results show these rows' names."""
        model = self.column.related_model
        if not (self.rows or self.is_open):
            return related_by_tools(context, model, self.key, shows_names=False)

        def rows(inner: Context) -> Any:
            limits = self.column.get_limit_choices_to()
            return self.rows(inner) if self.rows else model._default_manager.complex_filter(limits)

        return Related(
            self.key,
            lambda condition: in_site(
                context, lambda c: names_of(rows(c), self.key, str, condition)
            ),
            lambda key: in_site(context, lambda c: rows(c).filter(self.among({key})).exists()),
        )

    def limit(self, field: Any, reached: set[Any] | None, row: Any) -> None:
        """A row that is out of reach gets the error of one that does not exist."""
        allowed = self.present_keys(row) | (reached or set())
        field.queryset = field.queryset.filter(self.among(allowed))
        if reached is None:
            field.error_messages["does_not_exist"] = self._no_tool

    def check_kept(self, value: Any, row: Any) -> None:
        if self.keys_of(value if self.is_many else [value]) != self.present_keys(row):
            raise exceptions.ValidationError({self.name: self._no_tool})

    @property
    def _no_tool(self) -> str:
        kind = self.column.related_model._meta.verbose_name_plural
        return f"You have no tool for {kind}, so you cannot change this."


def shows_name(row: Any, shown: Any) -> bool:
    """Whether a row's name says nothing that is not in the data shown for it."""
    known = f"{to_json(shown, fallback=str).decode()} {row._meta.verbose_name} {type(row).__name__}"
    return {*_WORD.findall(str(row).casefold())} <= {*_WORD.findall(known.casefold())}


def in_site(context: Context, work: Callable[[Context], T]) -> T:
    def with_request() -> T:
        inner = copy.copy(context)
        inner.request = caller.site_request or context.request
        return work(inner)

    caller = caller_of(context)
    return caller.in_site(with_request)


class Label(str):
    key: Any


class LabelField(serializers.StringRelatedField[Any]):
    """A related row's name, which remembers the row so that it can yet be withheld."""

    attname: str

    def to_representation(self, value: Any) -> Label:
        label = Label(value)
        label.key = getattr(value, self.attname)
        return label


def label_field(relation: Relation) -> Any:
    kind = type("LabelField", (LabelField,), {"attname": relation.key.attname})
    return kind(source=relation.name, many=relation.is_many, read_only=True)


def labelled_keys(relation: Relation, rows: list[Any]) -> set[Any]:
    return {holder[place].key for holder, place in _labels(relation, rows)}


def withhold_labels(relation: Relation, rows: list[Any], keys: set[Any]) -> None:
    for holder, place in _labels(relation, rows):
        if holder[place].key in keys:
            holder[place] = None


def _labels(relation: Relation, rows: list[Any]) -> Iterator[tuple[Any, Any]]:
    for row in rows:
        value = row.get(relation.label)
        if isinstance(value, Label):
            yield row, relation.label
        elif isinstance(value, list):
            yield from ((value, n) for n, item in enumerate(value) if isinstance(item, Label))


def is_reverse(column: Any) -> bool:
    return isinstance(column, models.ForeignObjectRel)


def attribute_of(column: Any) -> str:
    return str(column.get_accessor_name() if is_reverse(column) else column.name)


MAX_RETRIEVED = 100  # Each is a request of its own.


def targets_of(action: Action, send: Send, context: Context, payload: Payload) -> list[Target]:
    """A row that is out of the caller's reach gives none, as does one that does not exist."""

    def find(view: Any) -> list[Target]:
        if (row := object_of(view)) is None:
            return []
        fields = _fields_set(action, view, row, payload.body)
        return [Target(type(row), [row.pk], fields, deletes=action.name == "destroy")]

    if action.name in ("list", "create") or (
        action.is_of_viewset and not action.variables and action.name not in STANDARD_ACTIONS
    ):
        return []
    return found_by(find, send, context, payload)


def shown_by(send: Send, context: Context, payload: Payload) -> list[Any]:
    """The row that a change is aimed at, as that change and a read of it would show the caller."""

    def show(view: Any) -> list[Any]:
        if (row := object_of(view)) is None:
            return []
        payload.shown.append(view.get_serializer(row).data)
        if hasattr(view, "retrieve"):
            with override_method(view, view.request, "GET") as request:
                view.action = "retrieve"
                view.check_permissions(request)
                payload.shown.append(view.get_serializer(object_of(view)).data)
        return []

    found_by(show, send, context, payload)
    rows = {"rows": from_json(JSONRenderer().render(payload.shown))}
    return list(masked({"content": [], "structuredContent": rows})["structuredContent"]["rows"])


def changes_one_row(action: Action) -> bool:
    is_update = action.name in ("update", "partial_update") or not action.is_of_viewset
    return is_update and hasattr(action.viewset, "get_object")


def row_as_shown(action: Action, send: Send, context: Context, payload: Payload) -> JSON:
    """As the update's own result would have it, or a GET if the site's own code makes that."""

    def serialized(view: Any) -> list[JSON]:
        data = from_json(JSONRenderer().render(view.get_serializer(object_of(view)).data))
        # In a registered model's result, the name of a related row may be withheld.
        relations = view.relations if hasattr(view, "rows_for") else ()
        labels = {each.label for each in relations if not each.is_open}
        return [{name: value for name, value in data.items() if name not in labels}]

    handlers = [getattr(action.viewset, name, None) for name in (action.name, "update")]
    if all(map(is_drfs, handlers)) and (found := found_by(serialized, send, context, payload)):
        return dict(found[0])
    read = replace(action, name="retrieve" if action.is_of_viewset else "get", method="get")
    if hasattr(action.viewset, read.name):
        with keeping_nothing(), _unless_refused():
            response = dispatch(read, context, Payload(url=payload.url))
            # One with an age is from a cache, and so may be out of date.
            if response.status_code == 200 and not response.has_header("Age"):
                return dict(from_json(response.content))
    raise ToolError("The API does not show you this row as it is now, so expect cannot be used.")


def rows_reached(
    action: Action, model: Any, context: Context, condition: Q, shows_names: bool
) -> list[Any]:
    """Those that meet the condition, and that a list or a retrieve shows the caller."""

    def listed(view: Any) -> Any:
        rows = list(view.filter_queryset(view.get_queryset()).filter(condition))
        if not shows_names:
            return rows
        shown = view.get_serializer(rows, many=True).data
        return [row for row, data in zip(rows, shown, strict=True) if shows_name(row, data)]

    def is_shown(row: Model) -> bool:
        with keeping_nothing(), _unless_refused():
            variable = action.lookup[1]
            url = {variable: action.convert(variable, action.lookup_text(row))}
            response = dispatch(action, context, Payload(url=url))
            serializer = getattr(getattr(response, "data", None), "serializer", None)
            if response.status_code == 200 and getattr(serializer, "instance", row) == row:
                return not shows_names or shows_name(row, response.data)
        return False

    if action.name == "list" and not action.variables and is_drfs(action.viewset.list):
        return found_by(listed, lambda *given: dispatch(action, *given), context, Payload())
    if action.name == "retrieve" and action.variables == [action.lookup[1]]:
        return list(filter(is_shown, QuerySet(model).filter(condition)[:MAX_RETRIEVED]))
    return []


def found_by(
    find: Callable[[Any], Iterable[Any]], send: Send, context: Context, payload: Payload
) -> list[Any]:
    """`find` is given the view in place of its handler, so once the caller has been let in."""
    found: list[Any] = []
    with keeping_nothing(), _unless_refused():
        send(context, replace(payload, instead=lambda view: found.extend(find(view))))
    return found


@contextmanager
def _unless_refused() -> Iterator[None]:
    """Whatever stops the view would stop a real call. A failure of the database says nothing."""
    try:
        yield
    except (db.OperationalError, db.InterfaceError):
        raise
    except Exception:
        return


def _fields_set(action: Action, view: Any, row: Model, body: Any) -> set[str] | None:
    """None if code of the site's own has a say, as that may set any field."""
    if action.name != "partial_update" or not isinstance(body, dict):
        return None
    hooks = [getattr(type(view), name, None) for name in ("update", "perform_update")]
    if not all(map(is_drfs, [action.viewset.partial_update, *hooks])):
        return None
    serializer = view.get_serializer(row)
    for name in ("to_internal_value", "validate", "save", "update"):
        if getattr(type(serializer), name) is not getattr(serializers.ModelSerializer, name):
            return None
    sources = {serializer.fields[name].source for name in body if name in serializer.fields}
    if not sources <= {each.name for each in row._meta.get_fields() if each.concrete}:
        return None
    # If its lookup changes, the same arguments may find another row.
    return {*sources, action.lookup[0].partition("__")[0]}
