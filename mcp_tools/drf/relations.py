"""Which related rows a caller may find by name, and a registered model's may attach.

They are those that `related` gives, or else those that the caller's own tools for their model
reach. A tool says so by having `model` and `rows_reached(context, condition, shows_names)`. With
`shows_names`, it leaves out each row whose name says more than the tool shows of it.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import models
from django.http import Http404
from pydantic_core import to_json
from rest_framework import exceptions, serializers

from mcp_tools.calls.access import Gate
from mcp_tools.calls.callers import Caller
from mcp_tools.declarations.context import Context
from mcp_tools.declarations.registry import Registry
from mcp_tools.declarations.tools import Tool
from mcp_tools.exceptions import ToolError
from mcp_tools.schemas.choices import Names, Related, names_of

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
        return _tools_for(self.column.related_model, self.registry)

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
        keys = set()
        for item in value if isinstance(value, list | dict) else [value]:
            with suppress(ValidationError, TypeError, ValueError, OverflowError, AttributeError):
                key = self.key.to_python(item)
                if not isinstance(key, int) or abs(key) <= models.BigIntegerField.MAX_BIGINT:
                    keys.add(key)
        return keys - {None}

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
        return _reached(self.tools, self.key, keys, context, shows_names=False)

    def related(self, context: Context) -> Related:
        """Its results show these rows' names."""
        model = self.column.related_model
        if not (self.rows or self.is_open):
            return related_by_tools(context, model, shows_names=False)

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


def related_by_tools(context: Context, model: Any, *, shows_names: bool) -> Related:
    caller, key = _caller_of(context), model._meta.pk
    tools = _tools_for(model, caller.registry)
    if caller.site_request is not None:  # Leaving an inner site pass may end the outer's tenant.
        tools = [tool for tool in tools if not tool.handler.has_own_request]

    def load(condition: models.Q) -> tuple[Names, bool]:
        if _reached(tools, key, set(), context, shows_names) is None:
            return {}, True
        return caller.in_site(partial(names_of, models.QuerySet(model), key, str, condition))

    def readable(names: Names) -> Names:
        keys = names and _reached(tools, key, set(names), context, shows_names)
        return {each: name for each, name in names.items() if each in (keys or ())}

    return Related(
        key, load, lambda each: bool(_reached(tools, key, {each}, context, False)), readable
    )


def shows_name(row: Any, shown: Any) -> bool:
    """Whether a row's name says nothing that is not in the data shown for it."""
    known = f"{to_json(shown, fallback=str).decode()} {row._meta.verbose_name} {type(row).__name__}"
    return {*_WORD.findall(str(row).casefold())} <= {*_WORD.findall(known.casefold())}


def in_site(context: Context, work: Callable[[Context], T]) -> T:
    def with_request() -> T:
        inner = copy.copy(context)
        inner.request = caller.site_request or context.request
        return work(inner)

    caller = _caller_of(context)
    return caller.in_site(with_request)


def _caller_of(context: Context) -> Caller:
    state: Any = context._call
    caller: Caller = state.caller
    return caller


def _tools_for(model: Any, registry: Registry) -> list[Tool]:
    """Lists come first, as they answer for many rows at once."""
    tools = [
        tool
        for tool in registry.tools.values()
        if (own := getattr(tool.handler, "model", None))
        and own._meta.concrete_model is model._meta.concrete_model
    ]
    return sorted(tools, key=lambda tool: not tool.name.startswith("list"))


def _reached(
    tools: list[Tool], key: Any, keys: set[Any], context: Context, shows_names: bool
) -> set[Any] | None:
    """Which of the keys the caller's own tools reach. None if the caller has no such tool.

    Each tool makes a site pass of its own, so this is never asked inside one.
    """
    caller = _caller_of(context)
    found: set[Any] | None = None
    for tool in tools:
        rows_reached = getattr(tool.handler, "rows_reached", None)
        # A new gate for each, as one that is asked twice takes it for a listing.
        if not rows_reached or Gate(caller).refusal(caller.catalog.entry(caller.registry, tool)):
            continue
        found = found or set()
        with suppress(PermissionDenied, Http404, ToolError):
            if keys - found:
                condition = models.Q((f"{key.attname}__in", keys - found))
                rows = rows_reached(context, condition, shows_names)
                found |= {getattr(row, key.attname) for row in rows}
        if keys <= found:
            break
    return found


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
